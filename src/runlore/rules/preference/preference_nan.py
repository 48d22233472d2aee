import numpy as np

from runlore.detect.non_finite import non_finite
from runlore.rules._base import BROKE, Facts, Findings, found, rule
from runlore.rules._spans import spans_of, step_before
from runlore.stats import final_stretch, mean
from runlore.words import count


@rule(
    ["dpo", "kto", "orpo", "cpo"],
    needs=["chosen_reward|rejected_reward"],
    shows=BROKE,
    explains=[BROKE],
    abrupt=True,
    mended_by_rollback=True,
    seen=False,
)
def preference_nan(facts: Facts) -> Findings:
    """Rewards or log-probabilities are NaN.

    Signature: `rewards/*`, `logps/*` or `log_odds_ratio` is not finite: an error if to the end, a warning if
    in two rows or more, and a note if in one.
    Causes:
    - A prompt longer than `max_length` leaves no answer to average over. If so, values come back afterwards.
    - NaN weights. If so, values never come back.
    - ORPO's log-odds on a very confident model, in older TRL.
    Fix: Filter out prompts near `max_length` or raise it, upgrade TRL, and train in bf16.
    Harmless: Older KTO logs, where a window without one class shows NaN for that side beside a finite loss.
    """
    run, rows = facts.run, facts.run.signal("chosen_reward", "rejected_reward")
    sides = [
        run.signal(role) for role in ("chosen_reward", "rejected_reward", "chosen_logp", "rejected_logp")
    ]
    broken = np.logical_or.reduce([non_finite(side, rows.steps) for side in (*sides, run["log_odds_ratio"])])
    loss = run.signal("loss").at(rows.steps)
    dead = (loss == 0) | ~np.isfinite(loss)
    broken &= dead | (facts.objective != "kto")
    if broken.any():
        is_lasting = len(rows) - (onset := final_stretch(broken)) >= 2
        yield found(
            "error" if is_lasting else "warning" if broken.sum() > 1 or dead[broken].all() else "note",
            f"Rewards or log-probabilities are NaN in {broken.sum():,} of {count(len(rows), 'row')}, "
            f"first at {facts.at(rows.steps[broken][0])}{', and never recover' * is_lasting}.",
            spans=spans_of(rows, broken),
            holds=[not broken[-1] or None, is_lasting or None, None],
            good_until=step_before(rows, onset) if is_lasting else None,
            share=mean(broken),
        )
