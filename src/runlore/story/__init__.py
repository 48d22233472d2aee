"""Tells a run in a few plain sentences."""

from collections.abc import Sequence

from runlore.recover import Facts
from runlore.report import Finding, Forecast, NotChecked
from runlore.story import course, outline
from runlore.story.salvage import salvage
from runlore.words import count, listing, number

__all__ = ["salvage", "tell", "verdict"]

_FEWEST_ROWS_TO_CLEAR = 5
_FEWEST_ROWS_FOR_TRENDS = 20


def tell(facts: Facts, findings: Sequence[Finding], forecast: Forecast | None) -> tuple[str, ...]:
    sentences = [
        *outline.extent(facts),
        *outline.schedule(facts),
        *outline.interruptions(facts),
        *outline.guarding(facts),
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


def verdict(facts: Facts, findings: Sequence[Finding], not_checked: Sequence[NotChecked]) -> str:
    faults = [finding for finding in findings if finding.reaches("warning")]
    if faults:
        causes = [finding.rule for finding in faults if not finding.caused_by]
        ruined = any(finding.severity == "error" for finding in faults)
        return f"{'Went wrong' if ruined else 'Needs attention'}: {listing(causes)}."
    rows = len(facts.run[facts.main_metric]) if facts.main_metric else 0
    if rows < _FEWEST_ROWS_TO_CLEAR:
        return "No fault found, but the log has too little to judge by."
    if rows < _FEWEST_ROWS_FOR_TRENDS and (
        short := sum(item.why.startswith("needs") for item in not_checked)
    ):
        return f"No fault found, but {rows} rows are too few for {count(short, 'rule')}."
    return "No fault found."
