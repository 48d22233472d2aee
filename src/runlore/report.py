"""What runlore concludes about a run, and its JSON form."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

import numpy as np

from runlore.run import Run
from runlore.stats import Floats

SCHEMA_VERSION = 1

Certainty = Literal["given", "exact", "likely", "estimate"]
Severity = Literal["note", "warning", "error"]
Status = Literal["finished", "stopped-early", "unfinished", "unknown"]
Outcome = Literal["faulty", "healthy", "unclear"]
Next = Literal["fix", "resume", "done"]
Span = tuple[int, int]

SEVERITIES: tuple[Severity, ...] = ("note", "warning", "error")


@dataclass(frozen=True)
class Setting:
    """One value of a recipe, how sure it is, and why."""

    value: Any
    certainty: Certainty
    why: str


Recipe = dict[str, Setting]


@dataclass(frozen=True)
class Disagreement:
    """A setting that a file beside the log states, and the log contradicts."""

    setting: str
    given: Any
    logged: Any
    file: str


@dataclass(frozen=True)
class Event:
    """What happened at a step: `resume`, `skipped-step`, `schedule-change`, `crash` or `guard-*`."""

    kind: str
    step: int
    why: str
    count: int = 1


@dataclass(frozen=True)
class Set:
    """Advice: give a setting this value. Settings go by the recipe's names."""

    setting: str
    value: Any
    gloss: str = ""


@dataclass(frozen=True)
class Scale:
    """Advice: multiply a setting."""

    setting: str
    factor: float


@dataclass(frozen=True)
class Do:
    """Advice that is no matter of settings."""

    text: str


UNKNOWN_CAUSE = "The log does not show the cause."

Action = Set | Scale | Do
RECOVER = Do('Train with `Guard("recover")`, which skips a NaN batch and undoes a blow-up.')


@dataclass(frozen=True)
class Finding:
    """A fault, or something worth knowing. `advice.resolve` turns its actions into `advice` and `changes`."""

    severity: Severity
    message: str
    advice: str = ""
    spans: tuple[Span, ...] = ()
    evidence: Mapping[str, Any] = field(default_factory=dict)
    # Likeliest first, each with the way to tell it from the others.
    causes: tuple[str, ...] = ()
    # Where the fault spoils all later training: the last step that it left sound.
    last_good_step: int | None = None
    # The advice as new recipe values, where it is a matter of settings.
    changes: Mapping[str, Any] = field(default_factory=dict)
    rule: str = ""
    caused_by: str | None = None
    # The mode of the guard that the advice asks for.
    guard: str | None = None
    # The rest is working state, which JSON leaves out.
    actions: tuple[Action, ...] = field(default=(), repr=False)
    holds: tuple[bool | None, ...] = field(default=(), repr=False)
    # Of a note: whether it keeps the run from being called healthy.
    casts_doubt: bool = field(default=False, repr=False)
    # Whether going on from the last checkpoint, with nothing changed, can work.
    can_resume: bool = field(default=False, repr=False)

    def reaches(self, severity: Severity) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)

    @property
    def sequel(self) -> str:
        """What to say after the message, where there is room for one sentence."""
        return f"It follows from {self.caused_by}." if self.caused_by else self.advice

    def to_dict(self) -> dict[str, Any]:
        return {"rule": self.rule, **{f.name: getattr(self, f.name) for f in fields(self) if f.repr}}


@dataclass(frozen=True)
class NotChecked:
    rule: str
    why: str


@dataclass(frozen=True)
class Progress:
    """How far the run got and how fast. Speeds count only steps that were really run."""

    status: Status
    last_step: int
    planned_steps: int | None = None
    epochs: float | None = None
    seconds_elapsed: float | None = None
    seconds_left: float | None = None
    steps_per_second: float | None = None
    samples_per_second: float | None = None


@dataclass(frozen=True)
class Release:
    """The oldest and newest transformers release that could have written the log; None is open."""

    oldest: tuple[int, int] | None = None
    newest: tuple[int, int] | None = None

    def before(self, *version: int) -> bool:
        return self.newest is not None and self.newest < version

    def since(self, *version: int) -> bool:
        return self.oldest is not None and self.oldest >= version

    def to_dict(self) -> dict[str, str | None]:
        return {end: version and "{}.{}".format(*version) for end, version in asdict(self).items()}


@dataclass(frozen=True)
class Forecast:
    """The mean loss over the last tenth of the planned steps, with a 90% interval."""

    metric: str
    value: float
    low: float
    high: float
    worth_continuing: bool
    verdict: str


@dataclass(frozen=True)
class Salvage:
    """What to keep of a spoilt run. `checkpoint` is None when no saved one is sound."""

    last_good_step: int
    checkpoint: int | None
    # Whether the checkpoint is known to have been saved, or only follows from the save interval.
    confirmed: bool
    wasted_share: float
    advice: str


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """The story, recipe and findings of one run."""

    run: Run
    objective: str
    progress: Progress
    release: Release
    # The metric that the run should be judged by, if it logs one.
    main_metric: str | None
    outcome: Outcome
    next: Next
    verdict: str
    story: tuple[str, ...]
    # The story's closing sentences, on what looks wrong and is not.
    normal: tuple[str, ...]
    recipe: Mapping[str, Setting]
    disagreements: tuple[Disagreement, ...]
    events: tuple[Event, ...]
    findings: tuple[Finding, ...]
    not_checked: tuple[NotChecked, ...]
    salvage: Salvage | None
    forecast: Forecast | None
    no_forecast: str | None
    # For drawing: the loss of each held-out set, and the recovered schedule's rates at any steps.
    eval_losses: tuple[str, ...]
    scheduled_rates: Callable[[Floats], Floats | None]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.reaches("warning")]

    @property
    def notes(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.reaches("warning")]

    @property
    def severity(self) -> Severity | None:
        """That of the gravest fault; None if there are only notes."""
        return next((s for s in SEVERITIES[:0:-1] if any(f.severity == s for f in self.findings)), None)

    @property
    def tone(self) -> str:
        """What to colour the verdict by: a severity, or "good"."""
        return self.severity or ("good" if self.outcome == "healthy" else "note")

    def __repr__(self) -> str:
        return f"<Report {self.run.source.path!r}: {self.verdict!r}>"

    def to_dict(self) -> dict[str, Any]:
        """What `runlore explain --format json` prints."""
        source = self.run.source
        document = {
            "schema_version": SCHEMA_VERSION,
            "source": {
                "path": source.path,
                "format": source.format,
                "engine": source.engine,
                "repairs": source.repairs,
                "run": source.position[0],
                "runs": source.position[1],
                "name": source.name,
                "merged": source.merged,
                "unread": self.run.unread,
            },
            "run": {
                "objective": self.objective,
                "records": self.run.records,
                "step_unit": self.run.unit,
                **asdict(self.progress),
                "transformers": self.release.to_dict(),
            },
            "outcome": self.outcome,
            "next": self.next,
            "metrics": {
                role: {
                    "name": self.run.logged_as.get(signal.name, signal.name),
                    "first": signal.values[0],
                    "last": signal.values[-1],
                }
                for role, (signal, *_) in self.run.roles.items()
            },
            "verdict": self.verdict,
            "story": self.story,
            "recipe": {name: asdict(setting) for name, setting in self.recipe.items()},
            "disagreements": [asdict(item) for item in self.disagreements],
            "events": [asdict(event) for event in self.events],
            "findings": [finding.to_dict() for finding in self.findings],
            "not_checked": [asdict(item) for item in self.not_checked],
            "salvage": self.salvage and asdict(self.salvage),
            "forecast": self.forecast and asdict(self.forecast),
            "no_forecast": self.no_forecast,
        }
        return {key: strict_json(value) for key, value in document.items()}


def strict_json(value: Any) -> Any:
    """Plain JSON types only, with non-finite numbers as strings."""
    if isinstance(value, Mapping):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value
