"""The guard in real Trainer runs. CI runs this file on the last transformers 4 as well."""

import json
import re

import pytest
import torch
from guarded_runs import STEPS, actions, bench, blow_up, held_out_loss, names, saving, trained, weights
from transformers import TrainerCallback

import runlore
from runlore.guard import Guard
from runlore.guard.snapshots import Snapshots
from runlore.live.monitor import Monitor

from lab import benches


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return trained(bench(tmp_path_factory.mktemp("clean"), logging_steps=10).supervised())


@pytest.mark.parametrize("mode", ["warn", "stop", "recover"])
def test_a_healthy_run_is_left_as_it_is(tmp_path, clean, mode, capsys):
    trainer = trained(bench(tmp_path, guard := Guard(mode), logging_steps=10).supervised())
    assert torch.equal(weights(trainer), weights(clean))
    assert trainer.state.log_history[:10] == clean.state.log_history[:10]
    assert not guard.findings and "runlore guard" not in capsys.readouterr().err
    assert "training_step" not in vars(trainer)


def test_warn_reports_once_and_changes_nothing(tmp_path, capsys):
    bare = trained(blow_up(bench(tmp_path).supervised(), 60))
    trainer = trained(blow_up(bench(tmp_path, guard := Guard()).supervised(), 60))
    assert torch.equal(weights(trainer), weights(bare))
    assert trainer.state.global_step == STEPS and not guard.stopped
    said = capsys.readouterr().err
    assert len(re.findall("warning at .*, divergence: ", said)) == 1
    assert "warning at step 62 (since 61), divergence" in said


def test_stop_ends_a_blow_up_and_keeps_the_last_good_checkpoint(tmp_path):
    guard = Guard("stop")
    trainer = trained(blow_up(bench(tmp_path, guard, **saving(5, save_total_limit=1)).supervised(), 60))
    assert guard.stopped and trainer.state.global_step == 82
    # The one of step 60 was saved before the loss could show anything.
    assert guard.last_good_checkpoint == tmp_path / "checkpoint-55"
    assert "_ruined-checkpoint-60" in names(tmp_path) and "checkpoint-65" not in names(tmp_path)
    assert trainer.args.save_total_limit == 1
    report = runlore.explain(tmp_path)
    assert report.verdict == "Went wrong: divergence."
    assert report.salvage.checkpoint == 55
    assert "Its guard ended the run at step 82." in report.story


def test_stop_withholds_a_nan_update_and_saves_the_sound_weights(tmp_path):
    guard = Guard("stop")
    trainer = trained(benches.with_nan(bench(tmp_path, guard, **saving()).supervised(), range(33, 34)))
    assert trainer.state.global_step == 33 and weights(trainer).isfinite().all()
    assert guard.last_good_checkpoint == tmp_path / "checkpoint-33"
    assert runlore.explain(tmp_path).verdict == "Went wrong: nan-shown-as-zero-loss."


@pytest.mark.parametrize("mode", ["stop", "recover"])
def test_a_frozen_graph_is_not_worth_going_on_with(tmp_path, mode):
    guard = Guard(mode)
    trainer = trained(benches.with_frozen_graph(bench(tmp_path, guard).supervised(), range(40, 999)))
    assert guard.stopped and [action for action, _ in actions(trainer)] == ["stop"]
    assert guard.last_good_checkpoint is None


@pytest.mark.parametrize("arguments", [{}, {"max_grad_norm": 0.0}, {"logging_nan_inf_filter": False}])
def test_recover_skips_a_nan_batch(tmp_path, clean, arguments):
    ready = bench(tmp_path, Guard("recover"), logging_steps=1, **arguments).supervised()
    trainer = trained(benches.with_nan(ready, range(50, 52)))
    assert actions(trainer) == [("skip", 51)]
    assert held_out_loss(trainer) < 1.1 * held_out_loss(clean)
    trainer.save_state()
    report = runlore.explain(tmp_path)
    assert report.outcome == "healthy"
    assert [(event.kind, event.count) for event in report.events] == [("guard-culprit", 1), ("guard-skip", 2)]


@pytest.mark.parametrize("memory", [2 << 30, 0])
def test_recover_rolls_back_a_blow_up(tmp_path, clean, memory):
    ready = bench(tmp_path, Guard("recover", snapshot_memory=memory), logging_steps=5).supervised()
    trainer = trained(blow_up(ready, 60))
    assert actions(trainer) == [("rollback", 62)]
    assert held_out_loss(trainer) < 1.1 * held_out_loss(clean)
    assert not names(tmp_path)
    trainer.save_state()
    report = runlore.explain(tmp_path)
    assert [(finding.rule, finding.severity) for finding in report.findings] == [("divergence", "note")]


def test_recover_goes_past_bad_batches_in_one_try(tmp_path):
    ready = bench(tmp_path, Guard("recover")).supervised()
    trainer = trained(benches.with_random_labels(ready, range(60, 72)))
    assert actions(trainer) == [("rollback", 61), ("skip", 71)]


def test_data_that_stays_harder_is_trained_on(tmp_path):
    ready = bench(tmp_path, guard := Guard("recover")).supervised()
    trainer = trained(benches.with_random_labels(ready, range(60, 999)))
    assert actions(trainer) == [("rollback", 61), ("skip", 81), ("new-level", 81)] and not guard.stopped


def test_a_recurrence_lowers_the_rate_and_that_survives_a_resume(tmp_path, clean):
    def launch(guard):
        return blow_up(bench(tmp_path, guard, logging_steps=1, **saving(70)).supervised(), 40, 55, 85)

    checkpoint = benches.interrupted(launch(Guard("recover")), 70)
    trainer = trained(benches.resuming(launch(Guard("recover")), checkpoint))
    assert actions(trainer) == [
        ("rollback", 42),
        ("rollback", 57),
        ("lower-rate", 57),
        ("rollback", 87),
        ("lower-rate", 87),
    ]
    rates, usual = (
        {row["step"]: row.get("learning_rate") for row in t.state.log_history[:-1]} for t in (trainer, clean)
    )
    assert [rates[step] / usual[step] for step in (50, 60, 80, 90)] == pytest.approx([1, 0.5, 0.5, 0.25])
    assert trainer.optimizer.param_groups[0]["initial_lr"] == 0.01
    trainer.save_state()
    report = runlore.explain(tmp_path)
    assert report.recipe["learning_rate"].value == 0.01 and report.outcome == "healthy"


def test_after_its_tries_it_stops_with_sound_weights(tmp_path):
    guard = Guard("recover", max_tries=1)
    trainer = trained(blow_up(bench(tmp_path, guard).supervised(), 50, 70))
    assert actions(trainer) == [("rollback", 52), ("stop", 72)] and guard.stopped
    assert held_out_loss(trainer) < 1.5


def test_weights_that_turn_nan_are_restored(tmp_path):
    ready = bench(tmp_path, Guard("recover")).supervised()
    trainer = trained(benches.with_jolt(ready, range(50, 51), float("nan")))
    assert actions(trainer) == [("rollback", 51)] and held_out_loss(trainer) < 1.5


def test_fp16s_scaler_is_left_to_its_work(tmp_path):
    trainer = bench(tmp_path, guard := Guard("recover"), max_steps=30).supervised()
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    trainer.accelerator.unscale_gradients = lambda *_: trainer.accelerator.scaler.unscale_(
        trainer.optimizer.optimizer
    )
    trained(benches.with_loss(trainer, range(10, 12), lambda loss: loss + (loss - loss.detach()) * 1e38))
    assert trainer.accelerator.scaler.get_scale() == 256
    assert not actions(trainer) and not guard.findings


def test_where_it_cannot_restore_it_says_so_and_stops(tmp_path, capsys):
    guard = Guard("recover")
    trainer = blow_up(bench(tmp_path, guard).supervised(), 50)
    trainer.optimizer = type("ZeroRedundancyOptimizer", (torch.optim.AdamW,), {})(
        trainer.model.parameters(), 0.01
    )
    trained(trainer)
    assert capsys.readouterr().err.startswith("runlore guard cannot restore this run, because the optimiser")
    assert actions(trainer) == [("stop", 72)]


def test_a_resume_without_the_optimiser_is_told(tmp_path, capsys):
    checkpoint = benches.interrupted(bench(tmp_path, **saving(save_only_model=True)).supervised(), 20)
    trained(benches.resuming(bench(tmp_path, Guard(), max_steps=22).supervised(), checkpoint))
    assert "without the optimiser's state" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("owner", "name"), [(Monitor, "survey"), (Snapshots, "take"), (Monitor, "__post_init__")]
)
def test_a_bug_in_the_guard_does_not_end_the_run(tmp_path, clean, monkeypatch, capsys, owner, name):
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    trainer = trained(bench(tmp_path, Guard("recover")).supervised())
    assert torch.equal(weights(trainer), weights(clean))
    assert capsys.readouterr().err.count("runlore guard failed (ZeroDivisionError") == 1


def test_snapshots_are_exact_and_few(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    snapshots = Snapshots(model, optimizer, 1 << 30, tmp_path, 1)

    def step():
        model(torch.arange(32.0).reshape(8, 4).sin()).pow(3).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}

    for number in range(35):
        snapshots.take(number)
        after = step()
        assert len(snapshots.steps) <= 4
    assert snapshots.steps == [20, 30, 33, 34]
    for _ in range(2):
        snapshots.restore(34)
        assert all(torch.equal(tensor, after[name]) for name, tensor in step().items())


def test_under_another_loop_it_judges_the_logged_rows(tmp_path, capsys):
    trainer = bench(tmp_path, guard := Guard("recover")).supervised()
    handler, state, control = trainer.callback_handler, trainer.state, trainer.control
    handler.on_train_begin(trainer.args, state, control)
    while not control.should_training_stop and state.global_step < 500:
        state.global_step += 10
        healthy = {"loss": 1 + 10 / state.global_step, "grad_norm": 1.0}
        handler.on_log(
            trainer.args,
            state,
            control,
            healthy if state.global_step < 200 else {"loss": 0.0, "grad_norm": torch.nan},
        )
    assert guard.stopped and state.global_step == 210
    assert "a loop of its own" in capsys.readouterr().err


def test_the_trainer_does_not_replace_the_guard_on_a_resume(tmp_path):
    arguments = saving(restore_callback_states_from_checkpoint=True, max_steps=30)
    first = benches.with_nan(bench(tmp_path, Guard("recover"), **arguments).supervised(), range(5, 6))
    trained(first)
    assert json.loads((tmp_path / "checkpoint-20" / "runlore_guard.json").read_text())["version"] == 1
    second = benches.with_nan(bench(tmp_path, Guard("recover"), **arguments).supervised(), range(25, 26))
    assert actions(trained(benches.resuming(second, str(tmp_path / "checkpoint-20")))) == [
        ("skip", 5),
        ("skip", 25),
    ]


def test_a_true_loss_of_zero_is_no_nan(tmp_path):
    ready = bench(tmp_path, guard := Guard("stop")).supervised()
    assert trained(benches.with_loss(ready, range(50, 56), lambda loss: 0 * loss)).state.global_step == STEPS
    assert not guard.stopped


def test_a_resume_overrules_a_stop(tmp_path):
    trained(benches.with_nan(bench(tmp_path, Guard("stop"), **saving()).supervised(), range(33, 34)))
    trained(benches.resuming(bench(tmp_path, **saving()).supervised(), str(tmp_path / "checkpoint-33")))
    assert not runlore.explain(tmp_path).severity


def test_a_blow_up_in_the_last_steps_is_no_success_and_nothing_is_lost(tmp_path):
    for _ in range(2):
        trained(blow_up(bench(tmp_path, guard := Guard("stop"), **saving(50)).supervised(), 90))
        assert guard.stopped and guard.last_good_checkpoint == tmp_path / "checkpoint-50"
    assert names(tmp_path) == ["_ruined-2-checkpoint-100", "_ruined-checkpoint-100", "checkpoint-50"]
    assert runlore.explain(tmp_path).verdict == "Went wrong: divergence."


def test_what_the_guard_saw_counts_where_no_row_shows_it(tmp_path):
    trained(blow_up(bench(tmp_path, Guard()).supervised(), 80)).save_state()
    assert runlore.explain(tmp_path).verdict == "Went wrong: divergence."


def test_another_runs_checkpoints_are_left_alone(tmp_path):
    for step in (30, 70):
        (tmp_path / f"checkpoint-{step}").mkdir()
    trained(blow_up(bench(tmp_path, guard := Guard("stop")).supervised(), 60))
    assert guard.last_good_checkpoint is None and names(tmp_path) == ["checkpoint-30", "checkpoint-70"]


def test_few_checkpoints_are_spared_and_none_at_a_good_end(tmp_path):
    class Counter(TrainerCallback):
        most = 0

        def on_step_begin(self, *_, **__):
            self.most = max(self.most, len(names(tmp_path)))

    trained(
        bench(
            tmp_path, Guard("stop"), counter := Counter(), **saving(10, save_total_limit=1, max_steps=250)
        ).supervised()
    )
    assert counter.most == 4 and names(tmp_path) == ["checkpoint-250"]


def test_a_stretch_of_skips_reads_the_same_from_the_console(tmp_path, capsys):
    trained(benches.with_nan(bench(tmp_path, Guard("recover"), max_steps=20).supervised(), range(10, 16)))
    (tmp_path / "log").write_text("{'loss': 1.0, 'step': 20}\n" + capsys.readouterr().err)
    skips = [event for event in runlore.explain(tmp_path / "log").events if event.kind == "guard-skip"]
    assert [(event.step, event.count) for event in skips] == [(15, 6)]


def test_bad_arguments_are_named():
    assert isinstance(Guard(), TrainerCallback)
    for arguments, cause in [
        ({"mode": "fix"}, "mode must be"),
        ({"max_tries": -1}, "max_tries"),
        ({"ignore": ["x"]}, "no rule"),
    ]:
        with pytest.raises(runlore.RunloreError, match=cause):
            Guard(**arguments)
