"""Frames, figures, a notebook's cell, `runlore export` and shell completion."""

import csv
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import runlore
from runlore.cli import main

from logs import after, closed, descent, explain, grpo_state, load, make_state, save

STATE = closed(
    make_state(evaluations={"eval_loss": descent}, metrics={"grad_norm": after(400, math.nan, 1.0)})
)


def export(tmp_path, state, name):
    result = CliRunner().invoke(
        main, ["export", str(save(tmp_path / "run", state)), "-o", str(tmp_path / name)]
    )
    assert result.exit_code == 0, result.output
    return tmp_path / name


def test_a_live_state_or_its_history_is_explained():
    from transformers import TrainerState

    fields = {name: value for name, value in STATE.items() if name in TrainerState.__dataclass_fields__}
    rows = [
        row | {"text": "hi", "loss": np.float32(row["loss"])} if "loss" in row else row
        for row in STATE["log_history"]
    ]
    assert runlore.explain(TrainerState(**fields)).progress.planned_steps == 400
    assert len(runlore.explain(rows).run["loss"]) == 200
    with pytest.raises(runlore.RunloreError, match="not a int"):
        runlore.explain(3)


def test_frames_have_a_row_for_each_step_and_tell_missing_from_nan():
    run = load(STATE)
    table, frame = run.to_pandas(), run.to_polars()
    assert table["step"].tolist() == frame["step"].to_list() == list(range(2, 401, 2))
    assert (
        table["eval_loss"].dropna().tolist()
        == frame["eval_loss"].drop_nulls().to_list()
        == run["eval_loss"].values.tolist()
    )
    assert math.isnan(frame["grad_norm"][-1]) and frame["eval_loss"][0] is None


def test_several_rows_at_one_step_are_all_kept():
    rows = [
        {"step": 1, "time": 1.0},
        {"step": 1, "time": 2.0},
        {"step": 1, "loss": 3.0},
        {"step": 2, "loss": 2.0},
    ]
    assert runlore.load(rows).to_polars().rows() == [(1, 1.0, 3.0), (1, 2.0, None), (2, None, 2.0)]


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_an_export_reads_back(tmp_path, name):
    run, back = load(STATE), runlore.load(export(tmp_path, STATE, name))
    for metric in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        assert back[metric].steps.tolist() == run[metric].steps.tolist()
        assert np.array_equal(back[metric].values, run[metric].values, equal_nan=True)


def test_a_clean_state_is_strict_json_that_the_trainer_loads_and_tells_the_same(tmp_path):
    from transformers import TrainerState

    path = export(tmp_path, "Here it is:\n" + json.dumps(STATE, sort_keys=True) + "\nThanks", "clean.json")
    json.loads(path.read_text(), parse_constant=pytest.fail)
    assert len(TrainerState.load_from_json(path).log_history) == len(STATE["log_history"])
    assert runlore.explain(path).to_dict() | {"source": None} == explain(STATE).to_dict() | {"source": None}


def test_parquet(tmp_path):
    table = pq.read_table(export(tmp_path, STATE, "out.parquet"))
    assert (
        table.num_rows == 200 and table["eval_loss"].null_count == 190 and not table["grad_norm"].null_count
    )


def test_no_cell_is_a_formula(tmp_path):
    names = ["=1+1", " @x", "-y", "\t+z", "a;=b"]
    path = export(tmp_path, make_state(4, metrics=dict.fromkeys(names, -math.inf)), "out.csv")
    header, *rows = csv.reader(path.read_text().splitlines())
    assert {"'=1+1", "' @x", "'-y", "\\t+z", "a;=b"} < set(header) and '"a;=b"' in path.read_text()
    assert float(rows[0][header.index("'-y")]) == -math.inf and "-inf" not in path.read_text()


def test_export_spares_its_input(tmp_path):
    before = (log := save(tmp_path, STATE) / "trainer_state.json").read_bytes()
    older = save(tmp_path / "checkpoint-2", make_state(until=2)) / "trainer_state.json"
    for output, cause in (
        (log, "is the log itself"),
        (older, "never replaces"),
        (tmp_path / "x.xlsx", "must end in"),
    ):
        result = CliRunner().invoke(main, ["export", str(tmp_path), "-o", str(output)])
        assert result.exit_code == 2 and cause in result.stderr
    assert log.read_bytes() == before


def test_the_figure_and_the_cell_keep_names_as_text():
    report = explain(grpo_state(metrics={"rewards/<b>$x</b>/mean": 0.0}))
    names = [trace.name for trace in report.figure().data]
    assert {"reward", "recovered schedule", "&lt;b&gt;&#36;x&lt;/b&gt;"} <= set(names)
    assert report.run.figure("kl").data[0].x[:2] == (2, 4)
    cell = report._repr_html_()
    assert "<svg" in cell and "&lt;b&gt;$x&lt;/b&gt; paid exactly 0" in cell and "<b>$x" not in cell
    with pytest.raises(runlore.RunloreError, match="Did you mean reward"):
        report.figure("rewrd")


@pytest.mark.parametrize("command", main.commands)
def test_every_help_has_an_example(command):
    assert "runlore" in CliRunner().invoke(main, [command, "--help"]).stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("comp", ["compare", "completion"]),
        ("rules overf", ["overfitting"]),
        ("my-run --fail-on w", ["warning"]),
    ],
)
def test_completion_in_bash(typed, offered):
    script = (
        f'eval "$(runlore completion bash)"; COMP_WORDS=(runlore {typed}); COMP_CWORD={len(typed.split())}; '
    )
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script + '_runlore_completion runlore; echo "${COMPREPLY[@]}"'],
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == offered, done.stderr
