"""The guard under TRL, with two processes, and in `runlore train`."""

import json

import pytest

from runlore.guard import Guard

import guard_recovery
from lab import benches
from training import SMALL, TEXT, said, train


def test_two_processes_take_the_same_decisions():
    runs = [("none", False, 0), ("nan-batch", True, 0), ("blow-up", True, 0)]
    first, second = guard_recovery.launch(2, runs)
    assert [run["weights"] for run in first] == [run["weights"] for run in second]
    assert all(run["loss"] < 1.1 * first[0]["loss"] for run in first[1:])


def test_grpo_outlives_a_nan_batch_and_a_collapse(tmp_path):
    bench = benches.Bench(
        tmp_path, tmp_path, 0, {"logging_steps": 500, "max_steps": 80}, lambda: [Guard("recover")]
    )
    trainer = benches.with_jolt(benches.with_nan(bench.grpo(), range(10, 11)), range(65, 66), 0.3)
    trainer.train()
    done = [(a["action"], a["rule"]) for a in trainer.state.stateful_callbacks["runlore.Guard"]["actions"]]
    assert [pair for pair in done if pair[0] != "warning"] == [("skip", ""), ("rollback", "reward-collapse")]
    assert sum(trainer._metrics["train"]["reward"][-5:] or [trainer.state.log_history[-1]["reward"]]) > 1


@pytest.mark.parametrize("mode", ["stop", "off"])
def test_train_is_guarded_as_configured(tmp_path, mode):
    (tmp_path / "text.txt").write_text(TEXT)
    settings = SMALL | {"recipe.learning_rate": 1e30, "recipe.max_steps": 30, "guard.mode": mode}
    out = tmp_path / "out"
    result = train(
        "pretrain", out, "--data", tmp_path / "text.txt", "--fail-on", "error", settings=settings, status=1
    )
    stopped = json.loads((out / "trainer_state.json").read_text())["global_step"] < 30
    assert stopped == ("runlore guard ended the run" in said(result)) == (mode == "stop")
    assert (out / "model.safetensors").exists() != stopped
