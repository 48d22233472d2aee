"""PPO and GRPO really train, for a few steps."""

from pathlib import Path

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

import runlore

from lab import benches
from logs import as_text, cosine, explain, ppo_state, values
from training import POLICY, held_out, rows, said, train, write_rows

REFERENCES = Path(__file__).parents[3] / "shared" / "reference-logs"
QUICK = {"recipe.warm_start_steps": 120, "data.held_out": 32, "model.hidden_size": 64}


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
def test_the_users_own_reward_rises(kind, tmp_path, own_task):
    train(kind, tmp_path, settings=POLICY | own_task | {"recipe.max_steps": 30})
    score = held_out(tmp_path)
    assert score["after"] > score["before"] + 3 * score["standard_error"]
    report = explain((tmp_path / "trainer_state.json").read_text())
    assert (report.objective, values(report)["learning_rate"]) == (kind, 0.01)
    assert rows(tmp_path).keys() == rows(tmp_path, "reward").keys() == rows(tmp_path, "grad_norm").keys()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.hidden_size == 16


def test_ppos_gradient_does_not_depend_on_how_a_batch_is_split(tmp_path):
    trainer = benches.Bench(tmp_path, tmp_path).ppo()
    batch = trainer.roll_out(list(trainer.train_dataset[:8]))
    assert len(set(batch["mask"].sum(dim=1).tolist())) > 1

    def gradient(parts):
        trainer.model.zero_grad()
        split = [{name: values.chunk(parts)[part] for name, values in batch.items()} for part in range(parts)]
        for rollout in trainer.as_one_batch(split):
            (trainer.compute_loss(trainer.model, rollout) / parts).backward()
        return torch.cat([weights.grad.flatten() for weights in trainer.model.parameters()])

    torch.testing.assert_close(gradient(8), gradient(1), atol=1e-4, rtol=1e-3)


def test_ppo_starts_at_its_reference_and_a_penalty_holds_it_there(tmp_path, own_task):
    for name, coefficient in (("free", 0), ("held", 2)):
        train(
            "ppo",
            tmp_path / name,
            settings=POLICY | own_task | {"recipe.kl_coef": coefficient, "recipe.max_steps": 30},
        )
    free, held = (rows(tmp_path / name, "objective/kl") for name in ("free", "held"))
    assert free[1] == pytest.approx(0, abs=1e-5)
    assert held[30] < free[30] / 2
    assert values(runlore.explain(tmp_path / "held"))["kl_coef"] == 2
    # The first step on fresh rollouts is on-policy, and the second is not.
    clipped = rows(tmp_path / "free", "policy/clipfrac_avg")
    assert not any(clipped[step] for step in range(1, 13, 2)) and any(
        clipped[step] for step in range(2, 13, 2)
    )


def test_ppo_against_a_reward_model_with_lora(tmp_path, own_task, base_model):
    AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(base_model)).save_pretrained(
        tmp_path / "judge"
    )
    AutoTokenizer.from_pretrained(base_model).save_pretrained(tmp_path / "judge")
    settings = POLICY | own_task | {"reward.functions": [], "model.lora.r": 2}
    train("ppo", tmp_path / "out", settings=settings | {"reward.model": str(tmp_path / "judge")})
    assert len(set(rows(tmp_path / "out", "reward").values())) == 6
    assert (tmp_path / "out" / "adapter_model.safetensors").exists() and rows(
        tmp_path / "out", "objective/kl"
    )[12] != 0
    refused = train("ppo", tmp_path / "no", settings=settings | {"reward.model": str(base_model)}, status=2)
    assert "not a trained sequence classifier" in said(refused)


@pytest.mark.parametrize(
    ("flags", "length", "told"), [((), 100, "This repeats"), (("--fix",), 400, "Fix for")]
)
def test_ppo_like_a_log_whose_cosine_was_too_short(flags, length, told, tmp_path, own_task):
    state = ppo_state()
    for row in state["log_history"]:
        row["learning_rate"] = cosine(row["step"] - 1, 100, warmup=4)
    (tmp_path / "log.json").write_text(as_text(state))
    settings = own_task | {"recipe.max_completion_length": 4}
    result = train(
        "ppo",
        tmp_path / "out",
        "--like",
        tmp_path / "log.json",
        "--stop-after",
        12,
        *flags,
        settings=settings,
    )
    assert told in said(result) and "schedule-length-mismatch" in said(result)
    assert rows(tmp_path / "out", "learning_rate") == pytest.approx(
        {s: cosine(s - 1, length, warmup=4) for s in range(2, 13, 2)}
    )


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("ppo", {"recipe.target_kl": 0.01, "recipe.kl_horizon": 50}),
        ("grpo", {"recipe.per_device_train_batch_size": 16}),
    ],
)
def test_a_preset_resumes_exactly(kind, extra, tmp_path):
    settings = (
        QUICK
        | extra
        | {
            "recipe.max_steps": 8,
            "recipe.warmup_steps": 2,
            "recipe.logging_steps": 2,
            "recipe.eval_steps": 8,
            "recipe.learning_rate": 1e-3,
        }
    )
    train(kind, tmp_path / "whole", "--preset", "tiny", settings=settings)
    train(kind, tmp_path / "parts", "--preset", "tiny", "--stop-after", 5, settings=settings)
    train(kind, tmp_path / "parts", "--resume")
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    assert any(rows(tmp_path / "whole").values())


def test_code_named_by_a_run_is_not_imported_unasked(tmp_path, own_task):
    train("ppo", tmp_path, "--stop-after", 2, settings=POLICY | own_task)
    assert "if you trust it" in said(train("ppo", tmp_path, "--resume", status=2))
    train("ppo", tmp_path, "--resume", "--config", tmp_path / "runlore.yaml")
    assert max(rows(tmp_path)) == 12


@pytest.mark.parametrize("kind", ["ppo", "grpo"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reward.functions": "json:absent"}, "json has no function absent"),
        ({"reward.functions": "json:dumps"}, "dumps fails on an empty completion"),
        ({"recipe.max_length": 6}, "its prompt has"),
    ],
)
def test_a_bad_setup_fails_before_training(kind, change, cause, tmp_path, own_task):
    assert cause in said(train(kind, tmp_path / "out", settings=POLICY | own_task | change, status=2))
    assert not (tmp_path / "out").exists()


def test_rows_whose_fields_differ_are_named(tmp_path, own_task):
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "x": 1}, {"prompt": "b"}])
    assert "line 2: its fields" in said(
        train("ppo", tmp_path / "out", settings=POLICY | own_task | {"data.train": data}, status=2)
    )


@pytest.mark.skipif(not REFERENCES.exists(), reason="the reference logs are not beside the checkout")
@pytest.mark.parametrize(("kind", "steps"), [("ppo", 30), ("grpo", 6), ("world-action", 6)])
def test_like_a_reference_log_gives_its_metrics_and_peak(kind, steps, tmp_path):
    quick = {"data.test_episodes": 2, "data.held_out": 2} if kind == "world-action" else QUICK
    train(
        kind,
        tmp_path,
        "--preset",
        "tiny",
        "--like",
        REFERENCES / f"{kind}.txt",
        "--stop-after",
        steps,
        settings=quick,
    )
    reference, run = runlore.explain(REFERENCES / f"{kind}.txt"), runlore.load(tmp_path)
    assert all(
        {name, f"{name}/mean", f"{name}/region_mean"} & run.metrics.keys() for name in reference.run.metrics
    )
    # The current Trainer logs each rate one step later than older ones did.
    late = int(kind == "grpo")
    logged = run["learning_rate"][late:]
    expected = reference.run["learning_rate"].values[: len(logged)]
    assert logged.values == pytest.approx(expected, rel=1e-9)
