from runlore.rules._base import Do, Findings, found, rule
from runlore.rules.setup._setup import CHAT_MARKER, Setup
from runlore.words import listing


@rule(before_training=True, explains=["initial-loss-too-high"])
def template_mismatch(setup: Setup) -> Findings:
    """The text is not in the form that the model will be asked in.

    Signature: Most rows begin with the start token twice. Or the tokenizer has a chat template, and the rows
    hold chat markers that are neither in it nor tokens of their own.
    Causes:
    - A format string that was written for another model.
    - Text from the template was tokenized with special tokens again.
    Fix: Build the rows with `tokenizer.apply_chat_template(messages)`.
    Harmless: Any markers in a base model that has no template, if you ask it in the same form.
    """
    doubled = [one for one in setup.examples if one.tokens[:2] == [setup.start_token] * 2]
    if 2 * len(doubled) > len(setup.examples):
        yield found(
            "warning",
            f"{setup.of_rows(doubled)} begin with the start token twice.",
            Do("Tokenize the templated text with `add_special_tokens=False`."),
            example=setup.shown(doubled[0]),
            share=len(doubled) / len(setup.examples),
        )
        return
    own = {*setup.special_tokens.values(), *CHAT_MARKER.findall(setup.chat_template)}
    foreign = {
        place: markers
        for place, one in enumerate(setup.chats)
        if setup.decode and (markers := sorted({*CHAT_MARKER.findall(setup.decode(one.tokens[:300]))} - own))
    }
    if setup.chat_template and 2 * len(foreign) > len(setup.examples[:16]):
        place, markers = next(iter(foreign.items()))
        yield found(
            "warning",
            f"The rows hold {listing(markers)}, which this model's chat template does not use and its "
            "tokenizer splits into pieces.",
            example=setup.shown(setup.chats[place]),
            markers=markers,
        )
