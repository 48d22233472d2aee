import math

import numpy as np

from runlore.report import Action
from runlore.rules._base import STUCK, Do, Facts, Findings, Set, found, rule
from runlore.rules._spans import last_good
from runlore.stats import final_stretch, mean
from runlore.words import count, percent


@rule(
    ["dpo", "kto"],
    needs=["chosen_reward", "rejected_reward"],
    shows=STUCK,
    explains=[STUCK],
    abrupt=True,
    seen=True,
)
def dpo_stuck_at_ln2(facts: Facts, *, min_rows: float = 3) -> Findings:
    """The policy never parts from its reference.

    Signature: Both rewards are exactly 0 in every row, `min_rows` of them at a nonzero learning rate, or in
    the last ten rows. The loss is then ln 2. It is a warning if that holds for a share of the pairs: the loss
    is ln 2 times the share not ranked right, in each of the last rows.
    Causes:
    - Truncation leaves no answer tokens. If so, `logps/chosen` is 0.
    - Chosen and rejected are the same text. If so, their log-probabilities are equal.
    - `beta` is 0, or nothing is trainable. If so, `grad_norm` is 0.
    - The reference shares the policy's weights. If so, `grad_norm` is above 0.
    - Some pairs are the same text, at least once truncated. If so, only those tie.
    Fix: Load `ref_model` separately, or pass None with a `peft_config`.
    Harmless: The first two rows, before any update has had an effect.
    """
    run, chosen = facts.run, facts.run.signal("chosen_reward")
    onset = final_stretch((chosen.values == 0) & (run.signal("rejected_reward").at(chosen.steps) == 0))
    stuck = chosen[onset:]
    rate, norm, logps, others = (
        run.signal(role).at(stuck.steps)
        for role in ("learning_rate", "grad_norm", "chosen_logp", "rejected_logp")
    )
    if (rate != 0).sum() < (10 if onset else max(min_rows, 1)) or (run.has_steps and stuck.steps[-1] < 5):
        yield from _tied_pairs(facts)
        return
    tests = [(logps == 0).all(), (logps == others).all(), (norm == 0).all(), (norm > 0).any()]
    cause = next((place for place, holds in enumerate(tests) if holds), None)
    advice: dict[int | None, list[Action]] = {
        0: [Do("Raise `max_length` above the length of the prompts.")],
        1: [Do("Check that chosen and rejected differ after formatting and truncation.")],
        2: [*[Set("beta", 0.1)] * (not facts.setting("beta")), Do("Load adapters with `is_trainable` on.")],
    }
    yield found(
        "error",
        f"Both rewards are exactly 0 for {count(len(stuck), 'row')} from {facts.at(stuck.steps[0])} on.",
        *advice.get(cause, []),
        spans=[stuck.span()],
        holds=[place == cause or None for place in range(len(tests))] + [False],
        good_until=last_good(facts, chosen, onset),
        rows=len(stuck),
    )


def _tied_pairs(facts: Facts) -> Findings:
    """A tie counts as wrong and loses ln 2, and once the other pairs are learned they lose nothing."""
    later = facts.loss[len(facts.loss) // 2 :]
    tied = 1 - facts.run.signal("accuracy").at(later.steps)
    if len(later) > 2 and 0.1 < mean(tied) < 0.9 and np.abs(later.values - math.log(2) * tied).max() < 0.005:
        yield found(
            "warning",
            f"From {facts.at(later.steps[0])} on the loss is ln 2 times the share of pairs not ranked right. "
            f"So about {percent(mean(tied))} of the pairs are exact ties, and teach nothing.",
            Do("Drop pairs whose answers are the same after truncation, or raise `max_length`."),
            spans=[later.span()],
            holds=[False, False, False, False, True],
            rows=len(later),
        )
