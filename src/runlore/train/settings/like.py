"""A recovered recipe as training settings: what to take, what cannot be known, and what `--fix` changes."""

from collections.abc import Callable, Collection
from typing import Any

from runlore.recover.release import RETIRED_OPTIMISERS
from runlore.render.parts import value_text
from runlore.report import Report
from runlore.train.settings.layers import Layer, merge
from runlore.words import listing

Say = Callable[[str], None]

# Facts about the old run's data and machine, which the new one has its own of.
_DESCRIPTIVE = ("steps_per_epoch", "dataset_size", "num_processes", "save_strategy")
# Settings of some other objective, which a file of arguments may state all the same.
_OF_OBJECTIVES = (
    "beta", "reward_weights", "kl_coef", "vf_coef", "num_generations", "max_completion_length", "temperature",
    "loss_type", "max_length",
)  # fmt: skip
_WANTED = (
    "lr_scheduler_type", "learning_rate", "warmup_steps", "max_steps", "logging_steps", "optim",
    "weight_decay", "max_grad_norm", "seed",
)  # fmt: skip


def usable(recipe: dict[str, Any], fields: Collection[str], say: Say) -> dict[str, Any]:
    """A recipe as `runlore recipe` prints it, in the terms of a kind with these fields."""
    recipe = {name: value for name, value in recipe.items() if name not in _DESCRIPTIVE}
    if foreign := [name for name in _OF_OBJECTIVES if name in recipe and name not in fields]:
        say(f"Not used by this kind: {listing(foreign, 20)}.")
    slope, steps = recipe.pop("warmup_slope", None), recipe.get("max_steps")
    if isinstance(slope, float) and isinstance(steps, int) and "learning_rate" not in recipe:
        recipe |= {"learning_rate": float(f"{slope * steps:.12g}"), "warmup_steps": steps}
        say("The log never left warmup, so this run warms up at the same pace for all its steps.")
    if recipe.get("optim") in RETIRED_OPTIMISERS:
        say(f"{recipe['optim']} is gone from transformers; adamw_torch stands in.")
        recipe["optim"] = "adamw_torch"
    return {name: value for name, value in recipe.items() if name not in foreign}


def layer_like(report: Report, fields: Collection[str], say: Say, *, fix: bool) -> Layer:
    recipe = usable({name: setting.value for name, setting in report.recipe.items()}, fields, say)
    if recipe.get("schedule_steps") == recipe.get("max_steps"):
        recipe.pop("schedule_steps", None)
    elif "max_steps" not in recipe:
        recipe["max_steps"] = recipe.pop("schedule_steps")
    if "max_steps" in recipe:
        recipe.pop("num_train_epochs", None)
    _tell_taken(report, recipe, say)
    layer: Layer = {"recipe": recipe}
    for finding in (fault for fault in report.faults if not fault.caused_by):
        changes = {name: value for name, value in finding.changes.items() if name in fields}
        edits = [
            f"{name} {value_text(recipe.get(name, 'unset'))} -> {value_text(v)}"
            for name, v in changes.items()
        ]
        edits += [f"guard.mode -> {finding.guard}"] * bool(finding.guard)
        if fix and edits:
            say(f"Fix for {finding.rule}: {listing(edits, 20)}. {finding.message}")
            layer = merge(
                layer, {"recipe": changes} | ({"guard": {"mode": finding.guard}} if finding.guard else {})
            )
        elif edits:
            say(
                f"This repeats the log's {finding.rule}; --fix would change "
                f"{listing([edit.split()[0] for edit in edits])}."
            )
        if fix and (not edits or len(changes) < len(finding.changes)):
            say(f"No setting here fixes {'all of ' * bool(edits)}{finding.rule}. {finding.advice}")
    if fix and not report.faults:
        say("Nothing to fix: the log has no warning or error.")
    return layer


def _tell_taken(report: Report, recipe: dict[str, Any], say: Say) -> None:
    def described(name: str) -> str:
        certainty = report.recipe[name].certainty if name in report.recipe else "estimate"
        return f"{name}={value_text(recipe[name])}" + (
            f" ({certainty})" if certainty in ("likely", "estimate") else ""
        )

    say(f"From the log: {listing([described(name) for name in recipe], 50) or 'nothing'}.")
    unknown = [name for name in _WANTED if name not in recipe]
    if "effective_batch_size" not in recipe:
        known = recipe.keys() >= {"per_device_train_batch_size", "gradient_accumulation_steps"}
        unknown.append("the number of devices" if known else "the effective batch size")
    say(
        f"The log cannot tell {listing([*unknown, 'the model', 'the data'], 50, 'or')}; "
        "this run uses its own."
    )
