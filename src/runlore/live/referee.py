"""Decides, step by step, what a guard does. It only decides, so a log can be replayed through it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from runlore.live.history import Row
from runlore.live.monitor import Monitor
from runlore.report import RECOVER, Finding, Severity
from runlore.rules import NAN_RULE, RULES
from runlore.run import MEND_ROWS, Intervention
from runlore.words import count, number

Mode = Literal["warn", "stop", "recover"]

RATE_FACTOR = 0.5
BAD_BATCH_RULE = "non-finite-values"
# A spike often heals by itself, and a stretch of bad batches ends.
PATIENCE_STEPS, _PATIENCE_ROWS = 20, 3
# A rollback need not wait where the loss is far worse than an untrained model's.
_STEPS_BEFORE_ROLLBACK, _BEYOND_DOUBT = 10, 1.5
_MOST_NAN_STEPS, _MOST_BAD_BATCHES = 10, 20
# A blow-up this soon after the last is the same trouble again.
_RECURRENCE_STEPS = 2000
_MOST_INTERVENTIONS = 200


class Trace(NamedTuple):
    """What a bad step was traced to."""

    text: str
    evidence: dict[str, Any]


@dataclass(frozen=True)
class Order:
    """What every process is to do after a step."""

    # The step of the snapshot to go back to.
    restore: int | None = None
    lower_rate: bool = False
    stop: bool = False
    # Whether these weights may be kept in a snapshot, and whether in a checkpoint.
    calm: bool = True
    sound: bool = True
    # The next step is to be skipped if its loss is above this.
    ceiling: float = math.inf
    # Checkpoints after this step hold a fault.
    spoilt_after: int | None = None


@dataclass
class Referee:
    mode: Mode
    monitor: Monitor
    max_tries: int = 3
    interventions: list[Intervention] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.findings: list[Finding] = []
        # Interventions that have not been printed yet.
        self.news: list[Intervention] = []
        # Whether the stored record is out of date.
        self.has_changed = False
        # While a fault stands that would end the run: the last step that it left sound.
        self.last_good_step: int | None = None
        self._suspected_at = self._suspected_rows = self._skipped = 0
        self._ceiling = math.inf
        self._open_skips: Intervention | None = None
        self._suspects: dict[int, Trace] = {}

    @property
    def rate_factor(self) -> float:
        return math.prod(item.factor for item in self.interventions)

    def after_step(self, row: Row, snapshots: Sequence[int] = (), is_last: bool = False) -> Order:
        self._close_skips()
        self._skipped, self._ceiling = 0, math.inf
        step, loss = int(row["step"]), row.get("loss", math.nan)
        self.monitor.add(row, look=self.last_good_step is not None and self.mode != "warn")
        self.report(step)
        ruins = [finding for finding in self.monitor.standing.values() if _is_ruin(finding)]
        if not ruins or self.mode == "warn":
            self.last_good_step, self._suspected_rows = None, 0
            return Order(calm=not 0 < self.monitor.odd_rows < PATIENCE_STEPS)
        ruin = min(ruins, key=lambda finding: (finding.last_good_step, bool(finding.caused_by)))
        self.last_good_step = good = ruin.last_good_step or 0
        self._suspected_at = self._suspected_at if self._suspected_rows else step
        self._suspected_rows += 1
        waited = step - self._suspected_at if self._suspected_rows >= _PATIENCE_ROWS else 0
        if (
            self.mode == "recover"
            and RULES[ruin.rule].mended_by_rollback
            and _target(snapshots, good) is not None
        ):
            is_plain = ruin.rule != "divergence" or loss > _BEYOND_DOUBT * self.monitor.opening_loss(good)
            if is_plain or is_last or waited >= _STEPS_BEFORE_ROLLBACK:
                return self._roll_back(step, good, ruin.rule, ruin.message, snapshots, loss)
        elif is_last or waited >= PATIENCE_STEPS or ruin.rule == NAN_RULE:
            return self._stop(step, good, ruin.rule, ruin.message)
        return Order(calm=False, sound=False)

    def after_nan(self, step: int, loss: float, weights_are_finite: bool, snapshots: Sequence[int]) -> Order:
        """This step's update was withheld, since its gradients were not finite."""
        self._skipped += 1
        sound = weights_are_finite and self.last_good_step is None
        good = (
            step - self._skipped - (not weights_are_finite)
            if self.last_good_step is None
            else self.last_good_step
        )
        what = f"The gradients were not finite (the loss was {number(loss)})"
        if self.mode == "stop":
            # The weights are as good as they were, so they are worth a checkpoint unless they were in doubt.
            sound = sound and not self.monitor.odd_rows
            order = self._stop(
                step, step if sound else good, NAN_RULE, f"{what}, so that update was withheld."
            )
            return replace(order, sound=sound)
        if weights_are_finite:
            self._record_skip(step, f"{what}, so the step was skipped.")
            if self._skipped < _MOST_NAN_STEPS:
                return Order(calm=False, sound=sound, ceiling=self._ceiling)
        message = f"The gradients were not finite for {count(self._skipped, 'step')} in a row."
        message, self._skipped = message if weights_are_finite else "The weights are not finite.", 0
        if _target(snapshots, good) is None:
            return self._stop(step, good, NAN_RULE, message)
        return self._roll_back(step, good, NAN_RULE, message, snapshots, math.nan)

    def after_scalers_skip(self, step: int, loss: float) -> Order:
        self._record_skip(step, f"The loss was {number(loss)}, and the loss scaler skipped the step.")
        return Order(calm=False, sound=self.last_good_step is None, ceiling=self._ceiling)

    def after_bad_batch(self, step: int, loss: float) -> Order:
        """This step's update was withheld, since its loss was over the ceiling."""
        self._skipped += 1
        text = f"The loss is {number(loss)} with sound weights too, so the batch was skipped."
        self._record_skip(step, text, "divergence")
        if self._skipped < _MOST_BAD_BATCHES:
            return Order(calm=False, ceiling=self._ceiling)
        text = f"After {self._skipped} such batches the data is taken to have changed, and is trained on."
        self._record(Intervention("new-level", step, step, text))
        self.monitor.start_afresh()
        return Order(calm=False)

    def report(self, step: int) -> None:
        """Record each standing finding that is new, and how grave the earlier ones are now."""
        standing, told = self.monitor.standing, set()
        for place, item in enumerate(self.interventions):
            if item.action == "warning":
                told.add(item.rule)
                if (
                    severity := standing[item.rule].severity if item.rule in standing else "note"
                ) != item.severity:
                    self.interventions[place], self.has_changed = replace(item, severity=severity), True
        for finding in (finding for finding in standing.values() if finding.rule not in told):
            self.findings.append(finding)
            first = min(finding.spans[0][0], step) if finding.spans else step
            text = f"{finding.message} {finding.sequel}"
            text = text.replace(f" {RECOVER.text}", "") if self.mode == "recover" else text
            self._record(Intervention("warning", step, first, text, finding.rule, severity=finding.severity))
        climbs = [standing[rule] for rule in ("divergence", "loss-spike") if rule in standing]
        for at, trace in list(self._suspects.items()):
            rules = [f.rule for f in climbs if any(first <= at <= last for first, last in f.spans)]
            if rules:
                self.blame(at, rules[0], trace)
            if rules or step - at > PATIENCE_STEPS:
                del self._suspects[at]

    def warn(self, step: int, text: str) -> None:
        self._record(Intervention("warning", step, step, text))

    def suspect(self, step: int, trace: Trace) -> None:
        """A high loss is often no fault, so its trace is told only once a rule has found one there."""
        self._suspects[step] = trace

    def blame(self, step: int, rule: str, trace: Trace) -> None:
        self._record(Intervention("culprit", step, step, trace.text, rule))
        last = self.findings[-1] if self.findings else None
        if last and last.rule == rule and last.spans and last.spans[-1][0] <= step <= last.spans[-1][1]:
            evidence = {**last.evidence, **trace.evidence}
            self.findings[-1] = replace(last, message=f"{last.message} {trace.text}", evidence=evidence)
        elif trace.evidence:
            spans = ((step, step),)
            self.findings.append(
                Finding("warning", trace.text, spans=spans, evidence=trace.evidence, rule=rule)
            )
        if trace.evidence.get("rows"):
            self.findings[-1] = replace(self.findings[-1], advice=MEND_ROWS, actions=())

    def _roll_back(
        self, step: int, good: int, rule: str, message: str, snapshots: Sequence[int], loss: float
    ) -> Order:
        target, tries = _target(snapshots, good), self._tries(step)
        if tries >= self.max_tries:
            text = (
                f"{message} It came back after {count(tries, 'rollback')}; the model is as of step {target}."
            )
            return replace(self._stop(step, good, rule, text), restore=target, sound=True)
        text = f"{message} The weights and optimiser went back to step {target}."
        self._record(Intervention("rollback", step, min(good + 1, step), text, rule))
        if tries:
            text = (
                f"It recurred, so the rate is now {number(self.rate_factor * RATE_FACTOR)} of its schedule."
            )
            self._record(Intervention("lower-rate", step, step, text, rule, RATE_FACTOR))
        self.monitor.forget_after(good)
        self.report(step)
        self.last_good_step, self._suspected_rows = None, 0
        # If sound weights give much the same loss, the batches are to blame.
        usual = self.monitor.usual_loss
        self._ceiling = (
            max(math.sqrt(usual * loss), 1.4 * usual)
            if rule == "divergence" and loss > usual > 0
            else math.inf
        )
        return Order(
            restore=target,
            lower_rate=bool(tries),
            calm=False,
            ceiling=self._ceiling,
            spoilt_after=min(good, step - 1),
        )

    def _tries(self, step: int) -> int:
        """Rollbacks in the present run of trouble, without those for which bad batches were to blame."""
        excused = {item.first_step - 1 for item in self.interventions if item.action == "skip" and item.rule}
        tries = 0
        for item in reversed(self.interventions):
            if item.action == "rollback" and item.step not in excused:
                if step - item.step > _RECURRENCE_STEPS:
                    break
                tries, step = tries + 1, item.step
        return tries

    def _stop(self, step: int, good: int, rule: str, message: str) -> Order:
        self.last_good_step = good
        self._record(Intervention("stop", step, min(good + 1, step), message, rule))
        if not any(finding.rule == rule for finding in self.findings):
            self._find(rule, "error", step, message)
        return Order(stop=True, calm=False, sound=False, spoilt_after=min(good, step - 1))

    def _record_skip(self, step: int, text: str, rule: str = "") -> None:
        place = len(self.interventions) - 1
        place -= place > 0 and self.interventions[place].action == "culprit"
        if place >= 0 and (last := self.interventions[place]).action == "skip" and last.step == step - 1:
            self.interventions[place] = self._open_skips = replace(last, step=step)
            self.has_changed = True
        else:
            self._record(Intervention("skip", step, step, text, rule))
            if not rule:
                self._find(BAD_BATCH_RULE, "warning", step, text)

    def _find(self, rule: str, severity: Severity, step: int, message: str) -> None:
        """A finding of a single step, which no rule has seen in the rows."""
        if len(self.findings) < _MOST_INTERVENTIONS:
            self.findings.append(Finding(severity, message, RULES[rule].page.fix, ((step, step),), rule=rule))

    def _close_skips(self) -> None:
        if self._open_skips:
            self.news.append(
                replace(self._open_skips, text=f"{self._open_skips.steps} steps in a row were skipped.")
            )
        self._open_skips = None

    def _record(self, item: Intervention) -> None:
        self._close_skips()
        self.interventions.append(item)
        self.news.append(item)
        self.has_changed = True
        skips = [place for place, old in enumerate(self.interventions) if old.action == "skip"]
        if len(self.interventions) > _MOST_INTERVENTIONS and skips:
            del self.interventions[skips[0]]


def _is_ruin(finding: Finding) -> bool:
    return finding.severity == "error" and finding.last_good_step is not None


def _target(snapshots: Sequence[int], last_good_step: int) -> int | None:
    """A bad update shows in the loss a step late, and may have been building up, so a margin is kept."""
    usable = [step for step in snapshots if step <= last_good_step]
    return max((step for step in usable if step <= last_good_step - 3), default=min(usable, default=None))
