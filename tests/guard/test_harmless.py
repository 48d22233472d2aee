"""A guard must not spoil what the Trainer does around the steps."""

import fnmatch
from types import SimpleNamespace

import pytest
import torch
from guarded_runs import actions, bench, blow_up, names, saving, trained
from transformers import TrainerCallback

import runlore
from runlore.guard import Guard, callback
from runlore.guard.snapshots import Snapshots

from lab import benches


def with_scaler(trainer):
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    trainer.accelerator.unscale_gradients = lambda *_: scaler.unscale_(trainer.optimizer.optimizer)
    return trainer


def test_nothing_of_the_guards_is_pushed_to_the_hub(tmp_path):
    class Lister(TrainerCallback):
        def on_step_begin(self, *_, **__):
            seen.update(names(tmp_path))

    seen, guard = set(), Guard("recover", snapshot_memory=0)
    trained(blow_up(bench(tmp_path, guard, Lister(), **saving(61, max_steps=70)).supervised(), 61))
    own = [name for name in seen if not name.startswith("checkpoint-")]
    assert len(own) == 2 and fnmatch.filter(own, "_*") == own


@pytest.mark.parametrize("name", ["ruined-checkpoint-60", "_ruined-checkpoint-60"])
def test_a_checkpoint_set_aside_under_either_name_is_no_run_of_its_own(tmp_path, name):
    trained(bench(tmp_path, **saving(5, max_steps=10)).supervised())
    (tmp_path / "checkpoint-10").rename(tmp_path / name)
    assert runlore.load(tmp_path).checkpoints == (5,)


@pytest.mark.parametrize("mode", ["warn", "stop", "recover"])
def test_a_nan_batch_that_the_scaler_skips_ruins_nothing(tmp_path, mode, capsys):
    trainer = with_scaler(bench(tmp_path, guard := Guard(mode), max_steps=30).supervised())
    trained(benches.with_nan(trainer, range(10, 11)))
    assert actions(trainer) == [("skip", 10)] and trainer.state.global_step == 30
    assert [finding.rule for finding in guard.findings] == ["non-finite-values"]
    assert "ruin" not in capsys.readouterr().err


def test_nan_batches_without_end_are_a_fault_under_a_scaler_too(tmp_path):
    trainer = with_scaler(bench(tmp_path, guard := Guard("stop"), max_steps=30).supervised())
    assert trained(benches.with_nan(trainer, range(10, 99))).state.global_step < 15 and guard.stopped


class Projector:
    """As GaLore and APOLLO keep one in the optimiser's state."""

    def __init__(self):
        self.matrix = torch.ones(2)


@pytest.mark.parametrize("memory", [1 << 30, 0])
def test_objects_in_the_optimisers_state_are_restored(tmp_path, memory):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight]["projector"] = Projector()
    (snapshots := Snapshots(model, optimizer, memory, tmp_path, 1)).take(0)
    optimizer.state[model.weight]["projector"].matrix *= 2
    snapshots.restore(0)
    assert optimizer.state[model.weight]["projector"].matrix.tolist() == [1, 1]


def test_the_saved_arguments_have_the_users_own_limit(tmp_path):
    trained(bench(tmp_path, Guard("stop"), **saving(5, save_total_limit=1, max_steps=10)).supervised())
    assert torch.load(tmp_path / "checkpoint-10/training_args.bin", weights_only=False).save_total_limit == 1


def test_the_first_process_of_another_node_rotates_its_own_checkpoints(tmp_path, monkeypatch):
    class OtherNode(callback.Ranks):
        """The leader, on its own node, finds every step sound."""

        def __init__(self, device):
            super().__init__(device)
            self.is_leader = False

        def leaders_order(self, order, failed):
            return callback.Order()

        def sums(self, *values):
            return [True] if len(values) == 1 else list(values)

    monkeypatch.setattr(callback, "Ranks", OtherNode)
    arguments = saving(5, save_total_limit=1, max_steps=30, save_on_each_node=True)
    trained(bench(tmp_path, Guard("stop"), **arguments).supervised())
    assert names(tmp_path) == ["checkpoint-30"]


def test_a_trial_of_a_search_keeps_to_its_folder(tmp_path):
    trainer = blow_up(bench(tmp_path, guard := Guard("stop"), **saving()).supervised(), 50)
    # What `hyperparameter_search` leaves on the Trainer, without a search library.
    trainer._hp_search_setup = lambda _: setattr(trainer, "_trial", SimpleNamespace(number=3))
    trainer._get_output_dir = lambda trial: str(tmp_path / "run-3")
    trained(trainer)
    assert guard.last_good_checkpoint == tmp_path / "run-3/checkpoint-40"
    assert [path.name for path in tmp_path.iterdir()] == ["run-3"]


def test_a_metric_that_is_a_dict_does_not_switch_it_off(tmp_path):
    trainer = bench(tmp_path, Guard("recover"), max_steps=20).supervised()
    trainer._stored_metrics = {"train": {"a": {"values": [1.0], "reduction": "mean"}, "b": {"x": 1}}}
    assert actions(trained(benches.with_nan(trainer, range(10, 11)))) == [("skip", 10)]
