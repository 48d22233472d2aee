"""What a hand-written loop or another engine prints."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runlore
from runlore import RunloreError
from runlore.engines import engines
from runlore.readers import text

from logs import alarms, explain, load, outcome_of_damage
from printed_logs import ACCURACY, ENGINES, HELD_OUT, LOOPS, LOSS, bar, each

OF_ENGINES = {f"{name} {place}": log for name, logs in ENGINES.items() for place, log in enumerate(logs)}


def logged(run, role):
    return run.signal(role).values.tolist()


@pytest.mark.parametrize("name", LOOPS)
def test_any_loop_gives_the_same_run(name):
    report = explain(LOOPS[name])
    assert (logged(report.run, "loss"), logged(report.run, "eval_loss")) == (LOSS, HELD_OUT)
    assert report.run.signal("loss").steps.tolist() == report.run.signal("eval_loss").steps.tolist()
    assert (report.outcome, report.run.source.engine, report.run.source.position) == (
        "healthy",
        "plain",
        (1, 1),
    )


@pytest.mark.parametrize("name", OF_ENGINES)
def test_each_engine_is_known_and_read(name):
    report = explain(log := OF_ENGINES[name])
    assert (report.run.source.engine, report.outcome) == (name.split()[0], "healthy")
    assert logged(report.run, "loss") == pytest.approx(LOSS)
    is_evaluated = f"{HELD_OUT[3]:.4f}" in log or f"{HELD_OUT[3]:.6E}" in log
    assert logged(report.run, "eval_loss") == pytest.approx(HELD_OUT if is_evaluated else [])
    assert "exact" not in {setting.certainty for setting in report.recipe.values()}


def test_every_engine_has_a_case():
    assert {engine.name for engine in engines()} - ENGINES.keys() == {
        "transformers",
        "plain",
        "stable-baselines3",
    }


@pytest.mark.parametrize("log", [*LOOPS.values(), *OF_ENGINES.values()], ids=[*LOOPS, *OF_ENGINES])
def test_a_log_that_is_streamed_in_pieces_is_the_same(log, monkeypatch):
    whole = load(log)
    monkeypatch.setattr(text, "_SAMPLE", len(log) // 2)
    monkeypatch.setattr(text, "CHUNK", 61)
    streamed = load(log)
    assert [logged(streamed, role) for role in whole.roles] == [logged(whole, role) for role in whole.roles]


def test_the_report_says_which_key_got_which_role():
    document = explain(LOOPS["commas"]).to_dict()
    assert {role: metric["name"] for role, metric in document["metrics"].items()} == {
        "loss": "Loss", "eval_loss": "Val Loss", "score": "Val Acc",
    }  # fmt: skip
    assert document["verdict"].startswith("Healthy: Val Acc rose from 60 to 93.6")
    assert (document["run"]["step_unit"], document["run"]["status"], document["next"]) == (
        "epoch",
        "finished",
        "done",
    )


def test_batches_that_restart_each_epoch_are_one_run():
    lines = [
        f"Epoch [{e}/5], Step [{b}/300], Loss: {1 / (3 * e + b / 100):.4f}\n"
        for e in (1, 2, 3)
        for b in (100, 200, 300)
    ]
    run = load("".join(lines))
    assert (run["loss"].steps.tolist(), run.state.max_steps) == (list(range(100, 1000, 100)), 1500)
    without_epochs = load("".join(line.partition(", ")[2] for line in lines))
    assert (len(without_epochs["loss"]), without_epochs.source.position) == (9, (1, 1))


def test_a_counter_that_starts_over_is_a_new_run_and_one_that_goes_back_a_resume():
    lines = LOOPS["equals"].splitlines(keepends=True)
    assert load("".join(lines[:6] + lines)).source.position == (2, 2)
    assert load("".join(lines + lines[1::2])).source.position == (2, 2)
    resumed = load("".join(lines[:6] + lines[4:]))
    assert (logged(resumed, "loss"), resumed.restarts, resumed.source.position) == (LOSS, (400,), (1, 1))


def test_steps_that_are_rounded_to_thousands_are_rebuilt():
    steps = range(200, 3200, 200)
    lines = (f"step:{s if s < 1000 else f'{s / 1000:.0f}K'} smpl:1K loss:{9 / s:.4f} grdn:1\n" for s in steps)
    assert load("".join(lines))["loss"].steps.tolist() == list(steps)


def test_a_reward_is_the_signal_and_its_loss_is_not_judged():
    rows = [(100 * n, 20 * n + n % 2, 5 * n) for n in range(1, 13)]
    boxes = "".join(
        f"------\n| rollout/ |  |\n|    ep_rew_mean | {reward} |\n| time/ |  |\n|    iterations | "
        f"{step // 100} |\n"
        f"|    total_timesteps | {step} |\n| train/ |  |\n|    loss | {loss} |\n------\n"
        for step, reward, loss in rows
    )
    table = "time/total_timesteps,rollout/ep_rew_mean,train/loss\n" + "".join(
        "{},{},{}\n".format(*r) for r in rows
    )
    for report in map(explain, (boxes, table)):
        assert (report.run.source.engine, report.objective, report.outcome) == (
            "stable-baselines3",
            "rl",
            "healthy",
        )
        assert report.run["reward"].steps.tolist() == [step for step, *_ in rows]


def test_megatron_leaves_out_a_loss_that_is_nan():
    lines = ENGINES["megatron"][0].splitlines(keepends=True)[:-1:2]
    broken = [line.replace(line[line.index("lm loss") : line.index("loss scale")], "") for line in lines[7:]]
    assert alarms(explain("".join(lines[:7] + broken))) == {"nan-shown-as-zero-loss"}


def test_a_key_that_tells_nothing_is_not_guessed(tmp_path):
    (path := tmp_path / "log").write_text(each("epoch {e} train snr: {l} valid snr: {v}"))
    assert "--metric NAME=loss" in runlore.explain(path).verdict
    run = runlore.load(path, metrics={"train snr": "loss", "valid snr": "eval_loss"})
    assert (logged(run, "loss"), logged(run, "eval_loss"), runlore.explain(run).outcome) == (
        LOSS,
        HELD_OUT,
        "healthy",
    )


def test_a_role_that_is_asked_for_is_taken_from_any_other_key(tmp_path):
    (path := tmp_path / "log").write_text(each("{s},9,{l},{a},0.5", "step,loss,xent,quality,val_acc\n"))
    run = runlore.load(path, metrics={"xent": "loss", "quality": "score"})
    assert (logged(run, "loss"), logged(run, "score"), len(run.roles["score"])) == (LOSS, ACCURACY, 1)
    assert "loss" not in runlore.load(path, metrics={"loss": "none"}).roles
    for asked, cause in (
        ({"xen": "loss"}, "no key 'xen'. Did you mean xent"),
        ({"xent": "los"}, "no role 'los'"),
    ):
        with pytest.raises(RunloreError, match=cause):
            runlore.load(path, metrics=asked)


def test_the_terms_of_a_loss_are_not_taken_for_it_but_their_nan_counts():
    log = each("[{e}/10] step {s} Loss_D: {l} Loss_G: {v}")
    assert explain(log).outcome == "unclear" and "Loss_D or Loss_G" in explain(log).verdict
    assert alarms(explain(log + "[10/10] step 1100 Loss_D: nan Loss_G: nan\n")) == {"nan-shown-as-zero-loss"}


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ("The loss was 0.5 in my run, and 0.4 in yours.\n", "not a training log"),
        ("def train():\n    loss = 0\n    best_loss = 1.5\n", "not a training log"),
        ("0.9\n0.8\n0.7\n", "--metric value=loss"),
        (each("step {s} speed: {l}"), "--metric 'speed=loss'"),
    ],
)
def test_what_is_no_log_is_refused(log, cause):
    with pytest.raises(RunloreError, match=cause):
        load(log)


@pytest.mark.parametrize("name", ["commas", "equals", "a line for each key", "aligned"])
def test_a_cut_never_gives_part_of_a_number(name):
    log = LOOPS[name]
    for end in range(len(log) - 90, len(log)):
        run = load(log[:end])
        for role, whole in (("loss", LOSS), ("eval_loss", HELD_OUT)):
            assert logged(run, role) == whole[: len(logged(run, role))]


def from_epoch(first, template, **columns):
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return "".join(f"Epoch {epoch}: {template.format(**row)}\n" for epoch, row in enumerate(rows, first))


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (from_epoch(40, "loss {x}", x=[0.6931, 0.6935, 0.6929, 0.6933]), {"not-learning"}),
        (from_epoch(40, "loss {x}", x=[math.log(4096)] * 4), {"not-learning"}),
        (from_epoch(40, "loss {x}", x=[7.97119] * 5), {"not-learning"}),
        (from_epoch(40, "loss {x}", x=[0.0] * 4), {"nan-shown-as-zero-loss"}),
        (
            from_epoch(40, "loss 0.03 acc 0.99 val_loss 3.4 val_acc {x}", x=[0.68, 0.7, 0.69]),
            {"train-eval-gap"},
        ),
        (from_epoch(40, "val_loss {x}", x=[2.1, 2.0, 5.5, 5.2, 5.4]), {"eval-regression"}),
        (from_epoch(1, "accuracy {x}", x=[0.1, 0.09, 0.11, 0.1] * 3), {"constant-prediction"}),
        (from_epoch(40, "loss 0.33 acc 0.9 val_acc 0.8992", x=range(5)), {"constant-prediction"}),
        (from_epoch(1, "loss {x} acc 0.1", x=[-3.0, -900.0, -2e5]), {"divergence"}),
        (from_epoch(40, "loss {x}", x=[0.5, 0.52, 0.55, 0.57, 0.61]), {"divergence"}),
        (from_epoch(40, "reward {x}", x=[-200] * 9), {"reward-flat"}),
        (from_epoch(40, "DF={x}, G={x}", x=[math.nan]), {"nan-shown-as-zero-loss"}),
        ("tensor(3.2, device='cuda:0')\n" + "tensor(nan, device='cuda:0')\n" * 3, {"nan-shown-as-zero-loss"}),
        # A run that has settled looks the same as one that never learned.
        (from_epoch(40, "loss {x}", x=[0.412, 0.409, 0.413, 0.411, 0.410]), set()),
        (from_epoch(40, "loss {x}", x=[0.005] * 6), set()),
        (from_epoch(40, "loss {x} acc 0.93 val_acc 0.9", x=[0.15, 0.151, 0.149, 0.15, 0.152]), set()),
        (from_epoch(40, "reward {x}", x=[500] * 9), set()),
        (from_epoch(40, "loss {x}", x=[0.5, 0.48, 0.47, 0.46]), set()),
    ],
)
def test_lines_from_mid_run_get_what_they_show(log, expected):
    report = explain(log)
    assert (alarms(report), report.outcome) == (expected, "faulty" if expected else "unclear")


@pytest.mark.parametrize("name", [name for name in OF_ENGINES if name.endswith(" 0")])
def test_advice_names_only_the_engines_own_options(name):
    log = OF_ENGINES[name]
    for loss in LOSS[6:]:
        log = log.replace(f"{loss:.4f}", "nan").replace(f"{loss:.6E}", "nan")
    report = explain(log)
    engine = next(engine for engine in engines() if engine.name == name.split()[0])
    said = " ".join([report.findings[0].advice, *report.findings[0].causes, *report.story])
    assert report.findings[0].rule == "nan-shown-as-zero-loss" and engine.settings["learning_rate"] in said
    assert "Guard" not in said and "Trainer" not in said and "bf16=True" not in said


PATCHES = st.sampled_from(
    ["", "\n", "\r", "nan", "-", ":", "/", "|", "e999", "9" * 30, "Epoch 0 ", "{'", "\0", "#"]
)


@given(
    st.sampled_from([*LOOPS.values(), *OF_ENGINES.values()]),
    st.lists(st.tuples(st.floats(0, 1), st.integers(0, 30), PATCHES), min_size=1, max_size=6),
)
def test_damage_never_gives_a_traceback(log, edits):
    assert outcome_of_damage(log, [(int(share * len(log)), *edit) for share, *edit in edits])


def test_a_later_stage_with_lines_of_its_own_is_the_last_run():
    run = load(each("iter {s}: loss 9.{e}") + each("Step {e} | Training loss: {l}"))
    assert (logged(run, "loss"), run.source.position) == (LOSS, (2, 2))
    assert (
        logged(load(each("iter {s}: loss {l}") + each("epoch 9, batch {e}/10, loss: 0.1{e}")[:-30]), "loss")
        == LOSS
    )


def test_false_starts_are_runs_of_their_own():
    run = load("".join(f"Epoch-1 loss: 3.{n}\n" for n in range(6)) + each("Epoch-{e} loss: {l}"))
    assert (logged(run, "loss"), run.source.position, run.unit) == (LOSS, (7, 7), "epoch")


def test_a_bar_that_restarts_beside_a_fractional_epoch():
    lines = (
        f" 5%|# | {n % 4 + 1}/4 [00:03<00:52, 1.8it/s] ep={(n + 1) / 4}, loss={1 / (n + 1)}\n"
        for n in range(12)
    )
    assert load("".join(lines))["loss"].steps.tolist() == list(range(1, 13))


def test_ultralytics_rows_without_their_header():
    lines = (
        f"2023-08-02T15:00:42.32Z  49/99  6.4G  {x}  {x}  {x}  14  416: {bar(n, 517)}]\n"
        for n, x in enumerate([0.03, 0.04, "nan", "nan"], 178)
    )
    report = explain("".join(lines))
    assert (report.run.source.engine, alarms(report)) == ("ultralytics", {"nan-shown-as-zero-loss"})
