"""Makes one diagnosis of many findings: causes first, each followed by its effects."""

from collections.abc import Mapping
from dataclasses import replace

from runlore.report import SEVERITIES, Finding
from runlore.rules._base import Rule


def fold(findings: list[Finding], rules: Mapping[str, Rule], slack: int) -> list[Finding]:
    """An effect may seem to begin `slack` steps before its cause: onsets are read off smoothed curves."""
    places = {name: place for place, name in enumerate(rules)}
    pending = sorted(_merge_repeats(findings), key=lambda f: (_onset(f), places[f.rule]))

    def explains(cause: Finding, effect: Finding) -> bool:
        if effect.caused_by == cause.rule:
            return True
        in_time = not effect.spans or _onset(cause) <= _onset(effect) + slack
        if cause.evidence.get("recovered") and cause.spans and effect.spans:
            # What healed does not explain what began later.
            in_time &= _onset(effect) <= cause.spans[-1][1] + slack
        can = not {effect.rule, rules[effect.rule].shows}.isdisjoint(rules[cause.rule].explains)
        return cause.reaches("warning") and cause is not effect and can and in_time

    def outranks(cause: Finding, effect: Finding) -> bool:
        # Where each could explain the other, the rule listed first is the more specific.
        return explains(cause, effect) and (
            not explains(effect, cause) or places[cause.rule] < places[effect.rule]
        )

    families = []
    while pending:
        root = next((f for f in pending if not any(outranks(other, f) for other in pending)), pending[0])
        family, pending = [root], [finding for finding in pending if finding is not root]
        # The list grows as it is walked, which brings in the effects of effects.
        for cause in family:
            family += [
                replace(finding, caused_by=cause.rule) for finding in pending if explains(cause, finding)
            ]
            pending = [finding for finding in pending if not explains(cause, finding)]
        families.append([root, *sorted(family[1:], key=lambda effect: not effect.reaches("warning"))])
    families.sort(key=lambda family: (not family[0].reaches("warning"), _onset(family[0])))
    return [finding for family in families for finding in family]


def _onset(finding: Finding) -> int:
    return finding.spans[0][0] if finding.spans else 0


def _merge_repeats(findings: list[Finding]) -> list[Finding]:
    """One finding per rule: the gravest, with the spans of all."""
    merged = []
    for name in dict.fromkeys(finding.rule for finding in findings):
        own = [finding for finding in findings if finding.rule == name]
        lead = max(own, key=lambda finding: SEVERITIES.index(finding.severity))
        if len(own) > 1:
            spans = tuple(sorted(span for finding in own for span in finding.spans))
            lead = replace(lead, spans=spans, message=f"{lead.message} It happens {len(own)} times.")
        merged.append(lead)
    return merged
