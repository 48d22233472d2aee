import math
from dataclasses import replace
from functools import partial

from runlore.report import Action, Severity
from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Set, Unchecked, found, rule
from runlore.rules._settings import shorter_run
from runlore.stats import ratio
from runlore.words import number, percent

_RESUME = "Resume from the last checkpoint."
# For each kind of crash: the advice, and whether resuming as it is can work.
_CRASHES = {
    "out-of-memory": (
        "Use a smaller batch with more accumulation, or a lower `max_length`. Then resume.",
        False,
    ),
    "disk-full": ("Free some disk, keep fewer checkpoints with `save_total_limit`, and resume.", False),
    "time-limit": (_RESUME, True),
    "loss-scale": ("Train in bf16: fp16 overflows at every scale.", False),
    "communication": ("Look in the other ranks' logs for the first error, then resume.", True),
    "interrupted": (_RESUME, True),
    "exception": ("Fix that error, then resume from the last checkpoint.", False),
    "killed": ("Check the host's memory and the job's limits, then resume.", True),
}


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
    place = facts.at(last) + (f" of {planned:,} ({percent(last / planned)})" if planned else "")
    say = partial(found, last_step=last, planned_steps=planned, spans=[(last, last)])
    if run.crash and progress.status != "finished":
        (advice, can_resume), kind = _CRASHES[run.crash.kind], run.crash.kind
        halves = _smaller_batches(facts) if kind == "out-of-memory" else []
        severity: Severity = "note" if kind == "interrupted" else "error"
        finding = say(
            severity,
            f"The job died after {place}: {run.crash.line}",
            *halves,
            Do(_RESUME if halves else advice),
            holds=[True, None],
            crash=kind,
        )
        yield replace(finding, can_resume=can_resume)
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
            f" The learning rate was still at {percent(share)} of its peak, so the model missed the gain "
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


def _smaller_batches(facts: Facts) -> list[Action]:
    names = ("per_device_train_batch_size", "gradient_accumulation_steps")
    size, steps = (int(facts.setting(name) or 0) for name in names)
    return [Set(names[0], size // 2), Set(names[1], 2 * steps)] if size and steps and not size % 2 else []
