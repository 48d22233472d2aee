"""Every format beside the trainer state, on files that its real writer made, and on cut and damaged ones."""

import gzip
import math
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runlore
from runlore import RunloreError

from logs import load, outcome_of_damage, values

FILES = {
    "tensorboard": "whole/runs/*/events.out.tfevents.*",
    "wandb": "wandb/offline-run-*/*.wandb",
    "mlflow-files": "mlruns/0/*/metrics/..",
    "mlflow": "mlflow.db",
    "trackio": "trackio/*.db",
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("real_writers.py"), root], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return root


def path_of(written, kind):
    return next(written.glob(FILES[kind])).resolve()


@pytest.mark.parametrize("kind", FILES)
def test_each_tracker_tells_the_states_story(written, kind):
    state, report = (
        runlore.load(written / "whole" / "trainer_state.json"),
        runlore.explain(path_of(written, kind)),
    )
    assert report.run.source.format == kind.removesuffix("-files")
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert report.run[name].steps.tolist() == state[name].steps.tolist()
        assert report.run[name].values == pytest.approx(
            state[name].values, rel=1e-6 if kind == "tensorboard" else 1e-15
        )
    assert (report.outcome, report.progress.status, report.progress.planned_steps) == (
        "healthy",
        "finished",
        60,
    )
    assert (
        values(report).items()
        >= {"lr_scheduler_type": "cosine", "learning_rate": 0.01, "warmup_steps": 6, "seed": 0}.items()
    )
    assert report.recipe["learning_rate"].certainty == "given" and not report.events
    clock = report.run["elapsed_time"].values
    assert len(clock) >= 30 and 0 < clock[-1] - clock[0] < 600


def test_events_are_what_tensorboard_reads(written):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    theirs = EventAccumulator(str(path := path_of(written, "tensorboard"))).Reload().Scalars("train/loss")
    ours = runlore.load(path)
    assert ours["loss"].values.tolist() == [event.value for event in theirs]
    assert np.diff(ours["elapsed_time"].values) == pytest.approx(
        np.diff([event.wall_time for event in theirs])
    )


def test_scalars_held_as_tensors(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for step in range(1, 5):
            writer.add_scalar("Loss/train", 1 / step, step, new_style=True, double_precision=step > 2)
            writer.add_histogram("weights", np.arange(9.0), step)
    assert runlore.load(tmp_path)["loss"].values.tolist() == [1, 0.5, 1 / 3, 0.25]


def test_a_folder_joins_the_states_precision_to_the_events_times_and_last_rows(written):
    report, state = (
        runlore.explain(written / "restarted"),
        runlore.load(written / "restarted" / "checkpoint-40"),
    )
    assert (state.last_step, report.progress.last_step) == (40, 50)
    assert report.run["learning_rate"].values.tolist() == state["learning_rate"].values.tolist()
    assert report.run["loss"].steps.tolist() == list(range(2, 51, 2))
    assert [(event.kind, event.step) for event in report.events] == [("resume", 20)]
    assert report.progress.seconds_left and len(report.run.source.merged) == 1


def test_event_files_of_restarts_are_one_run_and_a_fresh_launch_is_another(written, tmp_path):
    shutil.copytree(written / "restarted" / "runs", tmp_path / "runs")
    for run in map(runlore.load, (tmp_path, tmp_path / "runs")):
        assert run["loss"].steps.tolist() == list(range(2, 51, 2)) and run.restarts == (20,)
    shutil.copytree(written / "whole" / "runs", tmp_path / "runs", dirs_exist_ok=True)
    assert [runlore.load(tmp_path, run=number).last_step for number in (1, 2)] == [60, 50]


def test_another_runs_events_are_not_merged(written, tmp_path):
    shutil.copytree(written / "whole" / "runs", tmp_path / "runs")
    (tmp_path / "trainer_state.json").write_text('{"log_history": [{"loss": 9.0, "step": 2}]}')
    assert runlore.load(tmp_path).last_step == 2


def test_a_store_holds_named_runs_and_is_left_as_it_was(written):
    before = {path: path.stat().st_mtime_ns for path in (written / "trackio").iterdir()}
    path = path_of(written, "trackio")
    assert [runlore.load(path, run=number).source.name for number in (1, 2, 3)] == ["whole", "other", "again"]
    assert {path: path.stat().st_mtime_ns for path in (written / "trackio").iterdir()} == before


def test_rows_that_are_still_in_a_databases_journal_are_read(written, tmp_path):
    path = shutil.copy(path_of(written, "mlflow"), tmp_path)
    with closing(sqlite3.connect(path, isolation_level=None)) as live:
        live.execute("PRAGMA journal_mode = WAL")
        live.execute("UPDATE metrics SET value = 0, is_nan = 1 WHERE key = 'loss' AND step = 60")
        assert math.isnan(runlore.load(path)["loss"].values[-1])


def test_a_database_cannot_make_the_reader_spin(tmp_path):
    with closing(sqlite3.connect(tmp_path / "x.db")) as database:
        database.executescript(
            "CREATE TABLE configs (a); CREATE VIEW metrics AS WITH RECURSIVE n(i) AS "
            "(SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n;"
        )
    with pytest.raises(RunloreError, match="not MLflow's or Trackio's"):
        runlore.load(tmp_path / "x.db")


@pytest.mark.parametrize("kind", ["tensorboard", "wandb"])
def test_a_cut_file_gives_the_rows_before_the_cut(written, kind):
    data = path_of(written, kind).read_bytes()
    whole, lengths = load(data)["loss"].values.tolist(), set()
    for end in range(len(data) - 1, 0, -len(data) // 60):
        for filling in (b"", b"\0" * 50):
            try:
                part = load(data[:end] + filling)["loss"].values.tolist()
            except RunloreError as error:
                assert "no loss" in str(error) or end < 80
                continue
            assert part == whole[: len(part)]
            lengths.add(len(part))
    assert len(lengths) > 10


@pytest.mark.parametrize("kind", ["tensorboard", "wandb"])
def test_a_changed_bit_is_not_misread(written, kind):
    data = bytearray(path_of(written, kind).read_bytes())
    data[data.index(b"train/loss", len(data) // 2) + 14] ^= 1
    with pytest.raises(RunloreError, match="damaged at byte"):
        load(bytes(data))


@pytest.mark.parametrize("kind", ["mlflow", "trackio"])
def test_a_cut_database_is_named_so(written, kind):
    with pytest.raises(RunloreError, match="cut short or damaged"):
        load(path_of(written, kind).read_bytes()[:9000])


def test_a_cut_mlflow_metric_loses_only_its_last_line(written, tmp_path):
    loss = Path(shutil.copytree(path_of(written, "mlflow-files"), tmp_path / "run"), "metrics", "loss")
    loss.write_bytes(loss.read_bytes()[:-2])
    run = runlore.load(tmp_path)
    assert run["loss"].steps[-1] == 58 and run.source.repairs == ("truncated",)


def test_a_store_at_the_top_does_not_hide_the_runs_below(written):
    with pytest.raises(RunloreError, match=r"it holds 7 runs: .*mlflow\.db"):
        runlore.load(written)


def test_lightnings_csv(written):
    report = runlore.explain(written / "lightning_logs")
    assert report.run["loss"].steps[:2].tolist() == [3, 7] and len(report.run["eval_loss"]) == 3
    assert (
        values(report).items()
        >= {"lr_scheduler_type": "linear", "learning_rate": 0.02, "schedule_steps": 120}.items()
    )
    assert "epoch" not in report.run and not report.severity


def test_gzip_around_a_binary_log(written):
    assert len(load(gzip.compress(path_of(written, "tensorboard").read_bytes()))["loss"]) == 30


@pytest.mark.parametrize("kind", ["tensorboard", "wandb", "mlflow", "trackio"])
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=9)), min_size=1, max_size=6))
def test_damage_never_gives_a_traceback(written, kind, edits):
    data = path_of(written, kind).read_bytes()
    # Replacing, not shifting, so that a database's pages stay where its index has them.
    spliced = [(int(share * len(data)), len(patch) if length else 0, patch) for share, length, patch in edits]
    assert outcome_of_damage(data, spliced)
