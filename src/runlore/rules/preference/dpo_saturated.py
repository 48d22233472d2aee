from runlore.rules._base import Facts, Findings, found, require_rows, rule
from runlore.stats import mean, median, ratio, true_spans
from runlore.words import number, percent


@rule(
    ["dpo", "cpo", "reward"],
    needs=["loss", "epoch", "accuracy", "margin"],
    explains=["dpo-chosen-falling"],
    seen=True,
)
def dpo_saturated(facts: Facts, *, max_epoch: float = 0.1, min_margin: float = 5) -> Findings:
    """The pairs are told apart almost at once, so something trivial separates them.

    Signature: Five rows in a row have accuracy of 0.9 and a loss under 0.05, beginning before epoch
    `max_epoch`, and the margin passes `min_margin` within the first epoch.
    Causes:
    - A surface cue such as length. If so, `logps/chosen` and `logps/rejected` are far apart from the start.
    - Another cue, such as the source model; or far too high a learning rate.
    Fix: Use harder pairs of matched length, and read samples.
    Harmless: An accuracy of 1.0 in later epochs, or flipping between 0, 0.5 and 1 at a tiny batch.
    """
    run, loss = facts.run, facts.run.signal("loss")
    require_rows(len(loss), 5, loss.name)
    solved, epochs = (
        (run.signal("accuracy").at(loss.steps) >= 0.9) & (loss.values < 0.05),
        facts.epochs_at(loss.steps),
    )
    first = next((first for first, last in true_spans(solved) if last - first >= 4), None)
    if first is None or not epochs[first] <= max_epoch or mean(solved[first:]) <= 0.7:
        return
    margin = median(
        run.signal("margin")
        .finite.between(loss.steps[first], loss.steps[epochs <= max(1, max_epoch)][-1])
        .values
    )
    gap = ratio(*(mean(run.signal(role).values[:1]) for role in ("chosen_logp", "rejected_logp")))
    if margin > min_margin:
        yield found(
            "warning",
            f"From {facts.at(loss.steps[first])}, {percent(epochs[first])} into the first epoch, nearly "
            "all unseen pairs are "
            f"ranked right. The median margin over the rest of that epoch is {number(margin)}.",
            spans=[loss.span(first)],
            holds=[gap > 1.5 or gap < 1 / 1.5 or None, None],
            epoch=epochs[first],
            margin=margin,
        )
