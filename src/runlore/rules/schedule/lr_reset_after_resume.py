from collections.abc import Iterator

import numpy as np

from runlore.recover.rate import Change
from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, found, rule
from runlore.series import Series
from runlore.stats import median
from runlore.words import number


@rule(
    EVERY_OBJECTIVE,
    needs=["learning_rate"],
    explains=[
        "loss-jump-after-resume",
        "loss-spike",
        "divergence",
        "grad-norm-spike",
        "schedule-length-mismatch",
    ],
    abrupt=True,
    seen=True,
)
def lr_reset_after_resume(facts: Facts, *, min_jump: float = 0.1) -> Findings:
    """The learning rate left its curve at a restart.

    Signature: The learning rate jumps by `min_jump` of its peak between two pieces of schedule, at a resume.
    A smaller jump, or one where nothing shows a resume, is a note.
    Causes:
    - The run's length or batch size changed, so the scheduler was rebuilt. If so, the rate joins another
      curve.
    - The scheduler's state was not restored. If so, its schedule starts afresh.
    Fix: Resume with `resume_from_checkpoint` and unchanged arguments. To train for longer, plan the full
    length from the start, or use `warmup_stable_decay`.
    Harmless: The evenly spaced jumps of `cosine_with_restarts`, and two runs in one console log.
    """
    rate = facts.run.signal("learning_rate").finite
    changes = facts.rates.changes or ([] if facts.rates.fit else list(_jumps_at_resumes(facts, rate)))
    if not changes:
        return
    worst = max(changes, key=lambda change: abs(change.rate_after - change.rate_before))
    is_large = abs(worst.rate_after - worst.rate_before) >= min_jump * rate.values.max()
    is_resume = any(abs(worst.step - step) <= rate.interval for step in facts.resumes)
    yield found(
        "warning" if is_large and is_resume else "note",
        f"After {facts.at(worst.step)} the learning rate goes from {number(worst.rate_before)} to "
        f"{number(worst.rate_after)}: "
        + ("its schedule starts afresh." if worst.afresh else "it joins another curve.")
        + f" It changes course {len(changes)} times in all." * (len(changes) > 1),
        *([] if is_resume else [Do("Nothing, if the schedule was meant to change there.")]),
        spans=[(change.step, change.step) for change in changes],
        holds=[not worst.afresh, worst.afresh],
        step=worst.step,
        before=worst.rate_before,
        after=worst.rate_after,
    )


def _jumps_at_resumes(facts: Facts, rate: Series) -> Iterator[Change]:
    for step in facts.resumes:
        before, after = rate.between(0, step).values[-6:], rate.between(step + 1).values[:1]
        if (
            len(before) > 1
            and len(after)
            and abs(after[0] - before[-1]) > max(5 * median(np.abs(np.diff(before))), 0.02 * before[-1])
        ):
            yield Change(step, float(before[-1]), float(after[0]), afresh=bool(after[0] < before[-1] / 2))
