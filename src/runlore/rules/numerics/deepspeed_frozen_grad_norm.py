import math

from runlore.detect.frozen import frozen
from runlore.rules._base import ANY_OUTCOME, BROKE, EVERY_OBJECTIVE, Facts, Findings, found, rule
from runlore.rules._spans import last_good
from runlore.words import number


@rule(
    EVERY_OBJECTIVE,
    needs=["grad_norm", "loss"],
    shows=BROKE,
    explains=ANY_OUTCOME,
    abrupt=True,
    trainer_only=True,
    seen=False,
)
def deepspeed_frozen_grad_norm(facts: Facts, *, min_rows: float = 5) -> Findings:
    """DeepSpeed logs one constant in place of a NaN gradient norm.

    Signature: `grad_norm` is one nonzero value on the last `min_rows` rows (two, if it is 1.0 or 1.414), and
    the loss is 0.0.
    Causes:
    - ZeRO-2 with both `overlap_comm` and `contiguous_gradients` on.
    - Any cause of `nan-shown-as-zero-loss`.
    Fix: Restart with `"overlap_comm": false` in DeepSpeed's `zero_optimization`.
    Harmless: A repeated norm beside a loss that moves. It is not clipping: the norm is logged before that.
    """
    norm, zeros = facts.run.signal("grad_norm"), frozen(facts.run.signal("loss"), 0)
    rows, value = frozen(norm).between(zeros.steps[0] if len(zeros) else math.inf), norm.values[-1]
    # A placeholder of 1 for each parameter group adds up to the root of a whole number.
    is_placeholder = min(abs(value - groups**0.5) for groups in (1, 2, 3)) < 1e-3
    if 0 < abs(value) < math.inf and len(rows) >= (2 if is_placeholder else min_rows):
        yield found(
            "error",
            f"grad_norm is exactly {number(value, 4)} and the loss 0.0 from {facts.at(rows.steps[0])} on. "
            "Some DeepSpeed versions log a constant where the norm is NaN.",
            spans=[rows.span()],
            good_until=last_good(facts, norm, len(norm) - len(rows)),
            grad_norm=value,
            rows=len(rows),
        )
