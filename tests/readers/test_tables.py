"""Logs as lines of text: CSV, JSON lines and verl's console."""

import json
import re

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import runlore
from runlore import RunloreError

from logs import closed, cosine, descent, explain, load, make_state, outcome_of_damage, values

STATE = closed(make_state(2000, every=50, evaluations={"eval_loss": descent}, eval_every=500))
ROWS, CLEAN = STATE["log_history"], load(STATE)
CSV = pandas.DataFrame(ROWS).to_csv(index=False)
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
VERL = "Total training steps: 80\n" + "".join(
    f"\x1b[36m(TaskRunner pid=7)\x1b[0m step:{step} - actor/pg_loss:0.001 - "
    f"actor/grad_norm:np.float64({1 + step % 3}) - "
    f"actor/lr:0.000 - critic/score/mean:{0.2 + step / 100:.3f} - response_length/mean:{310 + step}.500\n"
    for step in range(1, 41)
)


def with_header(change, text=CSV):
    header, rest = text.split("\n", 1)
    return f"{change(header)}\n{rest}"


def german(text):
    return text.replace(",", ";").replace(".", ",")


SAVED = {
    "pandas": CSV,
    "with its index": pandas.DataFrame(ROWS).to_csv(),
    "semicolons and decimal commas": german(CSV),
    "grouped steps": re.sub(r";([12])(\d00|\d50);", r";\1.\2;", german(CSV)),
    "quoted decimal commas": pandas.DataFrame(ROWS).to_csv(index=False, decimal=","),
    "tabs in utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "title rows": f"My run, of Monday\n\nloss log,,\n{CSV}",
    "a separator line": f"sep=;\r\n{german(CSV)}",
    "capitals": with_header(str.upper),
    "words": with_header(lambda header: header.replace("_", " ").title()),
    "empty rows and spaces": CSV.replace("\n", "\n,,,\n").replace(",", ", "),
    "no last newline": CSV.rstrip(),
    "newest first": pandas.DataFrame(ROWS[::-1]).to_csv(index=False),
    "a repeated header": CSV.replace("\n0.5,", f"\n{CSV.splitlines()[0]}\n0.5,", 1),
    "one value a line": "run_id,key,value,step\n"
    + "".join(f"a,{name},{value},{r['step']}\n" for r in ROWS for name, value in r.items() if name != "step"),
    "in a fence": f"```csv\n{CSV}```\n",
    "json lines": JSONL,
    "json lines in a fence": f"```\n# my run\n{JSONL}```",
    "a list of rows": json.dumps([{f"train/{name}": value for name, value in row.items()} for row in ROWS]),
    "json lines from windows": b"\xef\xbb\xbf" + JSONL.replace("\n", "\r\n\r\n").encode(),
    "a tracker's names": "".join(
        json.dumps({"_step": place, "train/global_step": row["step"]} | {
            name.replace("eval_", "eval/") if "eval_" in name else f"train/{name}": value
            for name, value in row.items() if name != "step"
        }) + "\n"
        for place, row in enumerate(ROWS)
    ),
}  # fmt: skip


@pytest.mark.parametrize("how", SAVED)
def test_however_it_was_saved_it_is_the_same_run(how):
    run = load(SAVED[how])
    for name in ("loss", "learning_rate", "grad_norm", "eval_loss"):
        assert run[name].steps.tolist() == CLEAN[name].steps.tolist()
        assert run[name].values.tolist() == CLEAN[name].values.tolist()
    assert run.summaries[-1]["train_runtime"] == 100


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step;loss\n1;1,234\n2;1,111\n", "line 2 has 1,234, and no other number"),
        ("step,loss\n1,0,5\n2,0,4\n", "line 2 has 3 cells"),
        ("step,loss\n1,0.5\nTotal,0.5\n2,0.4\n", "line 3 has 'Total' under step"),
        ("step;loss\n1;0.5\n2;0,4\n", "line 3 has '0,4' under loss"),
        ("step;loss\n1;0,5\n2;01.Mai\n", "line 3 has '01.Mai' under loss"),
        ("step,loss,loss\n1,2,3\n", "two columns named 'loss'"),
        ("step,loss\n(count),(nats)\n1,2\n", "line 2 has"),
        ("step,loss\n", "a header, but no loss"),
        ("Wall time,Step,Value\n1,2,3\n", "without its name"),
        ("prompt,answer\nhi,there\n", "no column named loss"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(text, cause):
    with pytest.raises(RunloreError, match=cause):
        load(text)


@pytest.mark.parametrize("text", [CSV, JSONL, VERL])
def test_a_cut_never_gives_part_of_a_step_or_reward(text):
    whole = load(text)
    name = whole.first_of("reward", "loss")
    for end in range(len(text) // 2, len(text) // 2 + 200):
        part = load(text[:end])[name]
        assert part.steps.tolist() == whole[name].steps[: len(part)].tolist()
        assert part.values.tolist() == whole[name].values[: len(part)].tolist()


def test_a_wandb_chart_holds_several_runs_and_counts_calls_not_steps():
    def chart(axis):
        names = [f'"{run} - train/loss{end}"' for run in ("a - 1", "b") for end in ("", "__MIN", "__MAX")]
        return f'"{axis}",{",".join(names)}\n' + "".join(
            f'"{s}","{3 / s}","0","9","","",""\n"{s + 1}",,,,"{4 / s}",0,9\n' for s in (10, 20, 30)
        )

    first, second = (load(chart("train/global_step"), run=number) for number in (1, 2))
    assert (first.source.name, first["loss"].values[0], second["loss"].steps.tolist()) == (
        "a - 1",
        0.3,
        [11, 21, 31],
    )
    assert not load(chart("Step")).has_steps


def factory_rows(steps, **more):
    return "".join(
        json.dumps(
            {
                "current_steps": step,
                "total_steps": 400,
                "loss": descent(step),
                "eval_loss": None,
                "lr": cosine(step, 400),
                "elapsed_time": f"0:{step // 30:02}:{step * 2 % 60:02}",
                **more,
            }
        )
        + "\n"
        for step in steps
    )


def test_llama_factorys_log_with_a_crash_and_a_resume():
    report = explain(factory_rows(range(5, 155, 5))[:-40] + "\n" + factory_rows(range(105, 205, 5)))
    assert (report.progress.status, report.progress.seconds_left) == ("unfinished", 400)
    assert [(event.kind, event.step) for event in report.events] == [("resume", 100)]
    assert "damaged-lines" in report.run.source.repairs and values(report)["learning_rate"] == 1e-4
    assert explain(factory_rows(range(5, 50, 5), accuracy=0.7)).objective == "dpo"
    assert load(factory_rows(range(5, 50, 5)) * 2).source.position == (2, 2)


def test_ms_swifts_closing_history_replaces_its_rounded_rows():
    rounded = [
        {name: round(value, 8) for name, value in row.items() if name != "step"}
        | {
            "global_step/max_steps": f"{row['step']}/2000",
            "elapsed_time": f"{row['step'] // 60}m {row['step'] % 60}s",
        }
        for row in ROWS
    ]
    run = load(
        "".join(json.dumps(row) + "\n" for row in [*rounded, {"global_step": 2000, "log_history": ROWS}])
    )
    assert run["learning_rate"].values.tolist() == CLEAN["learning_rate"].values.tolist()
    assert (run.source.format, run.state.max_steps, run["elapsed_time"].values[0]) == ("jsonl", 2000, 50)


def test_verls_console():
    report = explain(VERL + "torch.OutOfMemoryError: CUDA out of memory\n")
    assert (report.objective, report.progress.planned_steps, report.run["reward"].values[-1]) == (
        "grpo",
        80,
        0.6,
    )
    assert "learning_rate" not in report.run and report.verdict == "Went wrong: gpu-out-of-memory."
    assert explain(VERL.replace(" - actor/lr", " - critic/vf_loss:0.3 - actor/lr")).objective == "ppo"


PATCHES = st.binary(max_size=5) | st.sampled_from(
    [b",", b";", b'"', b"\n", b"nan", b"-1e999", b"{", b"[]", b"step", b"9" * 400]
)


@pytest.mark.parametrize("text", [CSV, german(CSV), SAVED["one value a line"], JSONL, VERL], ids=len)
@given(st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), PATCHES), min_size=1, max_size=6))
def test_damage_never_gives_a_traceback(text, edits):
    assert outcome_of_damage(text.encode(), [(int(share**2 * len(text)), *edit) for share, *edit in edits])


@pytest.mark.parametrize("by", ["loss", "text"])
def test_a_table_that_was_sorted_otherwise(by):
    table = pandas.DataFrame(ROWS[:-1])
    run = load(
        table.assign(text=table["step"].astype(str)).sort_values(by).drop(columns="text").to_csv(index=False)
    )
    assert run["loss"].values.tolist() == CLEAN["loss"].values.tolist() and not run.restarts


@pytest.mark.parametrize(
    "write", [lambda t: t.to_csv(index=False), lambda t: t.to_json(orient="records", lines=True)]
)
def test_runs_and_splits_in_one_table_are_kept_apart(write):
    rows = [
        {"run": run, "split": split, "step": step, "loss": base + extra + 1 / step}
        for step in (1, 2, 4)
        for run, base in (("a", 0), ("b", 10))
        for split, extra in (("train", 0), ("val", 1))
    ]
    run = load(write(pandas.DataFrame(rows)), run=2)
    assert (run.source.name, run["loss"].values.tolist(), run["eval_loss"].values[0]) == (
        "b",
        [11, 10.5, 10.25],
        12,
    )


def test_a_frames_padding_is_no_nan():
    table = pandas.DataFrame(ROWS)
    table.loc[3, "grad_norm"] = float("nan")
    for run in (load(table.to_csv(index=False, na_rep="NaN")), runlore.load(table.to_dict("records"))):
        assert [len(run[name]) for name in ("loss", "grad_norm", "eval_loss")] == [
            40,
            40,
            4,
        ] and run.summaries
