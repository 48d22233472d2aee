"""Tells a run in a few plain sentences."""

from collections.abc import Sequence

from runlore.recover import Facts
from runlore.report import Finding, Forecast
from runlore.story import course, outline
from runlore.story.headline import verdict
from runlore.story.normal import looks_wrong_is_normal
from runlore.story.salvage import salvage
from runlore.words import number

__all__ = ["looks_wrong_is_normal", "salvage", "tell", "verdict"]


def tell(facts: Facts, findings: Sequence[Finding], forecast: Forecast | None) -> tuple[str, ...]:
    if not facts.run.metrics and (facts.run.crash or facts.run.harmless or facts.run.loss_scales):
        return tuple(outline.without_rows(facts))
    sentences = [
        *outline.extent(facts),
        *outline.schedule(facts),
        *outline.interruptions(facts),
        *outline.guarding(facts),
        *course.main_metric(facts, findings),
        *course.action_and_video(facts),
        *course.held_out(facts),
        *course.components(facts),
    ]
    if forecast:
        digits = 3 if number(forecast.low) != number(forecast.high) else 5
        sentences.append(
            f"Expect a training loss of about {number(forecast.value)} at the planned end "
            f"(90% interval {number(forecast.low, digits)} to {number(forecast.high, digits)}). "
            f"{forecast.verdict}"
        )
    return tuple(sentences)
