"""A recipe as YAML, JSON or Python, with what is unknown named."""

import json
import textwrap

from runlore.recover.release import RETIRED_OPTIMISERS
from runlore.render.parts import disagreements
from runlore.report import SCHEMA_VERSION, Recipe, Report, Setting
from runlore.schedules import DEEPSPEED_KINDS, REACTIVE_KINDS
from runlore.words import listing, printable

_WANTED = (
    "lr_scheduler_type", "learning_rate", "warmup_steps", "max_steps", "per_device_train_batch_size",
    "gradient_accumulation_steps", "optim", "weight_decay", "max_grad_norm", "seed",
)  # fmt: skip
_WANTED_FOR = {
    "dpo": ("beta",), "kto": ("beta",), "orpo": ("beta",), "cpo": ("beta",), "ppo": ("kl_coef",),
    "rloo": ("num_generations",),
    "grpo": ("beta", "reward_weights", "num_generations", "max_completion_length"),
}  # fmt: skip
_TRAINING_ARGUMENTS = {
    *_WANTED, "lr_scheduler_kwargs", "num_train_epochs", "fp16", "bf16", "logging_steps", "eval_steps",
    "eval_strategy", "adam_beta1", "adam_beta2", "adam_epsilon", "metric_for_best_model",
    "greater_is_better", "save_total_limit",
}  # fmt: skip
_NEAREST_TO_DEEPSPEED = {
    "WarmupLR": "constant_with_warmup",
    "WarmupDecayLR": "linear",
    "WarmupCosineLR": "cosine",
}


def unknowns(report: Report) -> list[str]:
    wanted = [*_WANTED, *_WANTED_FOR.get(report.objective, ())]
    precision = [] if report.recipe.keys() & {"fp16", "bf16"} else ["fp16", "bf16"]
    return [name for name in wanted if name not in report.recipe] + precision


def recipe_json(report: Report) -> str:
    whole = report.to_dict()
    document = {"schema_version": SCHEMA_VERSION, "objective": report.objective, "recipe": whole["recipe"]}
    return json.dumps(
        document | {"unknown": unknowns(report), "disagreements": whole["disagreements"]}, indent=2
    )


def _comment(text: str) -> list[str]:
    return textwrap.wrap(printable(text), 100, initial_indent="# ", subsequent_indent="#   ")


def _closing_comments(report: Report) -> list[str]:
    missing = [f"Unknown: {listing(names, 50)}."] if (names := unknowns(report)) else []
    return [line for text in (*missing, *disagreements(report)) for line in _comment(text)]


def _remark(setting: Setting) -> str:
    return printable(f"  # {setting.certainty}: {setting.why}")


def recipe_yaml(report: Report) -> str:
    import yaml

    lines = [
        f"schema_version: {SCHEMA_VERSION}",
        f"objective: {report.objective}",
        "recipe:" + " {}" * (not report.recipe),
    ]
    for name, setting in report.to_dict()["recipe"].items():
        # Dumped inside a list, a value of any type comes out in flow style.
        value = yaml.safe_dump(
            [setting["value"]], default_flow_style=True, width=10**9, sort_keys=False
        ).strip()[1:-1]
        lines.append(f"  {name}: {value}{_remark(report.recipe[name])}")
    return "\n".join([*lines, *_closing_comments(report)])


def recipe_python(report: Report) -> str:
    recipe, remarks = _runnable(dict(report.recipe))
    lines = [
        "from transformers import TrainingArguments",
        "",
        "args = TrainingArguments(",
        '    output_dir="rerun",',
    ]
    lines += [
        f"    {name}={s.value!a},{_remark(s)}" for name, s in recipe.items() if name in _TRAINING_ARGUMENTS
    ]
    lines.append(")")
    if others := [
        f"#   {name}={s.value!a}{_remark(s)}" for name, s in recipe.items() if name not in _TRAINING_ARGUMENTS
    ]:
        lines += ["# Also known, and not passed above:", *others]
    return "\n".join(
        [*lines, *(line for text in remarks for line in _comment(text)), *_closing_comments(report)]
    )


def _runnable(recipe: Recipe) -> tuple[Recipe, list[str]]:
    """The recipe as current transformers accepts it, and what had to give."""
    remarks = []
    values = {name: setting.value for name, setting in recipe.items()}
    if (kind := values.get("lr_scheduler_type")) in DEEPSPEED_KINDS:
        recipe["lr_scheduler_type"] = Setting(
            _NEAREST_TO_DEEPSPEED[kind], "estimate", f"nearest to DeepSpeed's {kind}"
        )
        params = recipe.pop("lr_scheduler_kwargs", None)
        remarks.append(
            "For the very same rates, "
            f"give DeepSpeed a scheduler of type {kind}{f' with {params.value}' if params else ''}."
        )
    elif kind in REACTIVE_KINDS:
        recipe.setdefault(
            "metric_for_best_model", Setting("eval_loss", "estimate", "the scheduler needs one")
        )
        recipe.setdefault("eval_steps", Setting(500, "estimate", "the scheduler needs evaluations"))
    elif kind == "cosine_with_min_lr" and "lr_scheduler_kwargs" not in recipe:
        recipe["lr_scheduler_kwargs"] = Setting(
            {"min_lr_rate": 0.1}, "estimate", "a usual floor; this type needs one"
        )
    if values.get("schedule_steps") == values.get("max_steps"):
        recipe.pop("schedule_steps", None)
    elif "max_steps" in values and "schedule_steps" in values:
        remarks.append(
            f"The logged schedule was {values['schedule_steps']} steps long; "
            f"these arguments give it all {values['max_steps']}."
        )
    elif "schedule_steps" in values:
        recipe["max_steps"] = recipe.pop("schedule_steps")
    if "max_steps" in recipe:
        recipe.pop("num_train_epochs", None)
    if values.get("optim") in RETIRED_OPTIMISERS:
        recipe["optim"] = Setting("adamw_torch", "estimate", f"in place of {values['optim']}, which is gone")
    if values.get("bf16"):
        del recipe["bf16"]
        remarks.append("It ran with bf16=True, which transformers accepts only on hardware that has it.")
    if "eval_steps" in recipe:
        recipe["eval_strategy"] = Setting("steps", recipe["eval_steps"].certainty, "it needs an eval_dataset")
    return recipe, remarks
