"""A run as its log records it: metrics held as columns, and the facts around them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from runlore.roles import Role, Signal, assign
from runlore.series import NO_SERIES, Series

_MOST_SIGNALS = 50
_CRASH_KINDS = {
    "gpu-out-of-memory": "out-of-memory", "host-out-of-memory": "out-of-memory", "disk-full": "disk-full",
    "time-limit": "time-limit", "loss-scale-exhausted": "loss-scale", "collective-timeout": "communication",
    "interrupted": "interrupted", "killed": "killed",
}  # fmt: skip


@dataclass(frozen=True)
class Source:
    """Where a run was read from, and what had to be repaired to read it."""

    path: str
    format: str
    repairs: tuple[str, ...] = ()
    # Which of the runs in the file this is, and how many there are.
    position: tuple[int, int] = (1, 1)
    # What a tracker calls the run.
    name: str | None = None
    # Other logs of the same run that added to this one.
    merged: tuple[str, ...] = ()
    engine: str = "transformers"


@dataclass(frozen=True)
class State:
    """What a log says outside its rows. None is "not stated"."""

    # The top-level fields as they were written, without the history.
    stated: Mapping[str, Any] = field(default_factory=dict)
    fields: frozenset[str] = frozenset()
    global_step: int | None = None
    max_steps: int | None = None
    epoch: float | None = None
    num_train_epochs: float | None = None
    logging_steps: int | None = None
    eval_steps: int | None = None
    save_steps: int | None = None
    train_batch_size: int | None = None
    best_metric: float | None = None
    best_checkpoint_step: int | None = None
    told_to_stop: bool = False
    early_stopping_patience: int | None = None
    early_stopping_count: int | None = None
    # The log says in words that training ended as intended.
    has_ended: bool = False
    # The job had a further fold or stage to train, after the one that this run is.
    has_more_stages: bool = False


@dataclass(frozen=True)
class Given:
    """A setting that a file states, and that file's name."""

    value: Any
    file: str


@dataclass(frozen=True)
class Crash:
    """The error that ends a console log."""

    # The rule that names it, and its first cause as the log gives it.
    rule: str
    line: str
    # All that was printed after the last progress.
    text: str = ""
    # The ranks that printed it, in that order.
    ranks: tuple[int, ...] = ()
    # How many launches have died of it without getting any further.
    times: int = 1

    @property
    def kind(self) -> str:
        """The coarser name that a finding's evidence gives."""
        return _CRASH_KINDS.get(self.rule, "exception")


# In the text of a preflight's finding, this stands between its message and its advice.
BEFORE_ADVICE = " Do: "
# What follows the rows that a culprit names, and what to do about them.
OF_THE_DATA, MEND_ROWS = " of the data set", "Look at those rows, and mend or drop them."
GUARD_ACTIONS = ("warning", "skip", "rollback", "lower-rate", "new-level", "stop", "culprit", "preflight")


@dataclass(frozen=True)
class Intervention:
    """Something that a guard said or did at `step`, about the steps from `first_step` on."""

    action: str
    step: int
    first_step: int
    text: str
    rule: str = ""
    # What the learning rate was multiplied by.
    factor: float = 1.0
    # Of a warning: its finding's severity while that stands, and "note" once it has passed.
    severity: str = "note"

    @property
    def steps(self) -> int:
        return self.step - self.first_step + 1


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """A training run. `run[name]` is a metric's `Series`, empty if it was never logged."""

    source: Source
    metrics: Mapping[str, Series]
    records: int
    state: State = State()
    # Each closing summary (`train_runtime` and so on) with its `step`; one per launch that ended.
    summaries: tuple[Mapping[str, float], ...] = ()
    # False when the log has no steps, and rows are numbered instead.
    has_steps: bool = True
    # Significant digits that the source keeps of a value, where it is known to round.
    digits: int | None = None
    # Steps that the log itself shows a resume from.
    restarts: tuple[int, ...] = ()
    # Steps of the checkpoints known to have been saved; None where the source cannot tell.
    checkpoints: tuple[int, ...] | None = None
    given: Mapping[str, Given] = field(default_factory=dict)
    # Files beside the log that could not be read, each with the reason.
    unread: tuple[str, ...] = ()
    crash: Crash | None = None
    interventions: tuple[Intervention, ...] = ()
    # Without steps: whether each row is an epoch, and stands at that epoch's number.
    counts_epochs: bool = False
    # The key in the log of each metric that has another name here.
    logged_as: Mapping[str, str] = field(default_factory=dict)
    # What the last lines that told of a checkpoint call it, oldest first.
    saves: tuple[str, ...] = ()
    # What to say of each warning in the log that looks alarming and is not.
    harmless: tuple[str, ...] = ()
    # What the last lines on overflow lowered the loss scale to.
    loss_scales: tuple[float, ...] = ()
    # The places of the runs in the same file whose loss ends as NaN or infinity.
    broken_runs: tuple[int, ...] = ()

    def __getitem__(self, name: str) -> Series:
        if name not in self.metrics and self.logged_as:
            name = next((own for own, logged in self.logged_as.items() if logged == name), name)
        return self.metrics.get(name, NO_SERIES)

    def __contains__(self, name: str) -> bool:
        return name in self.metrics

    def __repr__(self) -> str:
        return f"<Run {self.source.path!r}: {self.records} records, {len(self.metrics)} metrics>"

    @cached_property
    def roles(self) -> Mapping[Role, tuple[Signal, ...]]:
        """The signals of each role that was logged, the most telling first."""
        return {
            role: tuple(
                Signal(self[name].steps, self[name].values, name, role) for name in names[:_MOST_SIGNALS]
            )
            for role, names in assign(tuple(self.metrics)).items()
        }

    def signal(self, *roles: Role) -> Signal:
        """The leading signal of the first of these roles that was logged; empty if none was."""
        found = (self.roles[role][0] for role in roles if role in self.roles)
        return next(found, None) or Signal(NO_SERIES.steps, NO_SERIES.values, roles[0], roles[0])

    def first_of(self, *names: str) -> str:
        """The first of these metrics that was logged, or else the first name."""
        return next((name for name in names if name in self.metrics), names[0])

    @cached_property
    def last_step(self) -> int:
        logged = [int(series.steps[-1]) for series in self.metrics.values()]
        closed = [int(summary["step"]) for summary in self.summaries]
        return max([self.state.global_step or 0, *logged, *closed])

    @property
    def unit(self) -> str:
        """What to call a position in this log."""
        return "step" if self.has_steps else "epoch" if self.counts_epochs else "row"

    @property
    def is_trainers(self) -> bool:
        """Whether the Trainer wrote it, whose habits some rules and most of the recipe rest on."""
        return self.source.engine == "transformers"


def numbered(runs: list[Run]) -> list[Run]:
    """Each with its place among these."""
    lasts = [run.signal("loss").values[-1:].sum() for run in runs] if len(runs) > 1 else []
    broken = tuple(place for place, last in enumerate(lasts, 1) if not math.isfinite(last))
    return [
        replace(run, source=replace(run.source, position=(place, len(runs))), broken_runs=broken)
        for place, run in enumerate(runs, 1)
    ]
