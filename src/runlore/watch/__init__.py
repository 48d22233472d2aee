"""Follows a job from outside, by the files that it writes."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from runlore.config import Config
from runlore.diagnose import explain
from runlore.errors import RunloreError
from runlore.live.referee import PATIENCE_STEPS
from runlore.readers import naming, read_path
from runlore.report import Finding, Report
from runlore.rules import RULES, WORSE
from runlore.watch.tails import Tails
from runlore.words import duration

STALL = "stall"
# Without a word from the user, a stall is a silence this many times the longest one so far.
_STALL_FACTOR = 3
_SHORTEST_STALL, _STALL_AT_UNKNOWN_PACE = 300, 3600
_MOMENT = 5
# A long log is judged anew each time, so it is left to grow for this many times as long as that took.
_REST_FACTOR = 10


@dataclass(frozen=True)
class Update:
    """`kind` is `waiting`, `restart`, `progress`, `event`, `finding` or `end`."""

    kind: str
    text: str = ""
    finding: Finding | None = None


class Watcher:
    def __init__(
        self, path: str, config: Config, stall_after: float | None, clock: Callable[[], float] = time.time
    ) -> None:
        self._path, self._config, self._stall_after, self._clock = path, config, stall_after, clock
        self._tails = Tails(path)
        # Why the log cannot be read, and the last such reason that was told.
        self._problem = self._told = ""
        self._readable_at = clock()
        self._rest_until = 0.0
        self._start_over()

    def _start_over(self) -> None:
        self.report: Report | None = None
        # The latest word on each rule that has fired.
        self.findings: dict[str, Finding] = {}
        self._events: set[tuple[str, int]] = set()
        # When the job wrote each of its latest steps.
        self._marks: deque[tuple[float, int]] = deque(maxlen=50)
        self._silent_since = self._clock()

    def poll(self) -> list[Update]:
        """What has happened since the last call."""
        updates, started = [], self._clock()
        if started >= self._rest_until and self._tails.changed():
            try:
                updates = self._read()
                self._problem = self._told = ""
            except RunloreError as error:
                self._problem = str(error)
            self._rest_until = started + _REST_FACTOR * (self._clock() - started) * bool(self.report)
        return updates if self.is_over else [*updates, *self._blindness(), *self._stall()]

    def _blindness(self) -> list[Update]:
        """A file that is half-written, or has just been rotated away, is given a moment."""
        if not self._problem:
            self._readable_at = self._clock()
        if self._problem == self._told or (self.report and self._clock() - self._readable_at < _MOMENT):
            return []
        self._told = self._problem
        return [Update("waiting", self._problem)]

    @property
    def is_over(self) -> bool:
        if self.report is None or self.report.run.state.has_more_stages:
            return False
        return self.report.progress.status in ("finished", "stopped-early")

    @property
    def seconds_left(self) -> float | None:
        if not self.report or self.is_over or not self.report.progress.planned_steps:
            return None
        progress, (first_time, first_step), (last_time, last_step) = (
            self.report.progress,
            self._marks[0],
            self._marks[-1],
        )
        if progress.seconds_left is not None or last_step <= first_step or last_time <= first_time:
            return progress.seconds_left
        return (
            ((progress.planned_steps or 0) - last_step) * (last_time - first_time) / (last_step - first_step)
        )

    def _read(self) -> list[Update]:
        with naming(self._path):
            run, before = read_path(self._tails, self._path)[-1], self.report
        if run.source.format == "trainer_state" and "truncated" in run.source.repairs:
            raise RunloreError(f"{run.source.path} is being written")
        report = explain(run, ignore=self._config.ignore, options=self._config.options)
        updates = []
        if before and _is_another_run(before, report):
            self._start_over()
            updates.append(Update("restart", "The log now holds another run."))
        if not self._marks:
            self._marks.extend(mark for mark in self._tails.checkpoint_times() if mark[1] < run.last_step)
        self.report = report
        if not self._marks or run.last_step != self._marks[-1][1]:
            self._mark(run.last_step)
            updates.append(Update("progress"))
        for event in report.events:
            # A stretch of skips is told once, however it grows.
            if (
                key := (event.kind, event.step - event.count * (event.kind == "guard-skip"))
            ) not in self._events:
                self._events.add(key)
                updates.append(Update("event", f"{event.kind} at {run.unit} {event.step:,}: {event.why}"))
        rows = len(run[report.main_metric or "loss"])
        for finding in report.findings if self.is_over else map(_with_patience, report.findings):
            told = self.findings.get(finding.rule)
            if (self.is_over or rows >= RULES[finding.rule].live_rows) and not (
                told and told.reaches(finding.severity)
            ):
                self.findings[finding.rule] = finding
                updates.append(Update("finding", finding=finding))
        return updates + [Update("end", report.verdict)] * self.is_over

    def _mark(self, step: int) -> None:
        # A stall, or a step back to a checkpoint, says nothing of the pace.
        if self.findings.pop(STALL, None) or (self._marks and step < self._marks[-1][1]):
            self._marks.clear()
        # Another machine's clock may be off, so after the first look the time of seeing counts.
        first_look = not self._tails.has_moved
        self._silent_since = min(self._tails.last_written, self._clock()) if first_look else self._clock()
        self._marks.append((self._silent_since, step))

    def _stall(self) -> list[Update]:
        times = [time for time, _ in self._marks]
        longest = max((after - before for before, after in pairwise(times)), default=None)
        usual = _STALL_AT_UNKNOWN_PACE if longest is None else max(_STALL_FACTOR * longest, _SHORTEST_STALL)
        silence = self._clock() - self._silent_since
        if STALL in self.findings or silence <= (self._stall_after or usual):
            return []
        step = self._marks[-1][1] if self._marks else None
        self.findings[STALL] = Finding(
            "warning",
            f"No new step for {duration(silence)}" + ("." if step is None else f", after step {step:,}."),
            "Check that the job is alive. If it is only slow to write, pass `--stall-after SECONDS`.",
            () if step is None else ((step, step),),
            {"seconds": silence},
            rule=STALL,
        )
        return [Update("finding", finding=self.findings[STALL])]


def _with_patience(finding: Finding) -> Finding:
    """A jump often heals, so it is only a warning until it has lasted as long as the guard waits."""
    rule = RULES[finding.rule]
    may_heal = rule.mended_by_rollback and rule.shows == WORSE and finding.severity == "error"
    is_young = may_heal and finding.spans[-1][1] - finding.spans[-1][0] < PATIENCE_STEPS
    return replace(finding, severity="warning") if is_young else finding


def _is_another_run(before: Report, after: Report) -> bool:
    """A resume keeps the first rows, and a new launch has others."""
    old, new = (report.run[before.main_metric or "loss"].finite.values[:3] for report in (before, after))
    shared = min(len(old), len(new))
    differs = bool((abs(old[:shared] - new[:shared]) > 1e-3 * abs(old[:shared]) + 1e-4).any())
    return differs or before.run.source.position[1] != after.run.source.position[1]
