from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def no_gradient(facts: Facts) -> Findings:
    """The loss depends on no trainable weight.

    Signature: "does not require grad and does not have a grad_fn", an optimiser without parameters, or
    Keras's "No gradients provided".
    Causes:
    - Reentrant checkpointing with frozen embeddings. If so, PyTorch warned that no input requires a gradient.
    - Every weight is frozen, or the loss went through detach, argmax, numpy or no_grad.
    Fix: Count the trainable weights, and follow the loss back to them.
    Harmless: "None of the inputs have requires_grad" from a frozen part, while the loss falls.
    """
    is_reentrant = shows(facts, "None of the inputs have requires_grad")
    advice = (
        "Checkpoint with use_reentrant=False, or make the inputs require a gradient."
        if is_reentrant
        else "Count the trainable weights, and look for detach, argmax or no_grad on the way to the loss."
    )
    never = Do("Never force requires_grad on the loss: the error goes, and nothing is learnt.")
    yield died(facts, "had no gradient to follow", Do(advice), never, holds=(is_reentrant or None, None))
