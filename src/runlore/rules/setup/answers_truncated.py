from runlore.rules._base import Do, Findings, found, rule
from runlore.rules.setup._setup import Setup


@rule(before_training=True, explains=["eval-loss-nan", "non-finite-values"])
def answers_truncated(setup: Setup, *, min_share: float = 0.15) -> Findings:
    """Many rows lose the end of their answer.

    Signature: `min_share` of the sampled prompts with answers are as long as the longest, and have no end
    token.
    Causes:
    - The length limit is too short.
    Fix: Raise `max_length`, or drop the rows that do not fit.
    Harmless: A few long rows, and plain text that is cut into blocks.
    """
    if (cut := setup.truncated) and len(cut) >= min_share * len(setup.examples):
        limit = len(cut[0].tokens)
        yield found(
            "warning",
            f"{setup.of_rows(cut)} are cut off at {limit:,} tokens, before their answer ends.",
            Do(f"Raise the limit, as in `max_length={2 * limit}`, or drop the rows that do not fit."),
            example=setup.shown(cut[0]),
            share=len(cut) / len(setup.examples),
        )
