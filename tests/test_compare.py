"""`runlore compare`."""

import json

import pytest
from click.testing import CliRunner

from runlore.cli import main

from logs import after, as_text, cosine, descent, dpo_state, grpo_sweep, make_state, noisy, save


def compare(*arguments, form="json", status=0):
    result = CliRunner().invoke(
        main, ["compare", *map(str, arguments), "--format", form], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if form == "json" and not status else " ".join(result.output.split())


def labels(comparison, part="runs"):
    return [run["label"] for run in comparison[part]]


def run(loss=descent, seed=0, rate=1e-4, **arguments):
    return make_state(
        metrics={"loss": noisy(loss, seed=seed), "learning_rate": lambda s: cosine(s, 400, rate)}, **arguments
    )


def test_a_sweep_with_a_collapse(tmp_path):
    grpo_sweep(tmp_path)
    comparison = compare(tmp_path)
    assert (len(comparison["runs"]), comparison["metric"], comparison["at_step"]) == (20, "reward", 400)
    last = comparison["runs"][-1]
    assert last["path"] == str(tmp_path / "run-7") and "reward-collapse" in last["findings"]
    assert not any(run["findings"] for run in comparison["runs"][:-1])
    assert comparison["differing_settings"] == ["learning_rate"] and comparison["goes_with_better"][0][
        "best"
    ] == [4e-6]
    for form in ("text", "markdown"):
        assert "Went wrong: run-7 (reward-collapse)" in compare(tmp_path, form=form)
    assert compare(*tmp_path.glob("*/checkpoint-*"))["runs"][-1]["value"] == last["value"]
    assert len(compare(*tmp_path.glob("*/checkpoint-*"))["runs"]) == 20


def test_runs_are_ranked_at_a_step_that_all_reached(tmp_path):
    save(tmp_path / "long", run())
    save(tmp_path / "short", run(lambda step: 0.95 * descent(step), until=100))
    comparison = compare(tmp_path)
    assert (labels(comparison), comparison["at_step"]) == (["short", "long"], 100)
    assert comparison["runs"][1]["value"] == pytest.approx(descent(96), rel=0.02)
    assert labels(compare(tmp_path, "--at-step", 200), "not_compared") == ["short"]


def test_noise_is_told_from_a_gap(tmp_path):
    save(tmp_path / "a", run(seed=1))
    save(tmp_path / "b", run(seed=2))
    save(tmp_path / "c", run(after(250, lambda step: 1.2 * descent(step), descent), seed=3))
    _, second, third = compare(tmp_path)["runs"]
    assert second["within_noise_of_best"] and second["parts_from_best_at"] is None
    assert third["within_noise_of_previous"] is False and abs(third["parts_from_best_at"] - 250) < 15


def test_a_loss_of_zero_that_stands_for_nan_does_not_win(tmp_path):
    save(
        tmp_path / "dead",
        make_state(metrics={"loss": after(200, 0.0, descent), "grad_norm": after(200, float("nan"), 1.0)}),
    )
    save(tmp_path / "sound", run())
    assert [(run["label"], run["value"] == "NaN") for run in compare(tmp_path)["runs"]] == [
        ("sound", False),
        ("dead", True),
    ]


def test_nothing_is_dropped(tmp_path):
    for name, state in {
        "a": run(),
        "b": run(seed=1),
        "c": run(seed=2),
        "died": run(until=4),
        "pairs": dpo_state(),
    }.items():
        save(tmp_path / name, state)
    save(tmp_path / "broken\x1b[31m", "[1, 2")
    comparison = compare(tmp_path, tmp_path / "missing")
    assert labels(comparison, "not_compared") == ["died", "pairs"] and len(comparison["unreadable"]) == 2
    assert comparison["not_compared"][1]["why"] == "its objective is dpo, not supervised"
    assert "broken\\x1b[31m" in compare(tmp_path, form="text")
    assert "cannot be compared" in compare(tmp_path / "a", tmp_path / "pairs", form="text")
    assert "no such file" in compare(tmp_path / "missing", status=2)


def test_the_metric_can_be_chosen(tmp_path):
    for name, score in (("low", 0.2), ("high", 0.4)):
        (tmp_path / f"{name}.json").write_text(
            as_text(make_state(evaluations={"eval_loss": 1 + score, "eval_f1": score, "eval_x": score}))
        )
    assert compare(tmp_path)["metric"] == "eval_loss" and labels(compare(tmp_path))[0] == "low.json"
    assert labels(compare(tmp_path, "--metric", "eval_f1"))[0] == "high.json"
    assert "--best min or --best max" in compare(tmp_path, "--metric", "eval_x", status=2)
    assert labels(compare(tmp_path, "--metric", "eval_x", "--best", "min"))[0] == "low.json"
    assert "Did you mean eval_f1" in compare(tmp_path, "--metric", "eval_f2", status=2)


def test_a_trend_is_told_and_chance_is_not(tmp_path):
    for place in range(8):
        save(
            tmp_path / "trend" / str(place),
            run(lambda s, p=place: descent(s) - p / 20, place, (place + 1) * 1e-5),
        )
        save(tmp_path / "chance" / str(place), run(seed=place, rate=(place + 1) * 1e-5))
    assert "A higher learning_rate goes with better results." in compare(tmp_path / "trend", form="text")
    assert not compare(tmp_path / "chance")["goes_with_better"]


def test_runs_with_only_a_console_log_or_no_log_are_there_too(tmp_path):
    save(tmp_path / "a", state := run())
    (tmp_path / "crashed").mkdir()
    (tmp_path / "crashed" / "train.log").write_text(
        "".join(f"{{'loss': {3 / s}, 'step': {s}}}\n" for s in range(1, 99))
    )
    (tmp_path / "bare" / "checkpoint-10").mkdir(parents=True)
    (tmp_path / "copy-of-a.json").write_text(as_text(state))
    (tmp_path / "notes.txt").write_text("the sweep")
    comparison = compare(tmp_path)
    assert (sorted(labels(comparison)), labels(comparison, "unreadable")) == (["a", "crashed"], ["bare"])
    assert "That is where crashed ends" in compare(tmp_path, form="text")
