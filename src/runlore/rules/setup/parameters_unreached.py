from runlore.rules._base import STUCK, Do, Findings, found, rule
from runlore.rules.setup._setup import Setup, named
from runlore.words import percent


@rule(before_training=True, explains=[STUCK, "zero-gradient"])
def parameters_unreached(setup: Setup, *, min_share: float = 0.05) -> Findings:
    """Weights that are marked trainable will not move.

    Signature: No weight is trainable; or some are not in the optimiser; or `min_share` of them get no
    gradient from a backward pass.
    Causes:
    - LoRA on modules that never run.
    - Reentrant activation checkpointing with frozen inputs.
    - A `detach()` or `torch.no_grad()` in the forward pass.
    - An optimiser that was made before the model was changed.
    Fix: If they should learn, look for a `detach()` on their way to the loss, and under checkpointing call
    `model.enable_input_require_grads()`. If not, freeze them or leave them out of `target_modules`.
    Harmless: An unused pooler, and layers or experts that sit out one pass.
    """
    trainable = [weight for weight in setup.weights if weight.is_trainable]
    size = sum(weight.size for weight in trainable)
    left_out = [weight for weight in trainable if weight.is_optimised is False]
    unreached = [w for w in trainable if w.gets_gradient is False and "pooler" not in w.name]
    if setup.weights and not trainable:
        advice = "Unfreeze some. A saved adapter needs `PeftModel.from_pretrained(..., is_trainable=True)`."
        yield found("error", "No weight is trainable.", Do(advice), share=1.0)
    elif left_out:
        share = sum(weight.size for weight in left_out) / max(size, 1)
        yield found(
            "warning",
            f"{percent(share)} of the trainable weights are not in the optimiser: {named(left_out)}.",
            Do("Make the optimiser after the last change to the model, from `model.parameters()`."),
            weights=[weight.name for weight in left_out[:100]],
            share=share,
        )
    elif unreached and (share := sum(weight.size for weight in unreached) / max(size, 1)) >= (
        0.9 if setup.skips_layers else min_share
    ):
        yield found(
            "error" if share > 0.9 else "warning",
            f"{percent(share)} of the trainable weights get no gradient: {named(unreached)}.",
            weights=[weight.name for weight in unreached[:100]],
            share=share,
        )
