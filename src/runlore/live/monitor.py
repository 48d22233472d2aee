"""Runs the rules on a growing history, at a cost per step that does not grow with it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from runlore.diagnose import examine
from runlore.live.history import History, Row
from runlore.readers.columns import table_of
from runlore.readers.timeline import as_run
from runlore.report import Finding
from runlore.rules import NAN_RULE, RULES
from runlore.run import Given, Source, State

# These run on the latest rows, as soon as one looks odd.
ABRUPT = frozenset(name for name, rule in RULES.items() if rule.abrupt)
_CALM_ROWS = 32
# Rows at the start of a launch that each get a look.
_CLOSE_ROWS = 8
# A loss is steady if, in so many rows, nine in ten fall by less than this factor.
_SCATTER_ROWS, _STEADY = 128, 1.5
_FEWEST_STEPS_APART, _MOST_STEPS_APART = 10, 200
_RISING, _REWARDS = ("loss", "kl", "objective/kl"), ("reward", "objective/scores")
_NEVER_ZERO = ("loss", "grad_norm", "rewards/chosen")


@dataclass
class Monitor:
    state: State = field(default_factory=State)
    given: Mapping[str, Given] = field(default_factory=dict)
    ignore: Collection[str] = ()
    options: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    history: History = field(default_factory=History)
    resumes: list[int] = field(default_factory=list)
    # True where losses are taken before the Trainer's filter, so that 0.0 never stands for NaN.
    is_unfiltered: bool = False
    engine: str = Source.engine

    def __post_init__(self) -> None:
        # The warnings and errors that stand as of the last look.
        self.standing: dict[str, Finding] = {}
        # The number of odd rows that end the history.
        self.odd_rows = 0
        self._calm: list[Row] = self.history.recent[-_CALM_ROWS:]
        self._rows_in_launch = self._next_survey = 0
        self._unconfirmed: set[str] = set()

    def add(self, row: Row, *, look: bool = False) -> None:
        """Take a training row, and look at the run if that is due or asked for."""
        self.history.add(row)
        self._rows_in_launch += 1
        was_odd, self.odd_rows = self.odd_rows, self.odd_rows + 1 if self._is_odd(row) else 0
        # An odd stretch that lasts is the new normal.
        if not 0 < self.odd_rows <= _CALM_ROWS:
            self._calm = [*self._calm[1 - _CALM_ROWS :], row]
        step = int(row["step"])
        if step >= self._next_survey:
            self._next_survey = step + min(max(_FEWEST_STEPS_APART, step // 20), _MOST_STEPS_APART)
            self.survey()
        elif (
            look
            or self._rows_in_launch <= _CLOSE_ROWS
            or 0 < self.odd_rows <= _CALM_ROWS
            or (was_odd and not self.odd_rows and self.standing.keys() & ABRUPT)
        ):
            slow = {name: finding for name, finding in self.standing.items() if name not in ABRUPT}
            self.standing = self._check(self.history.recent, ABRUPT) | slow

    def add_evaluation(self, row: Row) -> None:
        self.history.add_evaluation(row)
        self._next_survey = 0

    def survey(self, *, final: bool = False) -> None:
        """Run every rule. A slow fault must show twice in a row, since many looks make for chance alarms."""
        history, live = self.history, [name for name, rule in RULES.items() if not rule.afterwards]
        found = self._check(history.averaged, live)
        if history.stride > 1:
            # Averaged rows lag, and only a slow climb shows better in them.
            found = {name: f for name, f in found.items() if name not in ABRUPT or _is_slow(f, history)}
            found |= self._check(history.recent, ABRUPT)
        self.standing = {
            name: finding
            for name, finding in found.items()
            if final or name in ABRUPT or name in self._unconfirmed
        }
        self._unconfirmed = set(found)

    def forget_after(self, step: int) -> None:
        """Those steps were undone."""
        self.history.forget_after(step)
        self._calm = self.history.recent[-_CALM_ROWS:]
        self.standing, self.odd_rows = {}, 0

    def start_afresh(self) -> None:
        """What went before is no measure of what comes."""
        self.history = History()
        self.forget_after(0)

    @property
    def usual_loss(self) -> float:
        losses = [row["loss"] for row in self._calm if math.isfinite(row.get("loss", math.nan))]
        return median(losses[-10:]) if losses else math.nan

    def opening_loss(self, before: int) -> float:
        """The highest among the run's first rows, up to a step."""
        rows = (row for row in self.history.recent[:_CLOSE_ROWS] if row["step"] <= before)
        return max((row["loss"] for row in rows if math.isfinite(row.get("loss", math.nan))), default=0)

    def _is_odd(self, row: Row) -> bool:
        """Only says when to look, so it errs towards yes."""
        if any(not math.isfinite(row[name]) or row[name] == 0 for name in _NEVER_ZERO if name in row):
            return True
        rewarded = any(name in row for name in _REWARDS)
        for name in row.keys() & {*_RISING[rewarded:], *_REWARDS}:
            value, calm = row[name], [earlier[name] for earlier in self._calm if name in earlier]
            if calm and not (value >= min(calm) if name in _REWARDS else value <= _ceiling(calm)):
                return True
        return False

    def _check(self, rows: list[Row], rules: Collection[str]) -> dict[str, Finding]:
        if not rows:
            return {}
        rules_are_abrupt = rules is ABRUPT
        rules = [name for name in rules if len(rows) >= RULES[name].live_rows]
        rows = sorted([*rows, *self.history.evaluations], key=lambda row: row["step"])
        # Only the plan holds: what the state says of the run's course is from another moment.
        step = int(rows[-1]["step"])
        state = replace(self.state, global_step=step, epoch=None, told_to_stop=False, best_metric=None)
        run = as_run(table_of(rows), Source("live", "live", engine=self.engine), state)
        if (
            rules_are_abrupt
            and self._rows_in_launch > _CALM_ROWS
            and np.isfinite(run.signal("grad_norm").values[-_CLOSE_ROWS:]).all()
        ):
            # Fitting the schedule is most of a look's cost, and is urgent only at a resume or an overflow.
            run = replace(
                run, metrics={name: s for name, s in run.metrics.items() if name != "learning_rate"}
            )
        run = replace(run, given=self.given, restarts=tuple(self.resumes))
        left_out = {*self.ignore, *(name for name in RULES if name not in rules)}
        if (
            self.is_unfiltered
            and np.isfinite(run.signal("loss").values[-1:]).all()
            and np.isfinite(run.signal("grad_norm").values[-1:]).all()
        ):
            left_out.add(NAN_RULE)
        _, findings, _ = examine(run, left_out, self.options)
        return {f.rule: f for f in findings if f.reaches("warning") and not _may_be_noise(f, rows)}


def _ceiling(calm: list[float]) -> float:
    return max(1.4 * abs(median(calm[-10:])), *calm[-10:])


def _may_be_noise(finding: Finding, rows: list[Row]) -> bool:
    """With small batches single steps scatter widely, and a look at every step finds chance climbs.

    A climb must then stand well above every earlier stretch of its length, the more so the shorter it is.
    """
    if finding.rule not in ("divergence", "loss-spike") or not finding.spans:
        return False
    losses = {row["step"]: row["loss"] for row in rows if math.isfinite(row.get("loss", math.nan))}
    first, last = finding.spans[-1]
    before = np.array([loss for step, loss in losses.items() if step < first][-_SCATTER_ROWS:])
    later = np.array([loss for step, loss in losses.items() if first <= step <= last])
    if not (len(before) and len(later)) or before.min() < 0:
        return False
    if finding.rule == "loss-spike" and len(before) < _CLOSE_ROWS:
        return True
    falls = before[:-1] / (before[1:] + 1e-12)
    if not len(falls) or np.quantile(falls, 0.9 if len(before) >= _CALM_ROWS else 1) < _STEADY:
        return False
    if finding.rule == "divergence" and (later > before.max()).sum() == 1:
        # One bad batch lifts a mean, and is a spike.
        return True
    width = min(len(later), len(before), _CALM_ROWS)
    earlier, now = (np.convolve(part, np.ones(width), "valid").max() for part in (before, later))
    return bool(now < earlier * (1 + 4 / math.sqrt(width)) * max(1, _CALM_ROWS / len(before)))


def _is_slow(finding: Finding, history: History) -> bool:
    lasting = bool(finding.spans) and history.averaged[-4]["step"] >= finding.spans[-1][0]
    return finding.rule in ("divergence", "reward-collapse", "fp16-overflow-stall") and lasting
