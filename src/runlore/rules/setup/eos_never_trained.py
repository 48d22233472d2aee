from runlore.rules._base import Do, Findings, found, rule
from runlore.rules.setup._setup import Setup

_OWN_PAD = (
    'Pad with a token of its own: `tokenizer.add_special_tokens({"pad_token": "<pad>"})`, and then '
    "`model.resize_token_embeddings(len(tokenizer))`."
)


@rule(before_training=True)
def eos_never_trained(setup: Setup) -> Findings:
    """No label is the end token, so the model never learns to stop.

    Signature: In no sampled row of a model that generates is an end token trained, though some rows end
    before any length limit, or hold an end token that is masked.
    Causes:
    - The pad token is the end token, and the collator masks it.
    - It is never appended.
    Fix: End each text with `tokenizer.eos_token`, and pad with another token.
    Harmless: Blocks of equal length that are cut from one long text.
    """
    rows = [one for one in setup.examples if one.trained]
    if not (setup.generates and rows and setup.end_tokens) or any(map(setup.ends, rows)):
        return
    is_pad = setup.pad_token in setup.end_tokens
    masked = [one for one in rows if {*one.tokens[-2:]} & {*setup.end_tokens}]
    whole = [one for one in rows if one not in setup.truncated]
    are_blocks = not setup.has_answers and 2 * sum(
        len(one.tokens) == len(rows[0].tokens) for one in rows
    ) > len(rows)
    if masked:
        yield found(
            "warning",
            f"The end token is in {setup.of_rows(masked)}, and is masked in all of them.",
            Do(_OWN_PAD),
            example=setup.shown(masked[0]),
            share=len(masked) / len(rows),
        )
    elif setup.decode and whole and not (are_blocks or setup.is_wrapped):
        yield found(
            "warning",
            f"None of {len(rows):,} sampled rows trains an end token.",
            Do("Append it to each text: `text + tokenizer.eos_token`."),
            *[Do(f"It is the pad token too, which some collators mask. {_OWN_PAD}")] * is_pad,
            example=setup.shown(whole[0]),
            share=1.0,
        )
