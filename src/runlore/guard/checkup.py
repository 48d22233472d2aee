"""The preflight: a look at a Trainer before it trains."""

from collections.abc import Iterable, Mapping
from typing import Any

from transformers import Trainer

from runlore.config import checked_ignore, checked_options
from runlore.errors import RunloreError
from runlore.guard.core import say
from runlore.guard.inspection import inspect
from runlore.readers.guard_record import as_line
from runlore.report import Finding
from runlore.rules.setup.judging import findings_of, summary_of
from runlore.run import BEFORE_ADVICE, Intervention


def preflight(
    trainer: Any, *, ignore: Iterable[str] = (), options: Mapping[str, Mapping[str, float]] | None = None
) -> list[Finding]:
    """Check what the model will be fed and which weights will move, print the result, and change nothing.

    With several processes, call it in all of them. `ignore` and `options` are those of `runlore.explain`.
    """
    if not isinstance(trainer, Trainer):
        raise RunloreError(f"preflight takes a transformers or TRL trainer, not a {type(trainer).__name__}")
    if trainer.train_dataset is None:
        raise RunloreError("preflight needs a trainer that has a train_dataset")
    return check_up(trainer, None, checked_ignore(ignore), checked_options(options or {}))


def check_up(
    trainer: Any, loader: Any, ignore: tuple[str, ...], options: Mapping[str, Mapping[str, float]]
) -> list[Finding]:
    """Every process samples the same rows, and so joins in whatever exchange the loss makes."""
    setup = inspect(trainer, loader)
    findings = findings_of(setup, ignore, options)
    if trainer.is_world_process_zero():
        say("runlore preflight:" + " nothing to warn of." * (not any(f.reaches("warning") for f in findings)))
        for line in summary_of(setup):
            say(f"  {line}")
        for finding in findings:
            is_fault = finding.reaches("warning")
            say(
                as_line(recorded(finding))
                if is_fault
                else f"  Note, {finding.rule}: {finding.message} {finding.advice}"
            )
            if example := finding.evidence.get("example"):
                say(f"    A row, with [[trained]] tokens: {example}")
    return findings


def recorded(finding: Finding) -> Intervention:
    text = f"{finding.message}{BEFORE_ADVICE}{finding.advice}"
    return Intervention("preflight", 0, 0, text, finding.rule, severity=finding.severity)
