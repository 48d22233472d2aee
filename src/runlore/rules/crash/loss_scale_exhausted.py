from runlore.rules._base import Do, Facts, Findings
from runlore.rules._settings import bf16
from runlore.rules.crash._died import crash_rule, died


@crash_rule
def loss_scale_exhausted(facts: Facts) -> Findings:
    """Gradients overflowed at every loss scale, until the scaler gave up.

    Signature: DeepSpeed's "loss scale already at minimum", or fairseq's "Minimum loss scale reached".
    Causes:
    - The model does not fit fp16's range.
    - The run had diverged, though the last logged loss may look ordinary.
    Fix: Train in bf16, from a checkpoint from before the scale began to fall.
    Harmless: A few overflow lines now and then. A lower minimum scale only delays the end.
    """
    advice = Do("If it had diverged, lower `learning_rate`, and go back to before the scale began to fall.")
    yield died(facts, "overflowed at every loss scale", *bf16(facts), advice)
