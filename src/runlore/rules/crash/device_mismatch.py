from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def device_mismatch(facts: Facts) -> Findings:
    """Tensors that must be on one device are on two.

    Signature: "Expected all tensors to be on the same device", or an input on the CPU beside weights on a
    GPU.
    Causes:
    - The optimiser's state was restored to the CPU. If so, it died in the optimiser's step.
    - A batch or a new tensor stayed on the CPU, or a model that is spread over GPUs met a launcher.
    Fix: Move the model first, and then build the optimiser. Create tensors on the input's device.
    Harmless: A scalar on the CPU, which PyTorch moves itself.
    """
    is_state = shows(facts, r"optim[/\\]\w+\.py") and not shows(facts, r"in forward\b")
    advice = (
        "Move the model to its device first, and only then build the optimiser and load its state."
        if is_state
        else (
            "Move each batch to the model's device, and make new tensors there. Under a launcher, drop "
            "device_map."
        )
    )
    yield died(facts, "met tensors on different devices", Do(advice), holds=(is_state, not is_state))
