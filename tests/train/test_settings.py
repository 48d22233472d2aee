"""Configuration, `--like` and `--fix`, which need no training to check."""

import os
import subprocess
import sys

import pytest

from runlore.render.recipe import recipe_yaml
from runlore.train.settings import Request, resolve

from logs import as_text, closed, explain, grpo_state, make_state
from rule_cases import CASES
from training import SMALL, said, train

SUPERVISED = {
    name: log
    for name, (log, _) in CASES.items()
    if isinstance(log, dict) and explain(log).objective == "supervised"
}


def like(state, tmp_path, **options):
    (tmp_path / "log.json").write_text(as_text(state))
    lines = []
    config = resolve(Request("sft", "tiny", like=str(tmp_path / "log.json"), **options), lines.append)
    return config.recipe, " ".join(lines)


def test_like_takes_schedule_batch_and_logging(tmp_path):
    recipe, told = like(closed(make_state(), batch=32), tmp_path)
    assert (recipe.learning_rate, recipe.warmup_steps, recipe.max_steps) == (1e-4, 10, 400)
    assert (recipe.effective_batch_size, recipe.logging_steps) == (32, 2)
    assert "cannot tell" in told and "weight_decay" in told


@pytest.mark.parametrize(
    ("rule", "repeated", "fixed"),
    [
        ("schedule-length-mismatch", {"schedule_steps": 200}, {"schedule_steps": 400}),
        ("warmup-too-long", {"warmup_steps": 400, "learning_rate": 8e-5}, {"warmup_steps": 20}),
        ("divergence", {"learning_rate": 1e-4}, {"learning_rate": 2e-5}),
        ("not-learning", {"learning_rate": 1e-4}, {"learning_rate": 1e-3}),
        ("run-ended-early", {"max_steps": 400}, {"max_steps": 200}),
        ("fp16-overflow-stall", {"fp16": True}, {"fp16": False, "bf16": True}),
    ],
)
def test_fix_changes_what_the_finding_advises_and_says_why(rule, repeated, fixed, tmp_path):
    recipe, told = like(SUPERVISED[rule], tmp_path)
    assert repeated.items() <= recipe.model_dump().items()
    assert f"This repeats the log's {rule}" in told
    recipe, told = like(SUPERVISED[rule], tmp_path, fix=True)
    assert fixed.items() <= recipe.model_dump().items()
    assert f"Fix for {rule}: {next(iter(fixed))}" in told or rule == "fp16-overflow-stall"


def test_fix_says_what_it_cannot_mend(tmp_path):
    assert (
        "No setting here fixes eval-loss-missing"
        in like(SUPERVISED["eval-loss-missing"], tmp_path, fix=True)[1]
    )
    assert "Nothing to fix" in like(make_state(), tmp_path, fix=True)[1]


@pytest.mark.parametrize("name", SUPERVISED)
def test_every_printed_recipe_is_a_valid_configuration(name, tmp_path):
    report = explain(
        SUPERVISED[name], {"args.json": {"beta": 0.1, "optim": "adamw_hf", "save_strategy": "epoch"}}
    )
    (tmp_path / "recipe.yaml").write_text(recipe_yaml(report))
    assert resolve(Request("pretrain", "tiny", tmp_path / "recipe.yaml"), print).recipe.max_steps == 400


def test_a_later_layer_supersedes_what_depends_on_it(tmp_path):
    recipe, _ = like(SUPERVISED["schedule-length-mismatch"], tmp_path, settings=["recipe.num_train_epochs=2"])
    assert (recipe.max_steps, recipe.schedule_steps, recipe.num_train_epochs) == (None, None, 2)


@pytest.mark.parametrize(
    ("yaml", "message"),
    [
        ("recipe: {learning_rat: 1}", "no setting recipe.learning_rat. Did you mean learning_rate?"),
        ("recipe: {learning_rate: fast}", "recipe.learning_rate: should be a valid number"),
        ("recipe: {learning_rate: .nan}", "recipe.learning_rate"),
        ("recipe: {max_steps: yes}", "recipe.max_steps"),
        ("recipe: {lr_scheduler_type: cosin}", "recipe.lr_scheduler_type"),
        ("recipe: 3", "recipe: should be a section"),
        ("recipe:\n  seed: 1\n  seed: 2", "line 3 sets seed a second time"),
        ("recipe: [", "not valid YAML"),
        ("a: &a [1]\nb: *a", "aliases"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("schema_version: 2", "schema_version 2"),
        ("kind: sft", "is for `runlore train sft`"),
        ("objective: dpo", "is of a dpo run"),
        ("model: {lora: {rank: 4}}", "no setting model.lora.rank"),
        ("model: {lora: {r: 4}}", "needs a name"),
        ("model: {name: ./absent}", "model.name: no such folder"),
        ("data: {train: absent.txt}", "data.train: no data file at absent.txt"),
        ("trainer: {warmup_ratio: 0.1}", "no setting trainer.warmup_ratio"),
        ("trainer: {seed: 1}", "set it as recipe.seed"),
        ("recipe: {optim: adam9}", "adam9"),
        (
            "recipe: {lr_scheduler_type: polynomial, lr_scheduler_kwargs: {powr: 2}}",
            "recipe.lr_scheduler_kwargs",
        ),
        (
            "recipe: {max_steps: null}\ndata: {streaming: true}",
            "recipe.max_steps: streamed data has no length",
        ),
    ],
)
def test_a_bad_configuration_names_its_field_and_writes_nothing(yaml, message, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml)
    result = train(
        "pretrain", tmp_path / "out", "--preset", "tiny", "--config", tmp_path / "config.yaml", status=2
    )
    assert message in said(result)
    assert not (tmp_path / "out").exists()


def test_a_log_of_another_objective_is_refused(tmp_path):
    (tmp_path / "log.json").write_text(as_text(grpo_state()))
    assert "grpo run" in said(
        train("sft", tmp_path / "out", "--like", tmp_path / "log.json", settings=SMALL, status=2)
    )


def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr("runlore.extras.find_spec", lambda name: name != "trl")
    assert "needs trl" in said(train("sft", tmp_path, "--preset", "tiny", status=2))


def test_telemetry_is_off():
    script = "import runlore.train.plan, huggingface_hub.constants as c; assert c.HF_HUB_DISABLE_TELEMETRY"
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_scientific_notation_is_a_number_everywhere():
    assert resolve(Request("sft", "tiny", settings=["trainer.neftune_noise_alpha=5e-1"]), print).trainer == {
        "neftune_noise_alpha": 0.5
    }


def test_numbers_and_names_as_people_type_them(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(
        "recipe:\n  max_steps: 010\n  lr_scheduler_type: Cosine-With-Restarts"
    )
    recipe = resolve(Request("sft", "tiny", path), print).recipe
    assert (recipe.max_steps, recipe.lr_scheduler_type) == (10, "cosine_with_restarts")
