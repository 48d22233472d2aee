"""From a run to its report: the one path that every command takes."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from runlore import advice, story
from runlore.config import checked_ignore, checked_options
from runlore.engines.wording import in_own_keys
from runlore.forecast import Declined, forecast_loss
from runlore.readers import Loadable, load
from runlore.recover import Facts, recover
from runlore.report import Finding, NotChecked, Report
from runlore.rules import check
from runlore.run import Run
from runlore.verdict import judge

Options = Mapping[str, Mapping[str, float]]


def examine(
    run: Run, ignore: Collection[str], options: Options
) -> tuple[Facts, list[Finding], list[NotChecked]]:
    """The findings with their advice, for a finished run and for a live one alike."""
    # Logs hold NaN and overflow as a matter of course, and the code tests for them where it matters.
    with np.errstate(all="ignore"):
        facts = recover(run)
        findings, not_checked = check(facts, ignore, options)
        return facts, advice.resolve(facts, findings), not_checked


def explain(source: Loadable | Run, *, ignore: Iterable[str] = (), options: Options | None = None) -> Report:
    ignored, thresholds = checked_ignore(ignore), checked_options(options or {})
    run = source if isinstance(source, Run) else load(source)
    facts, findings, not_checked = examine(run, ignored, thresholds)
    with np.errstate(all="ignore"):
        try:
            forecast, no_forecast = forecast_loss(facts, findings), None
        except Declined as reason:
            forecast, no_forecast = None, str(reason)
        (outcome, then), normal = judge(facts, findings), story.looks_wrong_is_normal(facts, findings)
        spelt = partial(in_own_keys, {} if run.is_trainers else run.logged_as)
        findings = [replace(f, message=spelt(f.message), advice=spelt(f.advice)) for f in findings]
        return Report(
            run=run,
            objective=facts.objective,
            progress=facts.progress,
            release=facts.release,
            main_metric=facts.main_metric,
            outcome=outcome,
            next=then,
            verdict=spelt(story.verdict(facts, outcome, findings, not_checked)),
            story=(*map(spelt, story.tell(facts, findings, forecast)), *normal),
            normal=normal,
            recipe=facts.recipe,
            disagreements=facts.disagreements,
            events=facts.events,
            findings=tuple(findings),
            not_checked=tuple(not_checked),
            salvage=story.salvage(facts, findings),
            forecast=forecast,
            no_forecast=no_forecast,
            eval_losses=tuple(signal.name for signal in facts.eval_losses),
            scheduled_rates=facts.rates.future,
        )
