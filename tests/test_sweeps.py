"""What `compare` says beyond a ranking: repeats, fairness, the suggestion and the gate."""

import json
import math

import numpy as np
import pytest
from click.testing import CliRunner

from runlore.cli import main

import sweeps
from logs import after, closed, cosine, descent, make_state, noisy, save


def compare(*arguments, form="json", status=0):
    result = CliRunner().invoke(
        main, ["compare", *map(str, arguments), "--format", form], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    return (
        json.loads(result.stderr if status == 2 else result.stdout)
        if form == "json"
        else " ".join(result.output.split())
    )


def run(level=1.0, rate=1e-4, seed=0, loss=descent, **arguments):
    metrics = {
        "loss": noisy(lambda s: level * loss(s), seed=seed),
        "learning_rate": lambda s: cosine(s, 400, rate),
    }
    return make_state(metrics=metrics | arguments.pop("metrics", {}), **arguments)


def sweep(folder, rates, best):
    for place, rate in enumerate(rates):
        save(folder / f"{rate:g}", run(1 + 0.06 * math.log(rate / best) ** 2, rate, place))
    return folder


def by_label(comparison, field):
    return {entry["label"]: entry[field] for entry in comparison["runs"]}


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("args.json", '{"seed": SEED}'),
        ("params.json", '{"seed": "SEED"}'),
        ("checkpoint-2/args.json", '{"seed": SEED}'),
        ("runlore.yaml", "recipe:\n  seed: SEED\n"),
        (".hydra/config.yaml", "data_seed: 7\nseed: SEED\n"),
        ("config.json", '{"lr": 1e-4, "seed": SEED}'),
        (None, None),
    ],
)
def test_repeats_form_a_group_wherever_the_seed_is_stated(tmp_path, file, text):
    levels = {1e-4: (1.0, 1.06, 0.95), 2e-4: (1.02, 1.08, 0.99), 4e-4: (1.4, 1.45, 1.36)}
    for rate, own in levels.items():
        for seed, level in enumerate(own, 1):
            fields = {} if file else {"trial_params": {"seed": seed}}
            folder = save(tmp_path / f"{rate}-{'abc'[seed - 1]}", run(level, rate, seed, every=10, **fields))
            if file:
                (folder / file).parent.mkdir(exist_ok=True)
                (folder / file).write_text(text.replace("SEED", str(seed)))
    comparison = compare(tmp_path)
    assert [(sorted(group["seeds"]), group["tied"]) for group in comparison["groups"]] == [
        ([1, 2, 3], tied) for tied in (True, True, False)
    ]
    best = comparison["groups"][0]
    assert best["spread"] / best["mean"] == pytest.approx(np.std(levels[1e-4], ddof=1), abs=0.02)
    assert sum(by_label(comparison, "tied").values()) == 6


def test_a_seed_in_a_console_log_or_a_name(tmp_path):
    for seed in (1, 2):
        rows = "".join(f"step {s} loss {noisy(descent, seed=seed)(s):.4f}\n" for s in range(1, 99))
        (tmp_path / f"job{seed + 70}.log").write_text(f"Seed set to {seed}\n{rows}")
        for model in ("small", "large"):
            save(tmp_path / "named" / f"{model}-seed{seed}", run(1 + (model == "small"), seed=seed))
    assert sorted(compare(*tmp_path.glob("*.log"))["groups"][0]["seeds"]) == [1, 2]
    assert [group["label"] for group in compare(tmp_path / "named")["groups"]] == ["large", "small"]
    assert "large is best over 2 seeds." in compare(tmp_path / "named", form="text")


def test_without_seeds_the_curves_tell_a_tie_and_nothing_is_grouped(tmp_path):
    for name, level in (("a", 1), ("b", 1), ("c", 1.1)):
        save(tmp_path / name, run(level, seed=ord(name)))
    comparison = compare(tmp_path)
    assert by_label(comparison, "tied") == {"a": True, "b": True, "c": False}
    assert (comparison["groups"], comparison["suggestion"]) == ([], None)


@pytest.mark.parametrize(
    ("odd", "caveat"),
    [
        (
            {"evaluations": {"eval_loss": 0.5, "eval_samples_per_second": 100}},
            "other data: 150 rows, not 1,500",
        ),
        ({"metrics": {"num_tokens": lambda step: 400 * step}}, "160,000 tokens by then, not 40,000"),
        ({"epochs": 4}, "another amount of data: 4 epochs by then, not 1"),
    ],
)
def test_an_unfair_match_is_flagged(tmp_path, odd, caveat):
    usual = {"evaluations": {"eval_loss": descent, "eval_samples_per_second": 1000}}
    usual["metrics"] = {"num_tokens": lambda step: 100 * step}
    for name, own in (("a", {}), ("b", {}), ("odd", odd)):
        save(tmp_path / name, run(**usual | own))
    caveats = by_label(compare(tmp_path), "caveats")
    assert caveats["a"] == caveats["b"] == [] and caveat in caveats["odd"][0]
    assert caveat in compare(tmp_path, form="markdown")


@pytest.mark.parametrize(
    ("best", "low", "high"), [(1.7e-4, 1.5e-4, 1.9e-4), (2e-3, 1.3e-3, 3e-3), (2e-6, 1e-6, 4e-6)]
)
def test_the_suggestion_lies_at_the_best_rate_or_past_the_edge(tmp_path, best, low, high):
    advice = compare(sweep(tmp_path, (1e-5, 3e-5, 1e-4, 3e-4, 1e-3), best))["suggestion"]
    assert (advice["setting"], advice["at_edge"]) == ("learning_rate", best != 1.7e-4)
    assert low <= advice["value"] <= high


@pytest.mark.parametrize("until", [400, 60, 10])
def test_a_run_that_blew_up_is_a_bound_and_no_point_of_the_fit(tmp_path, until):
    sweep(tmp_path, (1e-5, 3e-5, 1e-4), 1e-2)
    save(tmp_path / "blown", run(rate=3e-4, loss=after(until // 2, math.nan, descent), until=until))
    advice = compare(tmp_path)["suggestion"]
    assert 1e-4 < advice["value"] < 3e-4 and not advice["at_edge"] and "blew up" in advice["why"]


def test_results_that_hardly_bend_are_followed_only_a_short_way(tmp_path):
    assert compare(sweep(tmp_path, (1e-4, 3e-4, 1e-3), 0.1))["suggestion"]["value"] == 3e-3


def test_with_too_little_to_go_on_nothing_is_suggested(tmp_path):
    assert compare(sweep(tmp_path / "two", (1e-5, 1e-4), 1e-3))["suggestion"] is None
    for place, rate in enumerate((1e-5, 3e-5, 1e-4, 3e-4)):
        save(tmp_path / "flat" / str(place), run(rate=rate, seed=place))
    assert compare(tmp_path / "flat")["suggestion"] is None


def test_generated_sweeps_and_pairs():
    rng = np.random.default_rng(1)
    for is_outside in (False, True):
        assert sum(map(sum, sweeps.suggestions(rng, 12, is_outside).values())) >= 11
    assert (sweeps.regressions(rng, 20, 0, 0.01), sweeps.regressions(rng, 20, 0.1, 0.01)) == (0, 20)


def test_an_unfinished_run_that_cannot_catch_up_is_named(tmp_path):
    for name, state in (("done", run()), ("close", run(1.02, seed=1, until=250)), ("far", run(2, until=250))):
        save(tmp_path / name, state)
    assert [name for name, why in by_label(compare(tmp_path), "cannot_win").items() if why] == ["far"]


@pytest.mark.parametrize(
    ("new", "kinds"),
    [
        (closed(run(seed=1), 110), []),
        (closed(run(0.8, seed=1), 50), []),
        (closed(run(1.1, seed=1)), ["metric"]),
        (closed(run(seed=1), 160), ["slowdown"]),
        (run(seed=1, metrics={"grad_norm": 0.0}, loss=lambda _: descent(380)), ["finding"]),
        (run(loss=after(300, math.nan, descent)), ["metric", "finding"]),
    ],
)
def test_the_gate(tmp_path, new, kinds):
    old, new = save(tmp_path / "old", closed(run())), save(tmp_path / "new", new)
    gate = compare(new, "--baseline", old, "--fail-on", "regression", status=int(bool(kinds)))["regression"]
    assert [*dict.fromkeys(reason["kind"] for reason in gate["reasons"])] == kinds
    assert compare(tmp_path, "--baseline", old)["regression"] == gate


def test_the_gate_says_where_runs_part_and_what_changed(tmp_path):
    old = save(tmp_path / "old", run())
    new = save(
        tmp_path / "new", run(rate=3e-4, seed=1, loss=lambda s: descent(s) * (1 + max(s - 200, 0) / 2000))
    )
    text = compare(new, "--baseline", old, form="markdown")
    assert text.startswith("**Regression: loss is worse.**") and "`learning_rate` from 1e-4 to 3e-4" in text
    assert 190 < compare(new, "--baseline", old)["regression"]["parts_at"] < 290
    assert not compare(new, "--baseline", old, "--tolerance", 0.2)["regression"]["found"]


def test_repeats_let_the_gate_see_a_smaller_loss(tmp_path):
    for side, level in (("old", 1), ("new", 1.035)):
        for seed in range(3):
            save(tmp_path / side / f"seed{seed}", run(level, seed=seed))
    assert "4% worse, beyond" in compare(tmp_path / "new", "--baseline", tmp_path / "old", form="text")
    assert compare(tmp_path / "new", "--baseline", tmp_path / "old")["regression"]["found"]


def test_a_gate_that_cannot_judge_does_not_pass(tmp_path):
    new = save(tmp_path / "new", run())
    assert "no such file" in compare(new, "--baseline", tmp_path / "gone", status=2)["error"]
    assert "needs --baseline" in compare(new, "--fail-on", "regression", status=2)["error"]
    other = save(tmp_path / "other", make_state(metrics={"loss": None, "reward": 1.0, "kl": 0.1}))
    assert "cannot be compared" in compare(new, "--baseline", other, status=2)["error"]


@pytest.mark.parametrize(
    "words", ["gone", "explain gone --nonsense", "recipe gone", "compar x", "evaluate .", "rules"]
)
def test_with_format_json_any_error_is_json(words):
    result = CliRunner().invoke(main, [*words.split(), "--format=json"])
    assert (result.exit_code, result.stdout, list(json.loads(result.stderr))) == (
        2,
        "",
        ["schema_version", "error"],
    )


def gate(tmp_path, old, new, *flags, status):
    for side, states in (("old", old), ("new", new)):
        for seed, state in enumerate(states):
            save(tmp_path / side / f"seed{seed}", state)
    arguments = (tmp_path / "new", "--baseline", tmp_path / "old", "--fail-on", "regression", *flags)
    return compare(*arguments, form="text", status=status)


def test_a_run_that_was_killed_does_not_pass_the_gate(tmp_path):
    assert "is unfinished" in gate(tmp_path / "a", [run()], [run(until=60)], status=2)
    gate(tmp_path / "b", [run()], [run(until=60)], "--at-step", 60, status=0)
    assert "cannot be a baseline" in gate(
        tmp_path / "c", [run(loss=after(300, math.nan, descent))], [run()], status=2
    )


def test_new_runs_that_scatter_do_not_excuse_themselves(tmp_path):
    gate(tmp_path, [run(1, seed=1), run(1.005, seed=2)], [run(1.15, seed=3), run(1.5, seed=4)], status=1)


@pytest.mark.parametrize(("accuracy", "status"), [(0.7, 1), (0.88, 0)])
def test_the_gate_sees_a_score_fall_while_the_loss_holds(tmp_path, accuracy, status):
    old, new = (
        run(evaluations={"eval_loss": descent, "eval_accuracy": lambda s, top=top: top - 8 / s})
        for top in (0.9, accuracy)
    )
    assert ("eval_accuracy is worse" in gate(tmp_path, [old], [new], status=status)) == bool(status)


@pytest.mark.parametrize(
    ("file", "text"),
    [("hparams.yaml", "seed: {seed}\nlr: {rate}\n"), ("args.json", '{{"lr": {rate}}}'), (None, "")],
)
def test_a_rate_that_the_log_lacks_is_read_beside_it(tmp_path, file, text):
    for seed, rate in enumerate((1e-5, 1e-4, 3e-4, 1e-3)):
        state = run(1 + 0.06 * math.log(rate / 2e-4) ** 2, seed=seed, metrics={"learning_rate": None})
        folder = save(tmp_path / (str(seed) if file else f"lr{rate:g}"), state)
        if file:
            (folder / file).write_text(text.format(seed=seed, rate=rate))
    comparison = compare(tmp_path)
    assert not comparison["groups"] and 1.7e-4 < comparison["suggestion"]["value"] < 2.3e-4


def test_runs_that_differ_in_a_setting_that_no_log_shows_are_no_repeats(tmp_path):
    for seed in range(4):
        settings = f"seed: {seed}\nport: {2900 + seed}\nmodel:\n  dropout: 0.{seed // 2}\n"
        (save(tmp_path / str(seed), run(1 + seed // 2, seed=seed)) / "config.yaml").write_text(settings)
    comparison = compare(tmp_path)
    assert [sorted(group["seeds"]) for group in comparison["groups"]] == [[0, 1], [2, 3]]
    assert comparison["differing_settings"] == ["dropout"]


def test_a_run_that_died_or_has_just_begun_does_not_set_the_terms(tmp_path):
    for seed, name in enumerate("abc"):
        save(tmp_path / name, run(seed=seed, evaluations={"eval_loss": descent}))
    dying = after(70, math.nan, descent)
    save(tmp_path / "died", run(loss=dying, evaluations={"eval_loss": dying}, until=80))
    save(tmp_path / "begun", run(until=30))
    comparison = compare(tmp_path)
    assert (comparison["metric"], comparison["at_step"]) == ("eval_loss", 400)
    assert (comparison["runs"][-1]["label"], comparison["not_compared"][0]["label"]) == ("died", "begun")


def test_a_smaller_batch_that_ends_better_is_named_and_followed(tmp_path):
    for total, level, best in ((100, 1.1, 5e-4), (400, 1.0, 5e-5)):
        for rate in (1e-5, 1e-4, 1e-3):
            own = level + 0.06 * math.log(rate / best) ** 2
            metrics = {
                "loss": noisy(lambda s, own=own, total=total: own * descent(400 * s / total)),
                "learning_rate": lambda s, rate=rate, total=total: cosine(s, total, rate),
            }
            save(tmp_path / f"{total}-{rate:g}", make_state(total, metrics=metrics))
    assert compare(tmp_path, form="text").startswith("400-0.0001 ends best, though 100-0.001 leads")
    assert 4e-5 < compare(tmp_path)["suggestion"]["value"] < 6e-5


def test_the_bend_of_a_few_evaluations_is_not_noise(tmp_path):
    for name, level in (("a", 1), ("b", 1.06)):
        save(
            tmp_path / name, run(evaluations={"eval_loss": lambda s, x=level: x * descent(s)}, eval_every=80)
        )
    assert by_label(compare(tmp_path), "tied") == {"a": True, "b": False}
