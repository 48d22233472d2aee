from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def dtype_mismatch(facts: Facts) -> Findings:
    """Two tensors that must have one number type have different ones.

    Signature: "Attempting to unscale FP16 gradients", "expected scalar type", or an operation that is not
    implemented for a type.
    Causes:
    - Trainable weights were loaded in fp16, under mixed precision. If so, the scaler refuses their gradients.
    - A layer or an input was cast by hand, or the labels have the wrong type.
    Fix: Keep trainable weights in fp32 and let autocast do the rest, or train in bf16.
    Harmless: Frozen weights in half precision beside adapters in fp32.
    """
    is_scaler = shows(facts, "unscale FP16")
    advice = (
        "Load the trainable weights (with LoRA, the adapters) in fp32, or train in bf16."
        if is_scaler
        else (
            "Print both types at the failing line. Class labels are int64, and inputs have the weights' type."
        )
    )
    yield died(facts, "met tensors of different types", Do(advice), holds=(is_scaler, not is_scaler))
