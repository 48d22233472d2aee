"""Works out, from a `Run`, everything that is a matter of fact and not of judgement."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from runlore.detect.frozen import is_rounded
from runlore.detect.level import Curve
from runlore.detect.trend import Trend
from runlore.engines import Engine, engine_named
from runlore.recover import stated
from runlore.recover.batches import batch_settings
from runlore.recover.guarded import as_it_stands, guard_events
from runlore.recover.objective import REINFORCEMENT, identities, objective_of, reward_components
from runlore.recover.progress import measure_progress, starts_at_beginning
from runlore.recover.rate import RateHistory, recover_rates
from runlore.recover.release import date_release
from runlore.recover.resumes import find_resumes
from runlore.recover.selection import selection_settings
from runlore.report import Disagreement, Event, Progress, Recipe, Release, Setting
from runlore.roles import TRAINING_ROLES, Signal, is_held_out, role_of
from runlore.run import Run
from runlore.stats import Floats, Ints
from runlore.words import number

_COSMETIC = re.compile(r"format|xml|tag|struct|think|length", re.I)


@dataclass(frozen=True, eq=False)
class Facts:
    """A run with what was recovered from it: the input of every rule."""

    run: Run
    objective: str
    # False for an excerpt, whose first row is not the run's first.
    from_start: bool
    rates: RateHistory
    recipe: Recipe
    disagreements: tuple[Disagreement, ...]
    events: tuple[Event, ...]
    progress: Progress
    release: Release
    _trends: dict[Signal, Trend] = field(default_factory=dict)

    @property
    def engine(self) -> Engine:
        return engine_named(self.run.source.engine)

    @property
    def is_reinforcement(self) -> bool:
        return self.objective in REINFORCEMENT

    @cached_property
    def loss(self) -> Signal:
        """The training loss without NaN, and without the zeros that stand for NaN or for no labels."""
        loss = self.run.signal("loss")
        return loss.only(loss.finite if loss.finite.values.all() else loss.finite[loss.finite.values != 0])

    @cached_property
    def reward(self) -> Signal:
        return self.run.signal("reward").only(self.run.signal("reward").finite)

    @property
    def main(self) -> Signal:
        """What training itself is judged by: the reward in reinforcement learning, or else the loss."""
        return self.reward if self.is_reinforcement else self.loss

    @cached_property
    def eval_losses(self) -> list[Signal]:
        """The loss of each held-out set."""
        return list(map(self._of_training, self.run.roles.get("eval_loss", ())))

    @cached_property
    def scores(self) -> list[Signal]:
        """The held-out scores of the task, led by the one that chose the best checkpoint."""
        chosen = self.recipe.get("metric_for_best_model")
        scores = [self._of_training(score) for score in self.run.roles.get("score", ())]
        is_sure = chosen and chosen.certainty != "likely"
        if (
            is_sure
            and chosen
            and chosen.value in self.run
            and not role_of(chosen.value)
            and self.setting("greater_is_better")
        ):
            # Its name tells nothing, but the run itself says what it is for.
            rows = self.run[chosen.value]
            scores.append(self._of_training(Signal(rows.steps, rows.values, chosen.value, "score")))
        scores = [score for score in scores if len(score.finite)]
        return sorted(scores, key=lambda score: not (is_sure and chosen and chosen.value == score.name))

    @cached_property
    def score(self) -> Signal:
        return self.scores[0] if self.scores else self.run.signal("score")

    def _of_training(self, signal: Signal) -> Signal:
        """Without a closing evaluation of the reloaded best model, or of another set."""
        loss = self.run.signal("eval_loss").values
        is_reloaded = (
            len(loss) > 2 and loss[-1] in loss[:-2] and loss[-1] != loss[-2] and not is_rounded(loss[-1])
        )
        kept = np.diff(signal.steps, prepend=-1) > 0
        kept[-1] &= not is_reloaded or len(kept) == 1
        return signal.only(signal[kept])

    def trend(self, signal: Signal) -> Trend:
        """Of a signal that has a finite row."""
        if signal not in self._trends:
            epochs = (self.progress.epochs or 0) * signal.interval / max(self.run.last_step, 1)
            self._trends[signal] = Trend(Curve(signal, sees_same_data=signal.role == "loss" and epochs > 0.9))
        return self._trends[signal]

    @cached_property
    def peak_rate(self) -> float:
        """0 where it is unknown."""
        logged = self.run.signal("learning_rate").finite.values
        return float(self.setting("learning_rate") or (logged.max(initial=0) if self.from_start else 0))

    @cached_property
    def main_metric(self) -> str | None:
        reward = self.run.signal("reward") if self.is_reinforcement else None
        signal = reward or self.run.signal("loss", "eval_loss")
        return signal.name if signal else None

    @cached_property
    def components(self) -> dict[str, Signal]:
        """The finite rows of each reward function, under its name."""
        parts = list(reward_components(self.run).items())[:50] if self.is_reinforcement else []
        return {n: Signal(s.finite.steps, s.finite.values, n, "reward") for n, s in parts if len(s.finite)}

    @cached_property
    def tasks(self) -> dict[str, Signal]:
        """The reward functions that pay for the answer, rather than for its form."""
        return {name: part for name, part in self.components.items() if not _COSMETIC.search(name)}

    @cached_property
    def length(self) -> int | None:
        """The planned steps. TRL's PPO loop has counted those in another unit, and so finished in fewer."""
        planned, last = self.run.state.max_steps, self.run.last_step
        return last if planned and self.progress.status == "finished" and last < 0.9 * planned else planned

    @cached_property
    def resumes(self) -> list[int]:
        return [event.step for event in self.events if event.kind == "resume"]

    @cached_property
    def warmup_end(self) -> int:
        """The step at which the rate first peaks; 0 if there is no sign of a warmup."""
        if self.rates.in_warmup:
            return self.run.last_step
        return int(self.setting("warmup_steps") or 0)

    def setting(self, name: str) -> float | None:
        """A recipe value that is a number."""
        value = self.recipe[name].value if name in self.recipe else None
        return value if isinstance(value, int | float) else None

    def epochs_at(self, steps: Ints) -> Floats:
        """Passes over the data at these steps; NaN where the log does not count them."""
        epoch = self.run["epoch"].finite
        if "epoch_index" in self.run and self.progress.epochs and self.run.last_step:
            return steps * self.progress.epochs / self.run.last_step
        if self.progress.epochs is None or not len(epoch):
            return np.full(len(steps), np.nan)
        return epoch.values if steps is epoch.steps else np.interp(steps, epoch.steps, epoch.values)

    def at(self, step: int) -> str:
        """ "step 1,200", or "row 3" in a log without steps."""
        return f"{self.run.unit} {step:,}"


def recover(run: Run) -> Facts:
    objective, from_start = objective_of(run), starts_at_beginning(run)
    run = as_it_stands(run)
    if "total_flos" in run.state.fields and any("total_flos" not in summary for summary in run.summaries):
        # An evaluation of the training set logs a train_loss and speeds too, but never this count.
        run = replace(run, summaries=tuple(summary for summary in run.summaries if "total_flos" in summary))
    rates, plan = recover_rates(run, from_start), _plan(run)
    if not run.is_trainers and rates.skips:
        # Only the Trainer is known to hold its schedule at a skipped step.
        rates = RateHistory(in_warmup=rates.in_warmup)
    if not plan and (steps := _steps_of_stated_epochs(run, rates)):
        plan = {"max_steps": Setting(steps, "likely", "the schedule's length, and the stated epochs'")}
        run = replace(run, state=replace(run.state, max_steps=steps))
    given = stated.stated_settings(run)
    rates = stated.confirm_rates(run, given, rates)
    skips, resumes = _skip_events(run, rates), find_resumes(run, rates)
    recipe = {
        **rates.recipe,
        **plan,
        **batch_settings(run, objective),
        **identities(run, objective),
        **_precision(skips),
        **selection_settings(run),
        **_intervals(run),
    }
    if "steps-inferred" in run.source.repairs or not run.is_trainers:
        # Nothing is surer than the steps, and the logging habits, that it rests on.
        recipe = {
            name: replace(s, certainty="likely") if s.certainty == "exact" else s
            for name, s in recipe.items()
        }
    recipe, disagreements = stated.join(run, recipe, given)
    batch = recipe.get("effective_batch_size")
    progress = measure_progress(
        run, resumes[-1].step if resumes else 0 if from_start else None, batch.value if batch else None
    )
    events = [*resumes, *skips, *_change_events(rates), *guard_events(run)]
    events += [Event("crash", run.last_step, run.crash.line)] if run.crash else []
    ordered = tuple(sorted(events, key=lambda event: event.step))
    return Facts(
        run,
        objective,
        from_start,
        rates,
        recipe,
        tuple(disagreements),
        ordered,
        progress,
        date_release(run, rates),
    )


def _plan(run: Run) -> Recipe:
    planned = run.state.max_steps
    return {"max_steps": Setting(planned, "given", "stated in the log")} if planned else {}


def _steps_of_stated_epochs(run: Run, rates: RateHistory) -> int | None:
    """A tracker has the arguments, which give the length in epochs. The schedule can bear out its steps."""
    epochs, done = run.state.num_train_epochs, run["epoch"].finite
    if run.source.format == "trainer_state" or not (
        epochs and rates.schedule and len(done) and done.values[-1] > 0
    ):
        return None
    steps = epochs * int(done.steps[-1]) / float(done.values[-1])
    return rates.schedule.length if abs(rates.schedule.length - steps) <= 0.01 * steps + epochs else None


def _intervals(run: Run) -> Recipe:
    state, recipe = run.state, {}
    training = run.signal(*TRAINING_ROLES)
    evaluated = next((run[name] for name in run.metrics if is_held_out(name)), None)
    # The state shows an interval even when the strategy is "epoch" or "no", so the rows must bear it out.
    for name, stated_interval, series in (
        ("logging_steps", state.logging_steps, training),
        ("eval_steps", state.eval_steps, evaluated),
    ):
        if not series or not run.has_steps:
            continue
        if stated_interval and (
            series.interval == stated_interval or (len(series) < 3 and not series.steps[-1] % stated_interval)
        ):
            recipe[name] = Setting(stated_interval, "given", "stated in the log")
        elif len(series) > 2:
            recipe[name] = Setting(series.interval, "likely", "the spacing of the rows")
    return recipe


def _skip_events(run: Run, rates: RateHistory) -> list[Event]:
    """One event for each place where the rate falls behind, with a stall as one."""
    events: list[Event] = []
    logged = run.signal("learning_rate")
    for step, skipped in rates.skips:
        earlier = logged.between(events[-1].step, step).values if events else None
        if earlier is not None and earlier[0] == earlier[-1] == earlier[len(earlier) // 2]:
            events[-1] = Event("skipped-step", events[-1].step, events[-1].why, events[-1].count + skipped)
        else:
            events.append(Event("skipped-step", step, "the rate falls behind its schedule", skipped))
    return events


def _precision(skips: list[Event]) -> Recipe:
    if skips:
        return {"fp16": Setting(True, "likely", "steps were skipped, most often by its loss scaler")}
    return {}


def _change_events(rates: RateHistory) -> list[Event]:
    return [
        Event(
            "schedule-change", c.step, f"the rate goes from {number(c.rate_before)} to {number(c.rate_after)}"
        )
        for c in rates.changes
    ]
