from runlore.rules._base import Findings, found, rule
from runlore.rules.setup._setup import Setup
from runlore.words import percent


@rule(before_training=True, explains=["label-leakage"])
def padding_trained(setup: Setup, *, min_share: float = 0.02) -> Findings:
    """Padding counts in the loss.

    Signature: `min_share` of the trained tokens are padding, beyond the first of each row.
    Causes:
    - The labels are a copy of the padded inputs.
    Fix: Mask it: `labels[labels == tokenizer.pad_token_id] = -100`, or by the attention mask if the pad token
    is the end token.
    Harmless: One pad token after each row, where that is the end token too.
    """
    rows = [one for one in setup.examples if one.trained_padding > 1]
    padding = sum(one.trained_padding - 1 for one in rows)
    share = padding / max(1, padding + sum(len(one.trained) for one in setup.examples))
    if rows and share >= min_share:
        yield found(
            "warning",
            f"{percent(share)} of the trained tokens are padding, in {setup.of_rows(rows)}. That lowers "
            "the loss "
            "and teaches nothing.",
            example=f"{setup.shown(rows[0])} and [[{rows[0].trained_padding} pad tokens]]",
            share=share,
        )
