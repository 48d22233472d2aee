import json

from runlore.rules._base import STUCK, Do, Findings, found, rule
from runlore.rules.setup._setup import Setup
from runlore.words import listing


@rule(before_training=True, explains=[STUCK])
def new_weights_frozen(setup: Setup) -> Findings:
    """Freshly initialised weights are not trained.

    Signature: A head that the checkpoint lacks has no trainable weight; or the rows hold tokens beyond the
    checkpoint's vocabulary, and the embedding is frozen.
    Causes:
    - A new head or added tokens under LoRA, without `modules_to_save`.
    Fix: Name them in the adapter's `modules_to_save`.
    Harmless: Added tokens that the rows never hold.
    """
    moving = [f".{weight.name}." for weight in setup.weights if weight.is_trainable]

    def is_frozen(module: str) -> bool:
        return bool(moving) and not any(f".{module}." in name for name in moving)

    if heads := list(filter(is_frozen, setup.new_modules)):
        message, modules = f"{listing(heads)} began at random and will stay so.", heads
    elif setup.new_tokens and is_frozen(setup.embedding):
        tokens = listing([setup.special_tokens.get(token, str(token)) for token in setup.new_tokens])
        message, modules = (
            f"The rows hold the added tokens {tokens}, whose embeddings are frozen.",
            [setup.embedding],
        )
        modules += ["lm_head"] * setup.generates
    else:
        return
    advice = f"Add `modules_to_save={json.dumps(modules)}` to the adapter's configuration."
    yield found(
        "warning", message, Do(advice if setup.adapter else f"Unfreeze {listing(modules)}."), weights=modules
    )
