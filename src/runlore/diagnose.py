"""From a run to its report: the one path that every command takes."""

from collections.abc import Iterable, Mapping

import numpy as np

from runlore import story
from runlore.config import checked_ignore, checked_options
from runlore.forecast import Declined, forecast_loss
from runlore.readers import Loadable, load
from runlore.recover import recover
from runlore.report import Report
from runlore.rules import check
from runlore.run import Run


def explain(
    source: Loadable | Run,
    *,
    ignore: Iterable[str] = (),
    options: Mapping[str, Mapping[str, float]] | None = None,
) -> Report:
    ignored, thresholds = checked_ignore(ignore), checked_options(options or {})
    run = source if isinstance(source, Run) else load(source)
    # Logs hold NaN and overflow as a matter of course, and the code tests for them where it matters.
    with np.errstate(all="ignore"):
        facts = recover(run)
        findings, not_checked = check(facts, ignored, thresholds)
        try:
            forecast, no_forecast = forecast_loss(facts, findings), None
        except Declined as reason:
            forecast, no_forecast = None, str(reason)
        return Report(
            run=run,
            objective=facts.objective,
            progress=facts.progress,
            release=facts.release,
            main_metric=facts.main_metric,
            verdict=story.verdict(facts, findings, not_checked),
            story=story.tell(facts, findings, forecast),
            recipe=facts.recipe,
            disagreements=facts.disagreements,
            events=facts.events,
            findings=tuple(findings),
            not_checked=tuple(not_checked),
            salvage=story.salvage(facts, findings),
            forecast=forecast,
            no_forecast=no_forecast,
            eval_losses=tuple(facts.eval_loss_names),
            scheduled_rates=facts.rates.future,
        )
