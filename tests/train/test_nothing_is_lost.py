"""Signals, kills, resumes, several processes and folders that are in use."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from runlore.readers.folders import checkpoints_in
from runlore.train.output import read_seal

from logs import cosine
from training import SMALL, WORLD, flags, rows, said, train

# Masking and a row every five steps make a resume depend on the random state and on the loss summed so far.
MASKED = SMALL | {
    "recipe.masked": True,
    "recipe.logging_steps": 5,
    "recipe.save_steps": 7,
    "recipe.max_steps": 30,
}
ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
# Each process also leaves its own weights, and signals itself at the step in SIGNAL_AT.
SCRIPT = """
import os, sys, torch, transformers
from runlore.cli import main
from runlore.train.stopping import Stopper

def on_step_begin(self, args, state, control, **_):
    step, number = map(int, os.environ.get("SIGNAL_AT", "-1 0").split())
    if state.global_step + 1 == step:
        os.kill(os.getpid(), number)

def on_train_end(self, args, state, control, model, **_):
    torch.save(model.state_dict(), f"{args.output_dir}/weights-{args.process_index}.pt")

Stopper.on_step_begin, Stopper.on_train_end = on_step_begin, on_train_end
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo", os.environ["RENDEZVOUS"], world_size=2,
    rank=int(os.environ["RANK"]))
main(sys.argv[1:])
"""


def launch(kind, folder, *arguments, **environment):
    command = [sys.executable, "-c", SCRIPT, "train", kind, "--output-dir", *map(str, (folder, *arguments))]
    return subprocess.Popen(
        command, env=ENVIRONMENT | environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("unbroken")
    assert finish(launch("pretrain", folder, "--data", text, *flags(MASKED)))[0] == [0]
    return rows(folder)


@pytest.mark.parametrize(
    ("number", "status", "saved"),
    [(signal.SIGINT, 130, 18), (signal.SIGTERM, 143, 18), (signal.SIGKILL, -9, 14)],
)
def test_a_resume_after_a_signal_reaches_the_same_losses(number, status, saved, tmp_path, text, unbroken):
    statuses, outputs = finish(
        launch("pretrain", tmp_path, "--data", text, *flags(MASKED), SIGNAL_AT=f"18 {int(number)}")
    )
    assert statuses == [status], outputs
    step, newest = checkpoints_in(tmp_path)[-1]
    assert step == saved and read_seal(newest)
    if number == signal.SIGKILL:
        (newest / "optimizer.pt").write_bytes(b"cut short")
    result = train("pretrain", tmp_path, "--resume")
    assert f"Resuming from checkpoint-{7 if number == signal.SIGKILL else saved}." in said(result)
    assert rows(tmp_path) == pytest.approx(unbroken, abs=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_resume_after_stop_after_is_exact(streaming, tmp_path, text):
    settings = MASKED | {"data.streaming": streaming, "recipe.gradient_accumulation_steps": 2}
    train("pretrain", tmp_path / "whole", "--data", text, settings=settings)
    train("pretrain", tmp_path / "parts", "--data", text, "--stop-after", 18, settings=settings)
    train("pretrain", tmp_path / "parts", "--data", text, "--resume", settings=settings)
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")
    assert "already finished" in said(train("pretrain", tmp_path / "parts", "--resume"))


def test_fine_tuning_resumes_exactly(tmp_path, chats, base_model):
    settings = SMALL | {
        "model.lora.r": 2,
        "model.lora.lora_dropout": 0.2,
        "model.name": str(base_model),
        "data.train": chats,
    }
    train("sft", tmp_path / "whole", settings=settings)
    train("sft", tmp_path / "parts", "--stop-after", 5, settings=settings)
    train("sft", tmp_path / "parts", "--resume")
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")


def test_a_resume_refuses_other_settings_or_data(tmp_path, text):
    data = tmp_path / "text.txt"
    data.write_text(text.read_text())
    train("pretrain", tmp_path / "out", "--data", data, "--stop-after", 3, settings=SMALL)
    other = train(
        "pretrain",
        tmp_path / "out",
        "--data",
        data,
        "--resume",
        settings=SMALL | {"recipe.seed": 1},
        status=2,
    )
    assert "recipe.seed was 42 and is now 1" in said(other)
    data.write_text(text.read_text() + " more")
    assert "data has changed" in said(train("pretrain", tmp_path / "out", "--resume", status=2))


def test_a_folder_is_overwritten_only_when_asked(tmp_path, text):
    train("pretrain", tmp_path, "--data", text, settings=SMALL)
    (tmp_path / "notes.txt").write_text("mine")
    before = rows(tmp_path)
    assert "not empty" in said(train("pretrain", tmp_path, "--data", text, settings=SMALL, status=2))
    assert "destroy" in said(
        train("pretrain", tmp_path, "--data", text, "--model", tmp_path, "--overwrite", status=2)
    )
    train(
        "pretrain", tmp_path, "--data", text, "--overwrite", settings=SMALL | {"data.text_field": 3}, status=2
    )
    assert rows(tmp_path) == before
    train("pretrain", tmp_path, "--data", text, "--overwrite", settings=SMALL | {"recipe.max_steps": 2})
    assert ([step for step, _ in checkpoints_in(tmp_path)], (tmp_path / "notes.txt").read_text()) == (
        [1, 2],
        "mine",
    )


def test_the_world_action_model_resumes_exactly(tmp_path, episodes):
    train("world-action", tmp_path / "whole", "--data", episodes, settings=WORLD)
    train("world-action", tmp_path / "parts", "--data", episodes, "--stop-after", 5, settings=WORLD)
    train("world-action", tmp_path / "parts", "--resume")
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")


@pytest.mark.parametrize("kind", ["pretrain", "sft", "ppo", "grpo", "world-action"])
def test_two_processes_stop_together_and_keep_one_schedule(kind, tmp_path, text, chats, base_model, episodes):
    def pair(*arguments, signal_at="-1 0"):
        shared = {
            "WORLD_SIZE": "2",
            "LOCAL_WORLD_SIZE": "2",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        shared["RENDEZVOUS"] = f"file://{tmp_path}/rendezvous-{time.time_ns()}"
        ranks = [{"RANK": "0", "LOCAL_RANK": "0"}, {"RANK": "1", "LOCAL_RANK": "1", "SIGNAL_AT": signal_at}]
        return finish(*(launch(kind, tmp_path / "out", *arguments, **shared, **rank) for rank in ranks))

    preset = {
        "recipe.warm_start_steps": 30,
        "recipe.max_length": 128,
        "data.held_out": 8,
        "recipe.eval_steps": 12,
    }
    data, settings = {
        "pretrain": (["--data", text], SMALL),
        "sft": (["--data", chats, "--model", base_model], SMALL),
        "ppo": (["--preset", "tiny"], SMALL | preset),
        "grpo": (["--preset", "tiny"], SMALL | preset | {"recipe.trial_groups": 0}),
        "world-action": (["--data", episodes], WORLD),
    }[kind]
    statuses, outputs = pair(*data, *flags(settings | {"recipe.effective_batch_size": 16}), signal_at="5 15")
    assert statuses == [143, 143], outputs
    statuses, outputs = pair("--resume")
    assert statuses == [0, 0], outputs
    assert [bool(stdout) for stdout, _ in outputs] == [True, False]
    assert rows(tmp_path / "out", "learning_rate") == pytest.approx(
        {s: cosine(s - 1, 12, 0.01, 3) for s in range(1, 13)}
    )
    first, second = (torch.load(tmp_path / "out" / f"weights-{rank}.pt") for rank in (0, 1))
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_setting_that_fails_at_the_first_step_leaves_the_old_run(tmp_path, text):
    train("pretrain", tmp_path, "--data", text, settings=SMALL)
    (tmp_path / "checkpoint-notes.md").touch()
    before = sorted(tmp_path.rglob("*"))
    broken = SMALL | {"recipe.optim": "lomo"}
    assert "cannot start" in said(
        train("pretrain", tmp_path, "--data", text, "--overwrite", settings=broken, status=2)
    )
    assert sorted(tmp_path.rglob("*")) == before
    train("pretrain", tmp_path, "--data", text, "--overwrite", settings=SMALL)
    assert (tmp_path / "checkpoint-notes.md").exists()


def test_a_resume_never_starts_again_over_saved_work(tmp_path, text):
    train("pretrain", tmp_path, "--data", text, "--stop-after", 3, settings=SMALL)
    for path in tmp_path.glob("*/optimizer.pt"):
        path.unlink()
    assert "takes --overwrite" in said(train("pretrain", tmp_path, "--resume", status=2))
    assert max(rows(tmp_path)) == 3


def test_a_resume_from_another_working_folder(tmp_path, text, monkeypatch):
    monkeypatch.chdir(text.parent)
    assert "would be read as data" in said(train("pretrain", "out", "--data", ".", settings=SMALL, status=2))
    train("pretrain", tmp_path, "--data", text.name, "--stop-after", 3, settings=SMALL)
    monkeypatch.chdir(tmp_path)
    train("pretrain", tmp_path, "--resume")
    assert max(rows(tmp_path)) == 12
