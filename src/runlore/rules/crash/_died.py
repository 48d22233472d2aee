"""What every crash's finding says: the first cause, the rank, the place, and the checkpoint to go on from."""

import re
from collections.abc import Callable
from dataclasses import replace

from runlore.report import Action, Finding, Severity
from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Rule, found, rule
from runlore.run import Crash
from runlore.words import listing, percent, shorten


def crash_rule(check: Callable[..., Findings]) -> Rule:
    return rule(EVERY_OBJECTIVE, is_crash=True, afterwards=True, explains=["run-ended-early"], seen=True)(
        check
    )


def shows(facts: Facts, pattern: str) -> bool:
    """Whether the job printed this as it died."""
    return bool(facts.run.crash and re.search(pattern, facts.run.crash.text))


def has_trained(facts: Facts) -> bool:
    """Whether it surely got past its first steps. A log without rows need not have died before them."""
    return facts.run.last_step > 1


def place_of(facts: Facts) -> str:
    last, planned = facts.progress.last_step, facts.progress.planned_steps
    return facts.at(last) + (f" of {planned:,} ({percent(last / planned)})" if planned else "")


def died(
    facts: Facts,
    how: str,
    *actions: Action,
    holds: tuple[bool | None, ...] = (),
    can_resume: bool = False,
    severity: Severity = "error",
) -> Finding:
    crash, last = facts.run.crash, facts.progress.last_step
    assert crash is not None
    is_finished = facts.progress.status == "finished"
    is_over = is_finished and not facts.run.state.has_more_stages
    when = f"after {place_of(facts)}" * bool(last)
    when = "after training had ended" if is_over else "in the stage after this run" if is_finished else when
    quote = f": {crash.line}" if crash.line else ", and the log ends before the error itself."
    message = f"The job {how}{' ' * bool(when)}{when}{_ranks(crash)}{quote}"
    if crash.times > 1:
        message = f"{message.rstrip('.')}. It has died so {crash.times} times without getting further."
        actions += (
            Do("Resuming has not helped: check that the job saves in time, and loads what it saved."),
        ) * can_resume
    is_saving = crash.rule == "disk-full" or shows(
        facts, r"save_(?:model|pretrained|file|checkpoint)|torch\.save"
    )
    finding = found(
        "note" if is_over and not is_saving else severity,
        message,
        *actions,
        *[Do(_way_on(facts, is_saving))] * (not is_over and bool(last)),
        spans=[(last, last)] * bool(last),
        holds=holds,
        crash=crash.kind,
        error=crash.line,
        ranks=crash.ranks,
        times=crash.times,
        checkpoint=_checkpoint(facts, is_saving),
        last_step=last,
        planned_steps=facts.progress.planned_steps,
    )
    return replace(finding, can_resume=can_resume and crash.times == 1)


def _ranks(crash: Crash) -> str:
    first, *others = crash.ranks or [None]
    if first is None or crash.rule == "collective-timeout":
        return ""
    also = f" (and then on {listing([str(rank) for rank in others])})" if others else ""
    return f", {'first ' * bool(others)}on rank {first}{also}"


def _checkpoint(facts: Facts, is_saving: bool) -> str | None:
    """The last one that is whole."""
    run = facts.run
    if run.checkpoints:
        whole = [step for step in run.checkpoints if not (is_saving and step >= run.last_step)]
        return f"checkpoint-{whole[-1]}" if whole else None
    saves = [name for name in run.saves if not (is_saving and run.crash and name in run.crash.text)]
    return shorten(saves[-1], 200) if saves else None


def _way_on(facts: Facts, is_saving: bool) -> str:
    if not (checkpoint := _checkpoint(facts, is_saving)):
        return "Go on from the last whole checkpoint, with `resume_from_checkpoint`; the log names none."
    name = f"the checkpoint of {checkpoint}" if " " in checkpoint else checkpoint
    return f"Go on from {name}, with `resume_from_checkpoint`."
