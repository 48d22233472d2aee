"""Joins the settings that files state to those recovered from the log, which has the last word."""

import math
from dataclasses import replace
from typing import Any

from runlore.recover.rate import RateHistory, reproduces
from runlore.report import Disagreement, Recipe, Setting
from runlore.run import Given, Run
from runlore.schedules import ENDLESS_KINDS, Schedule, from_arguments

_SCHEDULE_KEYS = ("lr_scheduler_type", "learning_rate", "warmup_steps", "lr_scheduler_kwargs")
# What follows from the log by arithmetic, even where it is only `likely`.
_CHECKABLE = ("beta", "kl_coef", "effective_batch_size", "max_completion_length")


def stated_settings(run: Run) -> dict[str, Given]:
    """What the files state, under the recipe's names."""
    stated = dict(run.given)
    ratio, steps = stated.pop("warmup_ratio", None), stated.pop("warmup_steps", None)
    if steps and 0 < steps.value < 1:
        ratio, steps = steps, None
    if steps and steps.value:
        stated["warmup_steps"] = replace(steps, value=int(steps.value))
    elif ratio and ratio.value:
        if run.state.max_steps:
            stated["warmup_steps"] = replace(ratio, value=math.ceil(run.state.max_steps * ratio.value))
    elif source := steps or ratio or stated.get("lr_scheduler_type"):
        stated["warmup_steps"] = replace(source, value=0)
    if "lr_scheduler_type" in stated and stated["lr_scheduler_type"].value == "constant":
        stated["warmup_steps"] = replace(stated["lr_scheduler_type"], value=0)
    parts = [
        stated.get(name)
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_processes")
    ]
    if all(parts) and "effective_batch_size" not in stated:
        micro = run.state.train_batch_size or stated["per_device_train_batch_size"].value
        size = micro * stated["gradient_accumulation_steps"].value * stated["num_processes"].value
        stated["effective_batch_size"] = replace(stated["num_processes"], value=size)
    if "max_steps" in stated:
        stated.pop("num_train_epochs", None)
    if metric := stated.get("metric_for_best_model"):
        stated["metric_for_best_model"] = replace(metric, value="eval_" + metric.value.removeprefix("eval_"))
    return stated


def stated_schedule(run: Run, stated: dict[str, Given]) -> Schedule | None:
    values = {name: stated[name].value for name in _SCHEDULE_KEYS if name in stated}
    if not (values.keys() >= set(_SCHEDULE_KEYS[:3]) and run.state.max_steps):
        return None
    options = values.get("lr_scheduler_kwargs", {})
    return from_arguments(
        values["lr_scheduler_type"],
        values["learning_rate"],
        values["warmup_steps"],
        run.state.max_steps,
        options,
    )


def confirm_rates(run: Run, stated: dict[str, Given], rates: RateHistory) -> RateHistory:
    """Prefer the stated schedule wherever it gives the logged rates as plainly as the recovered one."""
    schedule = stated_schedule(run, stated)
    fit = reproduces(schedule, run) if schedule else None
    if not fit or len(fit.shown_skips) > len(rates.skips) + 1:
        return rates
    recipe = {
        name: Setting(stated[name].value, "given", f"{stated[name].file} and the log")
        for name in _SCHEDULE_KEYS
        if name in stated
    }
    if fit.schedule.kind not in ENDLESS_KINDS:
        recipe["schedule_steps"] = Setting(fit.schedule.length, "given", "the planned length")
    return RateHistory(recipe, fit, skips=fit.shown_skips, in_warmup=rates.in_warmup)


def join(run: Run, recipe: Recipe, stated: dict[str, Given]) -> tuple[Recipe, list[Disagreement]]:
    joined, disagreements = dict(recipe), []
    logs_rates = bool(run.signal("learning_rate").finite.values.any())
    refuted = logs_rates and stated_schedule(run, stated) is not None and not _confirmed(recipe)
    for name, given in stated.items():
        logged = recipe.get(name)
        of_schedule = name in _SCHEDULE_KEYS
        if of_schedule and _confirmed(recipe):
            continue
        if (
            logged
            and not _same(name, logged.value, given.value)
            and _contradicts(name, logged, given, refuted)
        ):
            disagreements.append(Disagreement(name, given.value, logged.value, given.file))
        elif not (of_schedule and refuted):
            agrees = " and the log" if logged and _same(name, logged.value, given.value) else ""
            joined[name] = Setting(given.value, "given", given.file + agrees)
    if refuted and not any(item.setting in _SCHEDULE_KEYS for item in disagreements):
        kind = stated["lr_scheduler_type"]
        disagreements.append(
            Disagreement("lr_scheduler_type", kind.value, "other rates than it gives", kind.file)
        )
    return joined, disagreements


def _confirmed(recipe: Recipe) -> bool:
    return "lr_scheduler_type" in recipe and recipe["lr_scheduler_type"].certainty == "given"


def _contradicts(name: str, logged: Setting, given: Given, refuted: bool) -> bool:
    if name in _SCHEDULE_KEYS and refuted:
        return logged.certainty != "estimate" or name == "lr_scheduler_type"
    if name == "gradient_accumulation_steps" and logged.certainty == "likely":
        return bool(given.value % logged.value)
    if name == "per_device_train_batch_size":
        # Under DataParallel the state holds the batch of all GPUs together.
        return bool(logged.value % given.value)
    return logged.certainty in ("exact", "given") or (name in _CHECKABLE and logged.certainty == "likely")


def _same(name: str, logged: Any, given: Any) -> bool:
    if isinstance(logged, int | float) and isinstance(given, int | float):
        return math.isclose(logged, given, rel_tol=1e-6)
    return bool(logged == given) or (
        name == "lr_scheduler_type" and {logged, given} == {"constant", "constant_with_warmup"}
    )
