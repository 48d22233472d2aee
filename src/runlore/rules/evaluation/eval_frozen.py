from runlore import outcomes
from runlore.detect.frozen import frozen, is_rounded
from runlore.rules._base import DESCENDING, STUCK, Facts, Findings, found, rule
from runlore.words import count


@rule(
    DESCENDING,
    needs=["eval_loss"],
    shows=STUCK,
    explains=["not-learning", "constant-prediction", "train-eval-gap"],
    seen=False,
)
def eval_frozen(facts: Facts, *, min_evaluations: float = 3) -> Findings:
    """Held-out loss does not change in any digit.

    Signature: The last `min_evaluations` values of `eval_loss` are identical at full precision, while the
    learning rate is above a twentieth of its peak.
    Causes:
    - The weights do not change. If so, the training loss does not fall either.
    - Evaluation sees stale weights. If so, the training loss still falls.
    Fix: Compare two checkpoints' weights, and evaluate one in a fresh process.
    Harmless: Values rounded for the console or to half precision, a learning rate near 0, and a repeated last
    evaluation.
    """
    rate = facts.run.signal("learning_rate").finite
    for signal in facts.eval_losses:
        same, value = frozen(signal), float(signal.values[-1])
        if len(same) < max(min_evaluations, 2) or not 0 < abs(value) < 1e30 or is_rounded(value):
            continue
        moving = rate.between(same.steps[1]).values
        if not (len(moving) and moving.max() <= 0.05 * rate.values.max()):
            falls = outcomes.improves(facts, facts.loss, same.steps[0])
            message = (
                f"{signal.name} is {value!r} to the last digit at {count(len(same), 'evaluation')} from "
                f"{facts.at(same.steps[0])} on."
            )
            yield found(
                "warning",
                message,
                spans=[same.span()],
                holds=[not falls, falls] if len(facts.loss) > 4 else [],
                metric=signal.name,
                value=value,
            )
            return
