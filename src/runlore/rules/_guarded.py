"""Adds what a guard saw at single steps, which the logged rows may be too far apart to show."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from runlore.recover import Facts
from runlore.report import SEVERITIES, Finding
from runlore.rules._base import Do, Rule, found
from runlore.run import BEFORE_ADVICE, MEND_ROWS, OF_THE_DATA, Intervention


def with_live_findings(
    facts: Facts, findings: list[Finding], rules: Mapping[str, Rule], ignore: Collection[str]
) -> list[Finding]:
    seen = [item for item in facts.run.interventions if item.rule in rules and item.rule not in ignore]
    for stop in (item for item in seen if item.action == "stop"):
        findings = [_stopped(facts, stop, rules[stop.rule])] + [
            replace(finding, caused_by=stop.rule) if finding.rule == "run-ended-early" else finding
            for finding in findings
            if finding.rule != stop.rule
        ]
    undone = [item for item in seen if item.action == "rollback"]
    for item in (*undone, *(item for item in seen if item.action == "warning")):
        was_mended = item.action == "warning" and any(i.first_step <= item.step <= i.step for i in undone)
        live = rules[item.rule].completed((_undone if item.action == "rollback" else _seen)(facts, item))
        is_shown = any(finding.rule == item.rule and finding.reaches(live.severity) for finding in findings)
        if not is_shown and (live.reaches("warning") or not was_mended):
            findings = [live, *(finding for finding in findings if finding.rule != item.rule)]
    for item in (item for item in seen if item.action == "preflight"):
        if not any(finding.rule == item.rule and finding.reaches("warning") for finding in findings):
            early = rules[item.rule].completed(_before_training(item))
            findings = [replace(early, causes=()), *(f for f in findings if f.rule != item.rule)]
    return findings


def _before_training(item: Intervention) -> Finding:
    message, _, advice = item.text.partition(BEFORE_ADVICE)
    severity = next(known for known in SEVERITIES if known == item.severity)
    return found(severity, f"Before training: {message}", *[Do(advice)] * bool(advice), guard=item.action)


def _stopped(facts: Facts, stop: Intervention, rule: Rule) -> Finding:
    traces = (item for item in facts.run.interventions if item.action == "culprit" and item.step == stop.step)
    rows = next((item.text for item in traces if OF_THE_DATA in item.text), "")
    finding = found(
        "error",
        f"The guard ended the run at {facts.at(stop.step)}. {stop.text} {rows}".strip(),
        *[Do(MEND_ROWS)] * bool(rows),
        spans=[(stop.first_step, stop.step)],
        good_until=stop.step if stop.first_step == stop.step else stop.first_step - 1,
        guard=stop.action,
    )
    return replace(rule.completed(finding), causes=()) if rows else rule.completed(finding)


def _undone(facts: Facts, item: Intervention) -> Finding:
    message = f"Undone by the guard at {facts.at(item.step)}. {item.text}"
    advice = Do("Nothing, unless it keeps coming back.")
    return found("note", message, advice, spans=[(item.first_step, item.step)], guard=item.action)


def _seen(facts: Facts, item: Intervention) -> Finding:
    severity = next(known for known in SEVERITIES if known == item.severity)
    stands = severity != "note"
    return found(
        severity,
        f"Seen by the guard at {facts.at(item.step)}, though the logged rows do not show it. {item.text}",
        *([] if stands else [Do("Look at those steps, unless the run has recovered.")]),
        spans=[(item.first_step, facts.run.last_step if stands else item.step)],
        good_until=max(item.first_step - 1, 0) if severity == "error" else None,
        guard=item.action,
    )
