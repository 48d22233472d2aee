"""One run that overfits, saved as people save it."""

import json

import pandas
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import runlore
from runlore import RunloreError
from runlore.cli import main
from runlore.readers import limits

from logs import alarms, explain, load
from printed_logs import ENGINES, LOOPS, each

LOSS = [round(2 * 0.8**n, 4) for n in range(1, 21)]
HELD_OUT = [round(1 + (n - 6) ** 2 / 150, 4) for n in range(1, 21)]
FRAME = pandas.DataFrame({"step": range(10, 210, 10), "loss": LOSS, "val_loss": HELD_OUT})


def csv(frame=FRAME, **renames):
    return frame.rename(columns=renames).to_csv(index=False)


SAVED = {
    **{name: csv(val_loss=name) for name in ("valid/loss", "Loss/validation", "dev_loss", "Evaluation Loss")},
    "trainLoss": csv(loss="trainLoss"),
    "a constant split": csv(FRAME.assign(subset="dev")),
    "a date": csv(FRAME.assign(day="29.12.2026")[["day", *FRAME]]),
    "a version": csv(FRAME.assign(transformers="4.57.1")),
    "a row of means": csv() + "Mean,0.4,1.4\n",
    "a footer": csv() + "\nExported on 29.12.2026, by the tracker\n",
    "a stray line": csv().replace("\n100,", "\nWARNING low on disk\n100,"),
    ("a chart of a run with = in its name"): csv(
        step="train/global_step", loss="lr=1e-4 - train/loss", val_loss="lr=1e-4 - eval/loss"
    ),
    "markdown": "".join(f"| {line.replace(',', ' | ')} |\n" for line in csv().splitlines()).replace(
        "|\n", "|\n|--|--|--|\n", 1
    ),
    "printed by pandas": FRAME.to_string(),
    **{
        f"json {orient}": FRAME.to_json(orient=orient)
        for orient in ("columns", "records", "split", "index", "table")
    },
    "a history": json.dumps({"loss": LOSS, "val_loss": HELD_OUT}, indent=2),
    "a history in a fence": f"```json\n{json.dumps({'loss': LOSS, 'val_loss': HELD_OUT})[:-1]},}}\n```\n",
    "full-width digits": csv().replace("1.6", "\uff11\uff0e\uff16"),
    "a printed history": str({"loss": LOSS, "val_loss": HELD_OUT}),
    "a history by split": json.dumps({"train": {"loss": LOSS}, "val": {"loss": HELD_OUT}}),
    "rows by split": "".join(
        json.dumps({"step": s, "train": {"loss": a}, "val": {"loss": b}}) + "\n"
        for s, a, b in FRAME.values.tolist()
    ),
    "a legacy code page": csv(FRAME.assign(note="d\u00e9j\u00e0")).encode("cp1252"),
    "utf-32": csv().encode("utf-32"),
}


@pytest.mark.parametrize("how", SAVED)
def test_it_is_the_same_run(how):
    report = explain(SAVED[how])
    assert [report.run.signal(role).values.tolist() for role in ("loss", "eval_loss")] == [LOSS, HELD_OUT]
    assert alarms(report) == {"overfitting"}


def test_a_history_in_memory():
    assert alarms(runlore.explain({"loss": LOSS, "val_loss": HELD_OUT})) == {"overfitting"}


def test_a_single_column():
    report = explain(FRAME[["loss"]].to_csv(index=False))
    assert (report.run["loss"].values.tolist(), report.outcome) == (LOSS, "healthy")


def test_a_nested_accuracy():
    rows = [{"step": step, "loss": 1 / step, "val_accuracy": {"accuracy": step / 10}} for step in (1, 2, 3)]
    assert load("".join(json.dumps(row) + "\n" for row in rows)).signal("score").values.tolist() == [
        0.1,
        0.2,
        0.3,
    ]


def test_lists_of_different_lengths_are_ambiguous():
    with pytest.raises(RunloreError, match="20 of loss, 5 of val_loss"):
        load(json.dumps({"loss": LOSS, "val_loss": HELD_OUT[:5]}))


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_a_curve_from_tensorboards_page_has_its_name_from_the_file_or_the_user(tmp_path, suffix):
    points = [[1.7e9 + step, step, loss] for step, loss in enumerate(LOSS, 1)]
    table = pandas.DataFrame(points, columns=["Wall time", "Step", "Value"]).to_csv(index=False)
    for name in ("run-a-tag-train_loss", "run-a"):
        (tmp_path / f"{name}.{suffix}").write_text(table if suffix == "csv" else json.dumps(points))
    assert runlore.load(tmp_path / f"run-a-tag-train_loss.{suffix}")["loss"].values.tolist() == LOSS
    assert (
        runlore.load(tmp_path / f"run-a.{suffix}", metrics={"Value": "loss"})["loss"].values.tolist() == LOSS
    )
    with pytest.raises(RunloreError, match="--metric Value=loss"):
        runlore.load(tmp_path / f"run-a.{suffix}")


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_VALUES", 50)
    with pytest.raises(RunloreError, match="or 50 values"):
        load(csv())


@pytest.fixture
def sweep(tmp_path):
    for place, name in enumerate(("train", "train2")):
        (folder := tmp_path / "runs" / "detect" / name).mkdir(parents=True)
        (folder / "results.csv").write_text(
            ENGINES["ultralytics"][0].replace(",  0,  0.1,", f",  {place},  0.1,")
        )
        (folder / "args.yaml").write_text("task: detect\nepochs: 30\n")
        (folder / "notes.txt").write_text("Nothing to see.\n")
    return tmp_path / "runs"


def test_a_folder_works_as_its_log_does(sweep):
    report = runlore.explain(sweep / "detect" / "train")
    assert (report.run.source.engine, report.progress.status, report.next) == (
        "ultralytics",
        "unfinished",
        "resume",
    )
    with pytest.raises(RunloreError, match="it holds 2 runs"):
        runlore.load(sweep)


def test_other_engines_runs_are_compared_and_scanned(sweep, tmp_path):
    ranking = json.loads(CliRunner().invoke(main, ["compare", str(sweep), "--format", "json"]).stdout)
    assert [run["path"].rpartition("/")[2] for run in ranking["runs"]] == ["train", "train2"]
    assert (ranking["at_step"], ranking["step_unit"]) == (10, "epoch")
    for unchanged in (0, 2):
        result = CliRunner().invoke(
            main, ["scan", str(sweep), "-o", str(tmp_path / "t.parquet"), "--workers", "1"]
        )
        assert pq.read_table(tmp_path / "t.parquet")["outcome"].to_pylist() == ["healthy"] * 2, (
            unchanged,
            result.output,
        )


def test_compares_metric_ranks_or_gives_a_role(tmp_path):
    for name, log in (("a", each("step {s} xent: {l} q: {a}")), ("b", each("step {s} xent: {v} q: {p}"))):
        (tmp_path / f"{name}.log").write_text(log)
    asked = ["compare", str(tmp_path), "--format", "json", "--metric", "xent=loss"]
    for more, best in (([], "a.log"), (["--metric", "q", "--best", "max"], "b.log")):
        assert json.loads(CliRunner().invoke(main, asked + more).stdout)["runs"][0]["path"].endswith(best)


def test_a_page_is_written_of_any_log_or_crash(tmp_path):
    for log in (LOOPS["commas"], "RuntimeError: CUDA out of memory.\n"):
        (tmp_path / "job.log").write_text(log)
        result = CliRunner().invoke(
            main, ["report", str(tmp_path / "job.log"), "-o", str(tmp_path / "a.html")]
        )
        assert result.exit_code == 0 and explain(log).verdict in (tmp_path / "a.html").read_text()


def test_an_engines_header_in_another_case_and_a_part_that_is_missing():
    header, first, rest = ENGINES["ultralytics"][0].split("\n", 2)
    clean, run = (
        load(ENGINES["ultralytics"][0]),
        load(f"{header.upper()}\n{first.replace(',  0,', ',,', 1)}\n{rest}"),
    )
    assert run.roles.keys() == clean.roles.keys()
    assert run["loss"].values.tolist() == clean["loss"].values[1:].tolist()
