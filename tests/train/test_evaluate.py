"""`runlore evaluate` on text, and the checks around a policy's start."""

import shutil

import pytest
from click.testing import CliRunner

from runlore.cli import main

from training import POLICY, RECIPE, evaluate, held_out, said, train, write_rows


def test_the_loss_is_that_of_the_runs_own_evaluation(base_model, text):
    scored = evaluate(base_model)
    assert (scored["metric"], scored["value"]) == (
        "loss",
        pytest.approx(held_out(base_model)["after"], rel=1e-4),
    )
    assert scored["interval"][0] < scored["value"] < scored["interval"][1]
    assert evaluate(base_model, "--data", text)["count"] > 5 * scored["count"]


def test_a_strangers_model_is_scored_by_the_kind_of_its_data(tmp_path, base_model, chats):
    folder = shutil.copytree(
        base_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.yaml", "check*")
    )
    assert "pass --data" in evaluate(folder, status=2)
    scored = evaluate(folder, "--data", chats)
    assert (scored["metric"], scored["count"], scored["exact_match"]) == ("loss", 60, 0)
    assert "--episodes is only for a world-action model" in evaluate(folder, "--episodes", 3, status=2)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled" in evaluate(folder, "--data", chats, status=2)


def test_an_adapter_is_scored_and_goes_on_into_ppo(tmp_path, base_model, chats, own_task):
    first, second, lora = tmp_path / "sft", tmp_path / "ppo", {"model.lora.r": 2}
    train("sft", first, "--model", base_model, "--data", chats, settings=RECIPE | lora)
    assert evaluate(first)["value"] == pytest.approx(held_out(first)["after"], rel=1e-4)
    still = {"model.name": str(first), "recipe.max_steps": 2, "recipe.learning_rate": 1e-9}
    train("ppo", second, settings=POLICY | own_task | lora | still)
    # Its reference is the adapter that it began with, not the model under that.
    assert held_out(second)["also"]["kl"] == pytest.approx(0, abs=1e-4)
    scored = evaluate(second, "--config", second / "runlore.yaml")
    assert scored["rewards"] == {"letters": pytest.approx(scored["value"])}
    assert scored["value"] == pytest.approx(held_out(second)["after"], abs=0.5)
    long = write_rows(tmp_path / "long.jsonl", [{"prompt": "Line 1 of " * 900, "wanted": "a"}])
    trusted = ["--config", str(second / "runlore.yaml")]
    assert "its prompt has" in evaluate(second, *trusted, "--data", long, status=2)
    told = said(CliRunner().invoke(main, ["evaluate", str(second), *trusted, "--rows=5"]))
    assert "first 5 rows" in told and "answers are cut off" in told


def test_grpo_stops_before_training_if_no_reward_varies(tmp_path, own_task):
    (tmp_path / "pay.py").write_text("def flat(prompts, **_): return [len(prompt) for prompt in prompts]")
    settings = POLICY | own_task | {"reward.functions": f"{tmp_path}/pay.py:flat", "recipe.max_steps": 1}
    assert "in each of 16 groups of 8 answers" in said(
        train("grpo", tmp_path / "a", settings=settings, status=2)
    )
    train("grpo", tmp_path / "a", settings=settings | {"recipe.trial_groups": 0})
