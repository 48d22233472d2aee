"""How the run ended, and what its closing summary gets wrong."""

from collections.abc import Iterator

from runlore.recover import Facts
from runlore.recover.resumes import launch_start
from runlore.report import Finding
from runlore.rules._advice import length_change
from runlore.rules._base import EVERY_OBJECTIVE, Unchecked, rule
from runlore.rules._signals import live_loss
from runlore.stats import mean, tail
from runlore.words import number, percent

_CRASH_ADVICE = {
    "out-of-memory": "Halve `per_device_train_batch_size` and double `gradient_accumulation_steps`, or lower "
    "`max_length`; if it died in evaluation, set `eval_accumulation_steps`. Then resume.",
    "disk-full": "Free some disk, set `save_total_limit=2`, and resume.",
    "time-limit": "Resume with `trainer.train(resume_from_checkpoint=True)`.",
    "loss-scale": "Set `bf16=True, fp16=False`: fp16 overflows at every scale.",
    "communication": "Look in the other ranks' logs for the first error, then resume.",
    "interrupted": "Resume with `trainer.train(resume_from_checkpoint=True)`.",
    "exception": "Mend that error, then resume with `trainer.train(resume_from_checkpoint=True)`.",
    "killed": "Check the host's memory and the job's limits, then resume.",
}


@rule(EVERY_OBJECTIVE, seen=True)
def run_ended_early(facts: Facts, *, min_share: float = 0.02) -> Iterator[Finding]:
    """The run closed, or crashed, short of its plan.

    Signature: A closing summary or a stop flag with `min_share` of `max_steps` left, or an error at the end
    of a console log. Early stopping, and a last epoch cut short by rounding, are notes.
    Causes:
    - A callback or a time limit stopped it. If so, some callback sets `should_training_stop`.
    - A stream ran out before `max_steps`.
    Fix: Set `max_steps` to the length you mean to run, so that the rate decays within it.
    Harmless: Intended early stopping, 2.97 epochs of 3, and a checkpoint of a run that goes on.
    """
    run, progress = facts.run, facts.progress
    planned, last = progress.planned_steps, progress.last_step
    of_plan = f" of {planned:,} ({percent(last / planned)})" if planned else ""
    evidence = {"last_step": last, "planned_steps": planned}
    if run.crash and progress.status != "finished":
        yield Finding(
            "note" if run.crash.kind == "interrupted" else "error",
            f"The job died after {facts.at(last)}{of_plan}: {run.crash.line}",
            _CRASH_ADVICE[run.crash.kind],
            ((last, last),),
            {**evidence, "crash": run.crash.kind},
            changes=_smaller_batches(facts) if run.crash.kind == "out-of-memory" else {},
            causes=("The error above; the full traceback is at the end of the log.",),
        )
    elif not planned:
        raise Unchecked("no max_steps")
    elif progress.status == "stopped-early" and last < (1 - min_share) * planned:
        if why := _early_stopping(facts):
            message = f"The run stopped at step {last:,}{of_plan}, {why}."
            yield Finding("note", message, "Nothing, if that was intended.", ((last, last),), evidence)
            return
        rates = run["learning_rate"].finite.values
        undecayed = facts.setting("schedule_steps") and len(rates) and rates[-1] > 0.2 * rates.max()
        yield Finding(
            "warning",
            f"The run closed at step {last:,}{of_plan}."
            + (
                f" The rate was still at {percent(rates[-1] / rates.max())} of its peak, "
                "so the model missed the gain of the decay."
                if undecayed
                else ""
            ),
            f"If this length was meant, set `max_steps={last}` so that the rate decays within it; if not, "
            "resume.",
            ((last, last),),
            evidence,
            changes=length_change(facts, last),
        )
    elif (
        progress.status == "finished"
        and (asked := facts.setting("num_train_epochs"))
        and 0 < (progress.epochs or 0) < 0.9 * asked
    ):
        yield Finding(
            "note",
            f"The run made all its steps but only {number(progress.epochs or 0)} of {number(asked)} epochs: "
            "steps per epoch were rounded down under accumulation.",
            "If you asked for epochs, lower `gradient_accumulation_steps` or use transformers 4.52 or later.",
            evidence={**evidence, "epochs": progress.epochs},
        )


def _smaller_batches(facts: Facts) -> dict[str, int]:
    size, steps = (
        int(facts.setting(name) or 0)
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps")
    )
    if size < 2 or size % 2 or not steps:
        return {}
    return {"per_device_train_batch_size": size // 2, "gradient_accumulation_steps": 2 * steps}


def _early_stopping(facts: Facts) -> str | None:
    state = facts.run.state
    if state.early_stopping_patience and (state.early_stopping_count or 0) >= state.early_stopping_patience:
        return f"by early stopping with patience {state.early_stopping_patience}"
    evaluated = any(
        series.steps[-1] == facts.run.last_step
        for name, series in facts.run.metrics.items()
        if name.startswith("eval_")
    )
    # Releases before 4.41 do not record callbacks, and later ones only the stock one's counter.
    if evaluated and state.best_metric is not None:
        return "right after an evaluation and with a best checkpoint tracked, as early stopping does"
    return None


@rule(EVERY_OBJECTIVE, seen=True)
def summary_misleading(facts: Facts, *, min_ratio: float = 1.1) -> Iterator[Finding]:
    """The closing summary overstates the speed or understates the loss. Only ever a note.

    Signature: `train_steps_per_second` is `min_ratio` times what the steps really run allow, or `train_loss`
    is lower than the logged losses allow.
    Causes:
    - Before transformers 5.19 the summary divides the planned steps, not those run, by this launch's time.
    Fix: Quote the true figures given here.
    Harmless: A `train_loss` above the last loss: it is the mean of the whole run.
    """
    if not facts.run.summaries:
        raise Unchecked("no train_runtime")
    summary, true_speed = facts.run.summaries[-1], facts.progress.steps_per_second
    claimed, parts = summary.get("train_steps_per_second", 0), []
    evidence: dict[str, float] = {}
    # Three decimals leave a slow run's speed only roughly known.
    if true_speed and facts.progress.status != "unfinished" and claimed - 0.0005 > min_ratio * true_speed:
        samples = facts.progress.samples_per_second
        parts.append(
            f"The summary's {number(claimed)} steps/s counts steps that this launch never ran. "
            "The true speed is "
            f"{number(true_speed)} steps/s{f' ({number(samples)} samples/s)' if samples else ''}, "
            f"{number(claimed / true_speed, 2)} times less."
        )
        evidence |= {"reported_steps_per_second": claimed, "steps_per_second": true_speed}
    loss = live_loss(facts).values
    if (start := launch_start(facts.run)) and len(loss):
        true_mean = summary["train_loss"] * summary["step"] / (summary["step"] - start)
        parts.append(
            f"Its train_loss of {number(summary['train_loss'])} is too low: the mean since the resume is "
            f"{number(true_mean)}, and the last loss {number(mean(tail(loss, 0.02)))}."
        )
        evidence |= {"reported_train_loss": summary["train_loss"], "train_loss": true_mean}
    if parts:
        yield Finding("note", " ".join(parts), evidence=evidence)
