from runlore.rules._base import STUCK, Findings, found, rule
from runlore.rules.setup._setup import UNTRAINED, Setup
from runlore.words import percent


@rule(before_training=True, explains=[STUCK, "initial-loss-too-high"])
def labels_shifted_twice(setup: Setup) -> Findings:
    """The labels are one ahead of the inputs, and the model shifts them again.

    Signature: A causal model computes its own loss, and nearly every label is the next input token.
    Causes:
    - A collator or data set taken from a hand-written loop.
    Fix: Leave the labels unshifted: `labels = input_ids.clone()`.
    Harmless: Shifted labels with a loss function of your own.
    """
    triples = [
        triple
        for one in setup.examples
        for triple in zip(one.labels, one.tokens, one.tokens[1:], strict=False)
        if triple[0] != UNTRAINED and triple[1] != triple[2]
    ]
    ahead = sum(label == following for label, _, following in triples)
    if setup.kind == "causal" and setup.has_own_loss and ahead > 0.9 * len(triples):
        row = next(one for one in setup.examples if one.trained)
        start = next(place for place, label in enumerate(row.labels) if label != UNTRAINED)
        yield found(
            "error",
            f"{percent(ahead / len(triples))} of the labels are the next input token, as "
            f"{row.labels[start : start + 4]} "
            f"for {row.tokens[start : start + 4]}. The model shifts them again, and learns the token "
            "after next.",
            share=ahead / len(triples),
        )
