import math
from dataclasses import replace
from functools import partial

from runlore.report import Finding
from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Unchecked, found, rule
from runlore.rules._settings import shorter_run
from runlore.rules.crash._died import died, place_of
from runlore.run import Crash
from runlore.stats import ratio
from runlore.words import number, percent


@rule(EVERY_OBJECTIVE, afterwards=True, seen=True)
def run_ended_early(facts: Facts, *, min_share: float = 0.02) -> Findings:
    """The run closed, or crashed, short of its plan.

    Signature: A closing summary or a stop flag with `min_share` of `max_steps` left, or an error at the end
    of a console log. Early stopping, and a last epoch cut short by rounding, are notes.
    Causes:
    - The job crashed. If so, its output ends with that error.
    - A callback or a time limit stopped it, or a stream ran out before `max_steps`.
    Fix: Set `max_steps` to the length you mean to run, so that the learning rate decays within it.
    Harmless: Intended early stopping, 2.97 epochs of 3, and a checkpoint of a run that goes on.
    """
    run, progress, state = facts.run, facts.progress, facts.run.state
    planned, last, asked = progress.planned_steps, progress.last_step, facts.setting("num_train_epochs")
    place = place_of(facts)
    say = partial(found, last_step=last, planned_steps=planned, spans=[(last, last)])
    if run.crash:
        yield from _crashed(facts, run.crash)
    elif state.has_ended and progress.status == "stopped-early":
        yield say(
            "note",
            f"The run stopped itself at {place}, short of its plan.",
            Do("Nothing, if that was intended."),
        )
    elif not planned:
        raise Unchecked("no max_steps")
    elif progress.status == "stopped-early" and last < (1 - min_share) * planned:
        has_run_out = (state.early_stopping_count or 0) >= (state.early_stopping_patience or math.inf)
        # Releases before 4.41 do not record callbacks, and later ones only the stock one's counter.
        is_evaluated = any(one.steps[-1] == last for one in (*facts.eval_losses, *facts.scores))
        if has_run_out or (is_evaluated and state.best_metric is not None):
            why = (
                f"by early stopping with patience {state.early_stopping_patience}"
                if has_run_out
                else "right after an evaluation, as early stopping does"
            )
            yield say("note", f"The run stopped at {place}, {why}.", Do("Nothing, if that was intended."))
            return
        rates = run.signal("learning_rate").finite.values
        share = ratio(rates[-1], rates.max()) if facts.setting("schedule_steps") and len(rates) else 0
        missed = (
            f" The last logged learning rate is {percent(share)} of its peak, so the model missed the gain "
            "of the decay."
        )
        advice_if_meant = shorter_run(facts, last, "if this length was meant")
        yield say(
            "warning",
            f"The run closed at {place}.{missed * bool(share > 0.2)}",
            *advice_if_meant,
            Do("If not, resume."),
            holds=[False, None],
        )
    elif progress.status == "finished" and asked and 0 < (epochs := progress.epochs or 0) < 0.9 * asked:
        message = (
            f"The run made all its steps but only {number(epochs)} of {number(asked)} epochs: steps per "
            "epoch were rounded down under accumulation."
        )
        advice = "If you asked for epochs, use less accumulation, or transformers 4.52 or later."
        yield found("note", message, Do(advice), last_step=last, planned_steps=planned, epochs=epochs)


def _crashed(facts: Facts, crash: Crash) -> Findings:
    """Of a kind that has a rule of its own, only what was left undone."""
    finding: Finding | None = None
    if crash.rule == "interrupted":
        finding = died(facts, "was interrupted by hand", holds=(True, None), can_resume=True, severity="note")
    elif crash.rule == "killed":
        advice = Do("Look above this, and in the scheduler's record, for who ended it and why.")
        is_sent = "SIGTERM" in crash.line or "CANCELLED" in crash.line or "-15" in crash.line
        finding = died(facts, "was ended by a signal", advice, holds=(True, None), can_resume=is_sent)
    elif crash.rule in ("exception", "not-finite", "exploded"):
        advice = Do(
            "Fix that error." if crash.line else "Give the log to its last line, which names the error."
        )
        finding = died(facts, "died", advice, holds=(True, None))
    elif (last := facts.progress.last_step) and facts.progress.status != "finished":
        finding = found(
            "error",
            f"The run ends at {place_of(facts)}.",
            Do("Go on from the last checkpoint."),
            spans=[(last, last)],
            holds=[True, None],
            last_step=last,
            planned_steps=facts.progress.planned_steps,
            crash=crash.kind,
        )
        finding = replace(finding, can_resume=True)
    yield from [finding] if finding else []
