"""The guards of a hand-written loop and of Lightning."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import runlore
from runlore.guard import LightningGuard, LoopGuard
from runlore.live.monitor import Monitor

from lab import loops

pytestmark = pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|many workers|LeafSpec)")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def guarded(mode, **options):
    return partial(LoopGuard, mode=mode, max_steps=loops.STEPS, **options)


def are_same(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def is_near(model, clean):
    return loops.held_out_loss(model) < 1.1 * loops.held_out_loss(clean)


def events(guard):
    return [(event.kind, event.step) for event in runlore.explain(guard.log_file).events]


@pytest.fixture(scope="module")
def clean():
    return loops.loop(None)[0]


@pytest.mark.parametrize("mode", ["warn", "stop", "recover"])
def test_a_healthy_loop_is_left_as_it_is_and_its_log_is_explained(clean, mode):
    model, guard = loops.loop(guarded(mode))
    guard.evaluated(val_loss=0.5)
    guard.close()
    report = runlore.explain("runlore_logs")
    assert are_same(model, clean) and not guard.findings
    assert (report.outcome, report.next, len(report.run["loss"])) == ("healthy", "done", loops.STEPS)
    assert report.run["eval_loss"].values.tolist() == [0.5]


@pytest.mark.parametrize("parts", [1, 2])
def test_a_nan_batch_is_skipped_with_its_statistics(clean, parts):
    assert not is_near(loops.loop(None, nan_row=7)[0], clean)
    model, guard = loops.loop(guarded("recover"), nan_row=7, parts=parts)
    [finding] = guard.findings
    assert is_near(model, clean) and model[1].num_batches_tracked == (loops.STEPS - 1) * parts
    # Batch normalisation spreads a NaN over its whole batch.
    assert 7 in finding.evidence["rows"] and len(finding.evidence["rows"]) == loops.BATCH // parts
    assert runlore.explain(guard.log_file).outcome == "healthy"


def test_the_one_guilty_row_is_named():
    def without_normalisation(model):
        return model[:1] + model[2:]

    [finding] = loops.loop(guarded("recover"), nan_row=7, prepare=without_normalisation)[1].findings
    assert finding.evidence["rows"] == [7] and "not finite for row 7 of" in finding.message


@pytest.mark.parametrize("memory", [1 << 30, 0])
def test_a_blow_up_is_rolled_back(clean, memory, tmp_path):
    assert not is_near(loops.loop(None, jolts=[150])[0], clean)
    model, guard = loops.loop(guarded("recover", snapshot_memory=memory), jolts=[150])
    guard.close()
    assert is_near(model, clean) and [kind for kind, _ in events(guard)].count("guard-rollback") == 1
    assert runlore.explain(guard.log_file).outcome == "healthy"
    assert len(list((tmp_path / "runlore_logs").iterdir())) == 1


def test_a_recurrence_lowers_the_rate_whatever_the_scheduler():
    rates = []

    def listening(model, optimizer):
        guard = guarded("recover")(model, optimizer)
        optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
        return guard

    loops.loop(listening, jolts=[80, 120])
    assert rates[0] == 0.02 and rates[-1] == pytest.approx(0.5 * 0.02 / loops.STEPS)


def test_stop_ends_the_loop_with_sound_weights():
    model, guard = loops.loop(guarded("stop"), nan_row=7)
    assert guard.stopped and not guard.check(1.0)
    assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
    assert runlore.explain(guard.log_file).outcome == "faulty"


def test_warn_changes_nothing_in_a_bad_run():
    model, guard = loops.loop(guarded("warn"), jolts=[100])
    assert are_same(model, loops.loop(None, jolts=[100])[0])
    assert "divergence" in {finding.rule for finding in guard.findings}


def test_under_a_scaler_the_norm_is_unscaled_and_faults_are_mended(clean):
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    model, guard = loops.loop(guarded("recover", scaler=scaler), scaler=scaler, nan_row=7, jolts=[150])
    assert is_near(model, clean) and scaler.get_scale() == 512
    plain = loops.loop(guarded("warn"))[1]
    first, usual = (runlore.load(one.log_file)["grad_norm"].values[0] for one in (guard, plain))
    assert first == pytest.approx(usual)


def test_a_bug_in_the_guard_does_not_end_the_loop(clean, monkeypatch, capsys):
    monkeypatch.setattr(Monitor, "survey", lambda *_, **__: 1 / 0)
    assert are_same(loops.loop(guarded("recover"))[0], clean)
    assert capsys.readouterr().err.count("runlore guard failed") == 1


def test_bad_arguments_are_named(tmp_path):
    model = loops.new_model()
    with pytest.raises(runlore.RunloreError, match="module and then its optimiser"):
        LoopGuard(optimizer := torch.optim.SGD(model.parameters()), model)
    (tmp_path / "file").touch()
    with pytest.raises(runlore.RunloreError, match="another file as log"):
        LoopGuard(model, optimizer, log=tmp_path / "file/log")


def test_a_loop_needs_neither_transformers_nor_lightning():
    code = (
        "import sys; from runlore.guard import LoopGuard; print({'transformers', 'pytorch_lightning'} & "
        "{*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0}])
def test_a_healthy_fit_is_left_as_it_is(tmp_path, options):
    model, _ = loops.lightning(tmp_path, guard := LightningGuard("recover"), **options)
    assert are_same(model, loops.lightning(tmp_path, None, **options)[0]) and not guard.findings
    report = runlore.explain(guard.log_file)
    assert (report.outcome, report.next, len(report.run["eval_loss"])) == ("healthy", "done", 4)
    assert report.run["loss"].values[0] == pytest.approx(1.4, abs=0.3)


@pytest.mark.parametrize("fault", [{"nan_row": 3000}, {"jolts": [150]}])
def test_a_fit_recovers(tmp_path, clean, fault):
    assert not is_near(loops.lightning(tmp_path, None, **fault)[0], clean)
    assert is_near(loops.lightning(tmp_path, guard := LightningGuard("recover"), **fault)[0], clean)
    assert guard.findings and not guard.stopped


def test_a_fit_is_ended(tmp_path):
    _, trainer = loops.lightning(tmp_path, guard := LightningGuard("stop"), nan_row=3000)
    assert guard.stopped and trainer.global_step == 3000 // loops.BATCH + 1


def test_a_stop_leaves_the_last_good_checkpoint(tmp_path, clean):
    options = {"enable_checkpointing": True, "jolts": [140]}
    _, trainer = loops.lightning(tmp_path, guard := LightningGuard("stop"), **options)
    saved = torch.load(trainer.checkpoint_callback.best_model_path, weights_only=False)
    assert guard.stopped and saved["global_step"] == 100


def test_the_report_names_the_row_too():
    _, guard = loops.loop(guarded("stop"), nan_row=7, prepare=lambda model: model[:1] + model[2:])
    report = runlore.explain(guard.log_file)
    assert "row 7 of" in report.faults[0].message and "mend or drop" in report.faults[0].advice
    assert "row 7 of" in " ".join(report.story) and "a live job" not in " ".join(report.story)
