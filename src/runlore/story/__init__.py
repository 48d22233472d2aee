"""Tells a run in a few plain sentences."""

from collections.abc import Sequence

from runlore.recover import Facts
from runlore.report import Finding, Forecast
from runlore.story import course, outline
from runlore.story.salvage import salvage
from runlore.words import count, listing, number

__all__ = ["salvage", "tell", "verdict"]

_FEWEST_ROWS_TO_CLEAR = 5


def tell(facts: Facts, findings: Sequence[Finding], forecast: Forecast | None) -> tuple[str, ...]:
    sentences = [
        *outline.extent(facts),
        *outline.schedule(facts),
        *outline.interruptions(facts),
        *course.main_metric(facts, findings),
        *course.held_out(facts),
        *course.components(facts),
        *course.reassurances(facts, findings),
    ]
    if forecast:
        sentences.append(
            f"Expect a {forecast.metric} of about {number(forecast.value)} at the planned end "
            f"(90% interval {number(forecast.low)} to {number(forecast.high)}). {forecast.verdict}"
        )
    return tuple(sentences)


def verdict(facts: Facts, findings: Sequence[Finding]) -> str:
    faults = [finding for finding in findings if finding.reaches("warning")]
    if faults:
        causes = [finding.rule for finding in faults if not finding.caused_by]
        ruined = any(finding.severity == "error" for finding in faults)
        return f"{'Went wrong' if ruined else 'Needs attention'}: {listing(causes)}."
    rows = len(facts.run[facts.main_metric]) if facts.main_metric else 0
    if rows < _FEWEST_ROWS_TO_CLEAR:
        return (
            f"No fault found, but {count(rows, 'row')} of loss or reward {'is' if rows == 1 else 'are'} "
            "too little to judge by."
        )
    return "No fault found."
