"""What a rule is. Its name, options, causes and doc page all come from one function."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import dedent
from typing import Any

from runlore.errors import RunloreError
from runlore.recover import Facts
from runlore.recover.objective import PREFERENCE, REINFORCEMENT
from runlore.report import RECOVER, UNKNOWN_CAUSE, Action, Do, Finding, Scale, Set, Severity, Span
from runlore.roles import usual_key
from runlore.words import first_line

__all__ = ["RECOVER", "REINFORCEMENT", "Do", "Facts", "Scale", "Set"]

SUPERVISED = ("supervised",)
# The objectives whose loss should fall.
DESCENDING = (*SUPERVISED, "distillation", *PREFERENCE)
GROUPED = ("grpo", "rloo")
EVERY_OBJECTIVE = (*DESCENDING, *REINFORCEMENT)
# What can happen to a run.
BROKE, WORSE, STUCK = ANY_OUTCOME = ("broke", "got worse", "did not learn")

Findings = Iterator[Finding]


class Unchecked(Exception):
    """Raised by a rule that the log gives too little to judge. The message says what is missing."""


@dataclass(frozen=True)
class Page:
    summary: str
    signature: str
    causes: tuple[str, ...]
    fix: str
    harmless: str


@dataclass(frozen=True)
class Rule:
    check: Callable[..., Findings]
    objectives: Sequence[str]
    # Whether its thresholds were checked on a real log that has the fault.
    seen: bool = False
    # Roles or keys that must be logged. "a|b" is either.
    needs: Sequence[str] = ()
    # The outcome that its findings are a form of, if any.
    shows: str = ""
    # Outcomes, and other rules, whose findings are effects of this one's when they begin no earlier.
    explains: Sequence[str] = ()
    # Its fault begins at a step, so a guard runs it as soon as a row looks odd.
    abrupt: bool = False
    # It is about how a run ended, so a guard never runs it.
    afterwards: bool = False
    # A paste gets the best judgement that it allows, but a live run can wait for this many rows.
    live_rows: int = 0
    # The fault is in the weights, so earlier weights do not have it.
    mended_by_rollback: bool = False
    # The last good checkpoint is the result to keep, rather than a place to restart from.
    keeps: bool = False
    # It rests on the Trainer's habits, or on what is usual for the models that it trains.
    trainer_only: bool = False
    # It runs where the job died of it.
    is_crash: bool = False
    # It takes a `Setup`, which only a preflight has. A log shows it only in the guard's record.
    before_training: bool = False

    @property
    def name(self) -> str:
        return self.check.__name__.replace("_", "-")

    @property
    def options(self) -> dict[str, float]:
        return dict(self.check.__kwdefaults__ or {})

    @cached_property
    def page(self) -> Page:
        summary, _, body = (self.check.__doc__ or "").partition("\n")
        parts = re.split(r"(?m)^(Signature|Causes|Fix|Harmless):", dedent(body))
        sections = dict(zip(parts[1::2], parts[2::2], strict=True))
        causes = tuple(" ".join(cause.split()) for cause in sections.get("Causes", "").split("\n- ")[1:])
        signature, fix, harmless = (
            " ".join(sections.get(name, "").split()) for name in ("Signature", "Fix", "Harmless")
        )
        return Page(summary, signature, causes, fix, harmless)

    def applies_to(self, facts: Facts) -> bool:
        if self.before_training:
            return False
        if self.is_crash:
            return facts.run.crash is not None and facts.run.crash.rule == self.name
        return facts.objective in self.objectives and (facts.run.is_trainers or not self.trainer_only)

    def run(self, facts: Facts, options: Mapping[str, float]) -> list[Finding]:
        """This rule's findings. Raises `Unchecked` where its input is missing."""
        for need in self.needs:
            if not any(name in facts.run.roles or name in facts.run for name in need.split("|")):
                raise Unchecked(f"no {usual_key(need.split('|')[0])}")
        try:
            return [self.completed(finding) for finding in self.check(facts, **options)]
        except Exception as error:
            if isinstance(error, Unchecked) or self.check.__module__.startswith("runlore."):
                raise
            raise RunloreError(
                f"the rule {self.name} failed ({type(error).__name__}: {first_line(error)})"
            ) from None

    def completed(self, finding: Finding) -> Finding:
        causes = self._ranked(finding.holds) if finding.reaches("warning") else ()
        return replace(
            finding, rule=self.name, causes=causes, actions=finding.actions or (Do(self.page.fix),)
        )

    def _ranked(self, holds: Sequence[bool | None]) -> tuple[str, ...]:
        """The causes that the log bears out; or else those that it does not deny, as guesses."""
        tested = list(zip(self.page.causes, holds or [None] * len(self.page.causes), strict=True))
        if shown := [cause.replace(". If so, ", ". The log fits this: ") for cause, fits in tested if fits]:
            return tuple(shown)
        if len(tested) <= 1:
            return self.page.causes
        possible = [
            cause.replace(". If so, ", ". The sign to look for: ") for cause, fits in tested if fits is None
        ]
        return (UNKNOWN_CAUSE, *possible)


def rule(
    objectives: Sequence[str] = EVERY_OBJECTIVE, **traits: Any
) -> Callable[[Callable[..., Findings]], Rule]:
    return lambda check: Rule(check, objectives, **traits)


def found(
    severity: Severity,
    message: str,
    /,
    *actions: Action,
    spans: Sequence[Span] = (),
    holds: Sequence[bool | None] = (),
    good_until: int | None = None,
    doubt: bool = False,
    **evidence: Any,
) -> Finding:
    """`holds` answers each cause's "If so", with None where the log cannot. No action means the Fix."""
    return Finding(
        severity,
        message,
        spans=tuple(spans),
        evidence=evidence,
        last_good_step=good_until,
        actions=actions,
        holds=tuple(holds),
        casts_doubt=doubt,
    )


def require_rows(rows: int, least: int, of: str) -> None:
    if rows < least:
        raise Unchecked(f"needs {least} values of {of}, has {rows}")
