from runlore.rules._base import Findings, found, rule
from runlore.rules.setup._setup import UNTRAINED, Setup


@rule(before_training=True)
def prompt_not_masked(setup: Setup) -> Findings:
    """The prompt is trained on too. Only ever a note, since some want it.

    Signature: The rows are chats, and their tokens are trained from the start.
    Causes:
    - It is the default of most collators.
    Fix: To train on the answers alone, give the prompt's labels -100. In TRL, use the columns `prompt` and
    `completion`.
    Harmless: Short prompts, or prompts that the model should learn to write.
    """
    if (
        setup.kind == "causal"
        and setup.chats
        and all(UNTRAINED not in one.labels[2:4] for one in setup.chats)
    ):
        yield found("note", "The prompts count in the loss too.", example=setup.shown(setup.chats[0]))
