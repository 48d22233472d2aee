from functools import partial

from runlore import outcomes
from runlore.rules._base import EVERY_OBJECTIVE, WORSE, Do, Facts, Findings, Set, found, rule
from runlore.words import number


@rule(EVERY_OBJECTIVE, needs=["eval_loss|score"], shows=WORSE, afterwards=True, trainer_only=True, seen=False)
def best_checkpoint_lost(facts: Facts, *, min_gap: float = 0.05) -> Findings:
    """The checkpoint that the run keeps as its best is not its best.

    Signature: `best_metric` is the worst value of a metric whose name tells its direction. Or the best
    evaluation is `min_gap` better than the tracked best (or, untracked, the last) and its step was not saved:
    a warning if the folder shows that, and otherwise a note.
    Causes:
    - `greater_is_better` is the wrong way round, as its default is for WER. If so, the worst value is kept.
    - Saves and evaluations are out of step, or `save_total_limit` deleted the best.
    Fix: Save at every evaluation, and turn on `load_best_model_at_end`.
    Harmless: A run whose last evaluation is its best, or that selects on another metric.
    """
    chosen, state = facts.recipe.get("metric_for_best_model"), facts.run.state
    signals = [one for one in (*facts.eval_losses, *facts.scores) if not chosen or one.name == chosen.value]
    # With a task metric at hand, nobody need be choosing by the loss.
    if (
        not signals
        or len(signals[0].finite) < 2
        or (not chosen and (state.best_metric is not None or facts.scores or facts.is_reinforcement))
    ):
        return
    signal, rows, row = signals[0], signals[0].finite, outcomes.best_row(signals[0])
    best, step, saved = float(rows.values[row]), int(rows.steps[row]), facts.run.checkpoints
    kept = float(rows.values[-1]) if state.best_metric is None else state.best_metric
    if not signal.direction * (best - kept) > min_gap * abs(best):
        return
    say = partial(found, metric=signal.name, best_step=step, best=best, kept=kept)
    message = f"{signal.name} is best at {facts.at(step)} ({number(best)} against {number(kept)})"
    is_worst = signal.direction * kept == (signal.direction * rows.values).min()
    # The default direction is right for a loss, whose worst value may be the only one that was saved.
    if state.best_metric is not None and len(rows) > 2 and is_worst and not signal.name.endswith("loss"):
        check = Do("If `load_best_model_at_end` was on, the final model is the worst one.")
        yield say(
            "warning",
            f"{message}, but the run tracks the worst as its best.",
            Set("greater_is_better", signal.direction > 0),
            check,
            holds=[True, None],
        )
    elif saved is not None and step not in saved:
        yield say("warning", f"{message}, and no checkpoint of that step is there.", holds=[False, None])
    elif state.best_metric is not None or (saved is None and state.save_steps and step % state.save_steps):
        yield say("note", f"{message}, which may not have been saved.", Do("Save at every evaluation."))
