"""What a rule is. Its name, options, default advice and doc page all come from one function."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from textwrap import dedent

from runlore.recover import Facts
from runlore.recover.objective import PREFERENCE, REINFORCEMENT
from runlore.report import Finding

SUPERVISED = ("supervised",)
# The objectives whose loss should fall.
DESCENDING = (*SUPERVISED, "distillation", *PREFERENCE)
GROUPED = ("grpo", "rloo")
EVERY_OBJECTIVE = (*DESCENDING, *REINFORCEMENT)

Check = Callable[..., Iterator[Finding]]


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
    check: Check
    objectives: tuple[str, ...]
    # Metrics that must be logged. "a|b" is either.
    needs: tuple[str, ...]
    # Rules whose findings are effects of this one's, when they begin no earlier.
    explains: tuple[str, ...]
    # Whether its thresholds were checked on a real log that has the fault.
    seen: bool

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

    def run(self, facts: Facts, options: Mapping[str, float]) -> list[Finding]:
        """This rule's findings. Raises `Unchecked` where its input is missing."""
        for need in self.needs:
            if not any(name in facts.run for name in need.split("|")):
                raise Unchecked(f"no {need.split('|')[0]}")
        return [self._complete(finding) for finding in self.check(facts, **options)]

    def _complete(self, finding: Finding) -> Finding:
        causes = finding.causes or (self.page.causes if finding.reaches("warning") else ())
        return replace(finding, rule=self.name, advice=finding.advice or self.page.fix, causes=causes)


def rule(
    objectives: Sequence[str], *, needs: Sequence[str] = (), explains: Sequence[str] = (), seen: bool
) -> Callable[[Check], Rule]:
    return lambda check: Rule(check, tuple(objectives), tuple(needs), tuple(explains), seen)


def require_rows(rows: int, least: int, of: str) -> None:
    if rows < least:
        raise Unchecked(f"needs {least} values of {of}, has {rows}")
