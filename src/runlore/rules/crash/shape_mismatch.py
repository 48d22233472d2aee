from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, has_trained, shows


@crash_rule
def shape_mismatch(facts: Facts) -> Findings:
    """Two tensors that must fit together have different shapes.

    Signature: PyTorch's or Keras's error about sizes or shapes.
    Causes:
    - The model's head or vocabulary is not the checkpoint's. If so, it died while loading weights.
    - A short or odd batch meets a fixed size. If so, earlier steps ran.
    - Labels and outputs are laid out differently, or a layer's size is wrong.
    Fix: Print both shapes where it fails.
    Harmless: A warning that a mismatched head is newly initialised.
    """
    is_loading = shows(facts, "size mismatch for|loading state_dict")
    is_odd = has_trained(facts) and not is_loading
    advice = (
        "Build the model with the checkpoint's own configuration."
        if is_loading
        else "Take the batch size from the tensor, or turn on `dataloader_drop_last`."
        if is_odd
        else "Print both shapes at the failing line, and compare the labels' layout with the outputs'."
    )
    yield died(
        facts,
        "met tensors whose shapes do not fit",
        Do(advice),
        holds=(is_loading, is_odd, not (is_loading or is_odd)),
    )
