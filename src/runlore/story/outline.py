"""What kind of run it was, how far it got, and what happened to it on the way."""

import math
from collections.abc import Iterator

from runlore.recover import Facts
from runlore.run import Intervention
from runlore.schedules import Schedule
from runlore.words import count, duration, listing, number, percent

_KINDS = {
    "supervised": "A supervised run",
    "reward": "A reward-model run",
    "orpo": "An ORPO run",
    "rloo": "An RLOO run",
    "rl": "A reinforcement-learning run",
    "distillation": "A distillation run",
}
_DECAYS = {
    "linear": "a linear decay",
    "WarmupDecayLR": "a linear decay",
    "polynomial": "a polynomial decay",
    "inverse_sqrt": "an inverse-square-root decay",
    "cosine_with_restarts": "a cosine with restarts",
    "warmup_stable_decay": "a flat stretch and a closing decay",
}


def without_rows(facts: Facts) -> Iterator[str]:
    progress = facts.progress
    yield f"The log holds no metrics, only {'how the job ended' if facts.run.crash else 'warnings'}."
    if progress.planned_steps:
        yield f"Its progress bar got to step {progress.last_step:,} of {progress.planned_steps:,}."


def extent(facts: Facts) -> Iterator[str]:
    run, progress = facts.run, facts.progress
    kind = _KINDS.get(facts.objective, f"A {facts.objective.upper()} run")
    if facts.objective == "rl" and not facts.reward:
        kind = "Probably a reinforcement-learning run"
    if facts.objective == "dpo" and not any("rewards/" in name for name in run.metrics):
        kind = "Probably a preference run"
    if not run.records:
        kind = "A run with an empty history"
    kind += f" in {facts.engine.title}" * (not run.is_trainers and bool(facts.engine.title))
    last, planned = progress.last_step, progress.planned_steps
    epochs = ""
    if progress.epochs and progress.epochs >= 0.01:
        shown = number(progress.epochs, 1 if progress.epochs < 0.1 else 2 if progress.epochs < 1 else 3)
        epochs = f"{shown} epoch{'s' * (shown != '1')}"
    took = f" in {duration(progress.seconds_elapsed)}" if progress.seconds_elapsed else ""
    took += " since its last resume" if took and facts.resumes and "training_step_time" not in run else ""
    place = f"step {last:,}" + (f" of {planned:,}" if planned else "")
    details = ", ".join(filter(None, [percent(last / planned) if planned else "", epochs]))
    place += f" ({details})" if details else ""
    if run.counts_epochs:
        yield _in_epochs(facts, kind)
        if run.is_trainers and facts.loss.between(0, 0):
            yield "Its rows round epochs down, so the first is 0."
    elif not run.has_steps:
        excerpt = "" if facts.from_start else "an excerpt of "
        end = (
            ""
            if progress.status != "finished"
            else " It ends with its closing summary."
            if run.summaries
            else " It ran to its end."
        )
        yield (
            f"{kind}, seen in {excerpt}{count(run.last_step or run.records, 'row')} without step "
            f"numbers{f', up to {epochs}' if epochs else ''}.{end}"
        )
    elif progress.status == "finished":
        steps = count(last if run.state.global_step else max(last, planned or 0), "step")
        # The epochs are those of the last row, which may come before the last step.
        epochs *= bool(run.state.global_step) or last >= (planned or 0)
        yield f"{kind} that finished its {steps}{f' ({epochs})' if epochs else ''}{took}."
    elif progress.status == "stopped-early":
        yield f"{kind} that closed early, at {place}{took.replace(' in ', ', after ', 1)}."
    elif progress.status == "unknown":
        yield f"{kind} at {place}; the log does not say how long it was meant to be."
    else:
        has_ended = run.crash or any(item.action == "stop" for item in run.interventions)
        yield f"{kind} at {place}{'' if has_ended else ': a checkpoint, a live job or a crash'}."
    if run.has_steps and not facts.from_start and len(facts.main) > 1:
        yield f"The log begins at {facts.at(facts.main.steps[0])}."
    if progress.seconds_left and progress.steps_per_second:
        yield (
            f"At {number(1 / progress.steps_per_second)} s a step it has about "
            f"{duration(progress.seconds_left)} left."
        )
    elif progress.seconds_left:
        yield f"By its own estimate it has about {duration(progress.seconds_left)} left."
    if run.crash:
        ending = "was interrupted by hand" if run.crash.rule == "interrupted" else "died"
        yield f"{'Afterwards' if progress.status == 'finished' else 'There'} the job {ending}."


def _in_epochs(facts: Facts, kind: str) -> str:
    run, status = facts.run, facts.progress.status
    first = min(int(series.steps[0]) for series in run.metrics.values())
    seen = "" if facts.from_start else f", seen from epoch {first:,} on,"
    if status == "finished":
        # Where they are rounded down, the last may be a part.
        its = "after about" if run.is_trainers and facts.loss.between(0, 0) else "its"
        return f"{kind}{seen} that finished {its} {count(round(facts.progress.epochs or 0), 'epoch')}."
    if not (planned := run.state.num_train_epochs):
        return f"{kind}{seen} at epoch {run.last_step:,}; the log does not say how long it was meant to be."
    ending = "that stopped itself " * (status == "stopped-early")
    return f"{kind}{seen} {ending}at epoch {run.last_step:,} of {planned:,.0f}."


def schedule(facts: Facts) -> Iterator[str]:
    rates, logged = facts.rates, facts.run.signal("learning_rate").finite.values
    if rates.in_warmup:
        state = (
            "is still warming up, at"
            if facts.progress.status in ("unfinished", "unknown")
            else "never left warmup, and reached"
        )
        yield f"Its learning rate {state} {number(logged[-1])}."
    elif rates.changes:
        yield f"Its schedule changes after step {listing([f'{change.step:,}' for change in rates.changes])}."
    elif rates.schedule and len(logged) > 1:
        yield _schedule_sentence(rates.schedule, facts)
    elif rates.shape and facts.run.has_steps and "lr_scheduler_type" not in facts.recipe:
        yield f"No schedule was found for its learning rate, which {rates.shape}."
    elif rates.shape:
        yield f"The learning rate {rates.shape}."


def _schedule_sentence(found: Schedule, facts: Facts) -> str:
    peak, warmup = number(found.peak, 4), round(found.warmup / found.stride)
    hedge = (
        ""
        if facts.recipe.get("warmup_steps", facts.recipe["learning_rate"]).certainty in ("exact", "given")
        else " probably"
    )
    start = f"warms up to {peak} over {count(warmup, 'step')}" if warmup else f"starts at {peak}"
    if found.kind in ("constant", "WarmupLR"):
        return (
            f"Its learning rate{hedge} {start} and stays there."
            if warmup
            else f"Its learning rate is constant at {peak}."
        )
    if warmup >= (facts.progress.planned_steps or math.inf):
        return f"Its learning rate{hedge} {start}, which is the whole run or more."
    floor = f" to {number(found.lowest)}" if found.lowest > 0.001 * found.peak else ""
    return (
        f"Its learning rate{hedge} {start}{',' if warmup else ''} {'then' if warmup else 'and'} follows "
        f"{_DECAYS.get(found.kind, 'a cosine')}{floor}."
    )


def interruptions(facts: Facts) -> Iterator[str]:
    resumes = [event for event in facts.events if event.kind == "resume"]
    # Only a log that goes back in steps shows a resume. Any other clue has other explanations.
    was = "was" if all(event.step in facts.run.restarts for event in resumes) else "was probably"
    if len(resumes) == 1:
        yield f"It {was} resumed from {facts.at(resumes[0].step)}: {resumes[0].why}."
    elif resumes:
        yield f"It {was} resumed from {facts.run.unit}s {listing([f'{event.step:,}' for event in resumes])}."
    skips = [event for event in facts.events if event.kind == "skipped-step"]
    if skipped := sum(event.count for event in skips):
        # The scaler needs some tries at first, and then probes its limit only now and then.
        late = sum(event.count for event in skips if event.step > max(50, facts.main.interval))
        few = skipped - late <= 30 and late <= 4 + facts.run.last_step // 500
        places = listing([f"{event.step:,}" for event in skips], 3)
        # Releases differ by one step in the rate that they log, and only a state shows its release.
        about = "About " * (skipped > 1 and facts.run.source.format != "trainer_state")
        yield (
            f"{about}{count(skipped, 'optimiser step')} {'was' if skipped == 1 else 'were'} skipped (seen at "
            f"step{'s' * (len(skips) > 1)} {places})"
            + (", which is normal under mixed precision." if few else ".")
        )


def guarding(facts: Facts) -> Iterator[str]:
    def done(action: str) -> list[Intervention]:
        return [item for item in facts.run.interventions if item.action == action]

    def where(action: str) -> str:
        steps = [f"{item.step:,}" for item in done(action)]
        return f"at step{'s' * (len(steps) > 1)} {listing(steps, 3)}"

    share = math.prod(item.factor for item in done("lower-rate"))
    deeds = {
        "skip": f"skipped {count(sum(item.steps for item in done('skip')), 'bad step')}",
        "rollback": f"went back to earlier weights {where('rollback')}",
        "lower-rate": f"lowered the learning rate to {number(share)} of its schedule",
        "new-level": f"took a higher loss for harder data {where('new-level')}",
        "stop": f"ended the run {where('stop')}",
    }
    if told := [deed for action, deed in deeds.items() if done(action)]:
        yield f"Its guard {listing(told)}."
    traces = {item.text: item.step for item in reversed(done("culprit"))}
    for text, step in sorted(traces.items(), key=lambda trace: trace[1])[:3]:
        yield f"At step {step:,}: {text}"
