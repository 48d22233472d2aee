"""trainer_state.json, in every form that people have it."""

import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runlore import RunloreError
from runlore.readers import decode, sources, trainer_state, trees

from logs import as_text, closed, explain, load, make_state, outcome_of_damage

STATE = closed(make_state(40, evaluations={"eval_loss": 1.25}, eval_every=20))
TEXT = as_text(STATE)


def each_line(template):
    return "".join(template.format(line.strip()) + "\n" for line in TEXT.splitlines())


def columns(run):
    return {name: (series.steps.tolist(), series.values.tolist()) for name, series in run.metrics.items()}


@pytest.mark.parametrize(
    ("content", "repairs"),
    [
        (TEXT.replace("\n", "\r\n"), ()),
        (json.dumps(STATE), ()),
        (each_line("| {} |") + "|\n|", ("table-pipes",)),
        (each_line("| {} | |").replace("\n", "\n| --- | --- |\n", 1), ("table-pipes",)),
        (each_line("> {}"), ("quoted-lines",)),
        (f"```json\n{TEXT}```\n", ("surrounding-text",)),
        (f'I set {{"lr": 1}} and got this:\n\n{TEXT}\nAny idea? {{thanks}}', ("surrounding-text",)),
        (TEXT.encode("utf-8-sig"), ("byte-order-mark",)),
        (TEXT.encode("utf-16"), ("utf-16",)),
        (TEXT.encode("utf-16-be"), ("utf-16",)),
        (gzip.compress(TEXT.encode("utf-16")), ("gzip", "utf-16")),
        (gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()), ("gzip",)),
        (TEXT.replace('":', "\u201d:").replace('"', "\u201c"), ("curly-quotes",)),
        (TEXT + "\0" * 99, ("zero-filled",)),
        (TEXT.replace("    }\n  ],", "    },\n  ],"), ("stray-commas",)),
        (TEXT.replace("    },\n", "    },\n    ...\n", 1), ("abridged",)),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
def test_every_form_gives_the_same_run(content, repairs):
    run, clean = load(content), load(TEXT)
    assert (columns(run), run.state, run.summaries) == (columns(clean), clean.state, clean.summaries)
    assert run.source.repairs == repairs


def test_the_history_alone():
    run = load(STATE["log_history"])
    assert columns(run) == columns(load(TEXT))
    assert run.source.repairs == ("history-only",)


@pytest.mark.parametrize("filler", ["", "\0" * 50, "\n```\n"])
def test_no_cut_leaves_a_half_read_number(filler):
    state = make_state(300, every=100)
    text = as_text(state)
    whole = load(text)
    for end in range(text.index("[") + 1, len(text) - 2):
        run = load(text[:end] + filler)
        assert "truncated" in run.source.repairs
        assert len(run["loss"]) == min(3, text[text.index("[") : end].count("}"))
        for name, (steps, numbers) in columns(run).items():
            assert (steps, numbers) == tuple(part[: len(steps)] for part in columns(whole)[name])
        assert run.state.max_steps in (None, 300)


def test_odd_values_and_rows():
    run = load("""{"global_step": 0, "log_history": [
        {"step": 1, "loss": NaN, "grad_norm": -Infinity, "note": "text", "kl": null, "table": [1, 2], "one":
        [3]}, {"step": 1, "timer": 2}, 7, {"step": 2, "loss": "0.5", "grad_norm": "NaN", "nested": {"a": 1}},
        {"step": 2, "eval_a_loss": 1, "eval_a_runtime": 1}, {"step": 2, "eval_b_loss": 2, "eval_b_runtime":
        1}]}""")
    assert set(run.metrics) == {
        "loss",
        "grad_norm",
        "one",
        "timer",
        "eval_a_loss",
        "eval_b_loss",
        "eval_a_runtime",
        "eval_b_runtime",
    }
    np.testing.assert_equal(run["loss"].values, [math.nan, 0.5])
    np.testing.assert_equal(run["grad_norm"].values, [-math.inf, math.nan])
    assert (run.last_step, run.source.repairs) == (2, ("stray-entries",))


def test_an_empty_history_is_a_run_with_nothing_to_judge():
    report = explain({"log_history": [], "max_steps": 3, "global_step": 3})
    assert (report.run.records, report.findings) == (0, ())
    assert report.outcome == "unclear"


def test_rows_that_all_have_step_zero_are_numbered():
    run = load({"log_history": [{"step": 0, "loss": value} for value in (3, 2, 1)]})
    assert (run.has_steps, run["loss"].steps.tolist()) == (False, [1, 2, 3])


@pytest.mark.parametrize("extra", [None, "}, {", [{"a": 1}, {"b": 2}]])
def test_slices_give_what_one_parse_gives(monkeypatch, extra):
    text = as_text(make_state(evaluations={"eval_loss": 1.0}, metrics={"extra": extra}))
    whole = columns(load(text))
    monkeypatch.setattr(trainer_state, "_SLICE", 700)
    assert columns(load(text)) == whole
    assert load(text[: len(text) // 2])["loss"].values.tolist()[:50] == whole["loss"][1][:50]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (" \n", "empty"),
        ("\0" * 500, "zero bytes"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 5\n", "LFS pointer"),
        ('{"architectures": ["BertModel"], "model_type": "bert"}', "model config"),
        ("<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
        ('<!DOCTYPE html><html><pre>{"log_history": [{"step": 1, "loss": 1}]}</pre>', "web page"),
        ('{"a": 1}', "without a log_history"),
        ('{"log_history": 5}', "not a list"),
        (b"PK\x03\x04rest", "zip"),
        (b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03garbage!!", "gzip"),
        ("hello", "no log_history"),
        (TEXT[:40], "cut before its first row"),
        (TEXT.replace('"loss": ', '"loss" ', 1), "damaged at line 13"),
        (TEXT + TEXT, "one log at a time"),
        ('{"log_history": [{"step": -1, "loss": 1}]}', "no step count"),
        ("[" * 100_000, "nested deeper"),
        ('{"log_history": [{"a": ' + "[" * 150 + "]" * 150 + "}]}", "nested deeper"),
        ('{"log_history": [{"a": ' + "[" * 100_000, "nested deeper"),
        (json.dumps({"log_history": [{f"m{n}": 1 for n in range(20_001)}]}), "metric names"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_log_is_named_in_one_line(content, cause):
    with pytest.raises(RunloreError, match=cause) as raised:
        load(content)
    assert "\n" not in str(raised.value)


def test_size_limits(monkeypatch):
    monkeypatch.setattr(decode, "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(RunloreError, match="unpacks to more"):
        load(gzip.compress(TEXT.encode()))
    monkeypatch.setattr(trees, "MAX_BYTES", 1000)
    with pytest.raises(RunloreError, match="larger than the limit"):
        load(TEXT)


@given(
    st.lists(
        st.tuples(
            st.integers(0, len(TEXT)),
            st.integers(0, 30),
            st.sampled_from([b"", b"\0", b"\xff", b"}", b"[", b'"', b"-", b"e99", b"null", b"9" * 30]),
        ),
        max_size=4,
    )
)
def test_damage_gives_a_report_or_a_clear_error(edits):
    assert outcome_of_damage(TEXT.encode(), edits)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda text: text,
        lambda text: text[:-5000],
        lambda text: text[:3000] + "\0" * 9 + text[3000:],
        lambda text: text[:-3000] + "\0" * 3000,
        lambda text: text.replace('"step": 200', '"step": 200 oops'),
        lambda text: text.replace('"max_steps"', '"\u00e9": 1, "max_steps"'),
    ],
)
def test_a_long_state_is_streamed_to_the_same_result(monkeypatch, spoil):
    def outcome():
        try:
            report = explain(spoil(as_text(closed(make_state(every=1))))).to_dict()
        except RunloreError as error:
            return str(error).partition(": ")[2]
        return report | {"source": report["source"]["repairs"]}

    whole = outcome()
    monkeypatch.setattr(sources, "_LONG_FILE", 0)
    monkeypatch.setattr(trainer_state, "_SLICE", 1024)
    assert outcome() == whole
