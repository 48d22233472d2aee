from runlore.rules._base import Findings, found, rule
from runlore.rules.setup._setup import Setup


@rule(before_training=True)
def eval_in_train(setup: Setup, *, min_share: float = 0.05) -> Findings:
    """Evaluation rows are training rows too.

    Signature: Two or more of the sampled evaluation rows, and `min_share` of them, equal a training row. Of a
    large training set only a part is compared.
    Causes:
    - The split was made after duplicating or augmenting.
    Fix: Remove duplicates, then split, as with `dataset.train_test_split(0.05)`, and augment only the
    training part.
    Harmless: A task with so few possible rows that they must repeat.
    """
    if (shared := len(setup.shared_rows)) >= max(2, min_share * setup.compared_rows):
        yield found(
            "warning",
            f"At least {shared:,} of {setup.compared_rows:,} sampled evaluation rows are training rows "
            "too, such as "
            f"its row {setup.shared_rows[0]:,}. Held-out scores will look better than they are.",
            share=shared / setup.compared_rows,
            eval_rows=list(setup.shared_rows),
        )
