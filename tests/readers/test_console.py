"""Console output, as saved or pasted."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from runlore import RunloreError

from logs import alarms, cosine, descent, explain, load, outcome_of_damage, values

STEPS = list(range(10, 201, 10))
LOSSES = [round(descent(step), 4) for step in STEPS]


def row(step, total=200):
    return {
        "loss": round(descent(step), 4),
        "learning_rate": cosine(step, total, warmup=30),
        "epoch": round(step / 100, 2),
    }


def bar(step, total=200):
    return (
        f"\r{100 * step // total:3}%|##   | {step}/{total} [{step // 60:02}:{step % 60:02}<01:00,  1.00s/it]"
    )


def with_bars(steps=STEPS):
    return bar(0) + "".join(f"{bar(step - 1)}\r    \r{row(step)}\n{bar(step)}" for step in steps) + "\n"


PLAIN = "".join(f"{row(step)}\n" for step in STEPS)
LINES = PLAIN.splitlines()


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        str([row(step) for step in STEPS]),
        PLAIN.replace("':", "\u2019:").replace("'", "\u2018"),
        "".join(f"\x1b[32m2025-01-01 10:00:00\x1b[0m INFO \x1b[1m{line}\x1b[0m\n" for line in LINES),
        "".join(f"[rank0]: {line}\n[rank1]: {line}\n" for line in LINES),
        "".join(f"node-a: {line}\nnode-b: {line}\n" for line in LINES),
        "".join(f"0: {a}\n0: {b}\n1: {a}\n1: {b}\n" for a, b in zip(LINES[::2], LINES[1::2], strict=True)),
        "".join(f"{number}: {line}\n" for number, line in enumerate(LINES)),
        "".join(f"{line}\n" * 3 for line in LINES),
        "".join(f"{line[:12]}\n{line[12:]}\n" for line in LINES),
        PLAIN.replace("'loss': ", "'loss': np.float64(").replace(", 'learning", "), 'learning"),
        "{'learning_rate': 0.1, 'batch': 4}\n" + PLAIN + "{'loss': 1.2",
    ],
    ids=[
        "plain",
        "list",
        "curly",
        "colour",
        "ranks",
        "hosts",
        "interleaved",
        "numbered",
        "copies",
        "wrapped",
        "numpy",
        "cut",
    ],
)
def test_every_form_gives_the_same_losses(text):
    run = load(text)
    assert (run["loss"].values.tolist(), run.has_steps, run.source.position) == (LOSSES, False, (1, 1))


def test_bars_give_steps_times_and_the_recipe():
    report = explain(with_bars(STEPS[:12]))
    assert report.run["loss"].steps.tolist() == STEPS[:12]
    assert (report.progress.status, report.progress.seconds_left) == ("unfinished", 80)
    assert (values(report)["learning_rate"], values(report)["warmup_steps"]) == (1e-4, 30)


def test_other_bars_are_not_taken_for_the_training_bar():
    noise = "Map: 100%|###| 999/999 [00:01<00:00, 9 examples/s]\n"
    evaluation = bar(7, 7) + "\n{'eval_loss': 1.5, 'eval_runtime': 2.0, 'epoch': 1.0}\n" + bar(100)
    run = load(noise + with_bars(STEPS[:10]) + evaluation + with_bars(STEPS[10:])[len(bar(0)) :])
    assert (run["loss"].steps.tolist(), run["eval_loss"].steps.tolist(), run.state.max_steps) == (
        STEPS,
        [100],
        200,
    )


def test_buffered_rows_get_their_steps_from_the_epochs():
    closing = {"train_runtime": 200.0, "train_steps_per_second": 1.0, "train_loss": 1.2, "epoch": 2.0}
    run = load("".join(map(bar, range(201))) + f"\n{PLAIN}{closing}\n")
    assert (run["loss"].steps.tolist(), run.source.repairs) == (STEPS, ("steps-inferred",))


def test_the_banner_gives_settings_and_saves_give_checkpoints():
    banner = (
        "***** Running training *****\n  Num examples = 1,600\n  Num Epochs = 2\n  Total train batch "
        "size = 16\n  Total "
        "optimization steps = 200\n"
    )
    saves = "".join(f"Saving model checkpoint to out/checkpoint-{step}\n" for step in (50, 100))
    report = explain(banner + PLAIN + saves + "Deleting older checkpoint [out/checkpoint-50] due to args\n")
    assert (values(report)["dataset_size"], values(report)["num_train_epochs"]) == (1600, 2)
    assert (report.run["loss"].steps.tolist(), report.run.checkpoints) == (STEPS, (100,))


def test_what_a_real_trainer_prints(tmp_path, capsys):
    config = LlamaConfig(
        vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    data = [{"input_ids": [n % 20, 1, 2], "labels": [n % 20, 1, 2]} for n in range(61)]
    args = TrainingArguments(
        str(tmp_path),
        learning_rate=3e-3,
        lr_scheduler_type="cosine",
        warmup_steps=6,
        num_train_epochs=3,
        logging_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(LlamaForCausalLM(config), args, train_dataset=data)
    trainer.train()
    trainer.save_state()
    printed, saved = explain(capsys.readouterr().out), explain((tmp_path / "trainer_state.json").read_text())
    assert printed.run["loss"].values == pytest.approx(saved.run["loss"].values, rel=1e-3)
    expected = {"lr_scheduler_type": "cosine", "learning_rate": 3e-3, "warmup_steps": 6}
    assert expected.items() <= values(printed).items()
    assert (expected | {"effective_batch_size": 4, "dataset_size": 61}).items() <= values(saved).items()
    assert printed.release.since(5, 0) and saved.release.since(5, 0)


def test_a_dead_run_keeps_its_equal_rows():
    text = "{'loss': 1.5, 'grad_norm': 1.0}\n" + "{'loss': 0.0, 'grad_norm': nan}\n" * 4
    assert len(load(text)["loss"]) == 5
    assert math.isnan(load(text)["grad_norm"].values[-1])


@pytest.mark.parametrize("separator", ["\t", " | ", "    ", " "])
def test_a_notebook_table(separator):
    lines = [
        ["Step", "Training Loss", "Validation Loss", "Wer"],
        ["100", "No log", "2.5", "0.9"],
        ["200", "1.5", "nan", "0.8"],
    ]
    run = load(
        "[200/900 01:00 < 03:30, 3.3 it/s, Epoch 1/5]\n" + "\n".join(map(separator.join, lines)) + "\n"
    )
    assert (run["loss"].steps.tolist(), run["eval_wer"].values.tolist(), run.state.max_steps) == (
        [200],
        [0.9, 0.8],
        900,
    )


def test_several_runs_in_one_file():
    text = with_bars(STEPS[:5]) + "torch.OutOfMemoryError: CUDA out of memory.\n" + with_bars()
    assert (load(text).source.position, len(load(text)["loss"]), load(text).crash) == ((2, 2), 20, None)
    assert load(text, run=1).crash.kind == "out-of-memory"
    with pytest.raises(RunloreError, match="no run 3"):
        load(text, run=3)


def test_a_resumed_launch_continues_its_run():
    run = load(with_bars(STEPS[:13]) + with_bars(STEPS[10:]))
    assert (run["loss"].steps.tolist(), run.restarts, run.source.position) == (STEPS, (100,), (1, 1))


def test_a_crash_belongs_in_the_story():
    error = (
        "Traceback (most recent call last):\n  File 'a.py'\ntorch.OutOfMemoryError: CUDA out of memory. "
        "Tried 2 GiB\nChildFailedError:\n"
    )
    report = explain(with_bars(STEPS[:9]) + error)
    assert "There the job died." in report.story
    assert alarms(report) == {"gpu-out-of-memory", "run-ended-early"}
    assert explain(error + with_bars()).run.crash is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{'objective/kl': -80.0}", {"ppo-negative-kl"}),
        ("{'objective/kl': -1.5}", set()),
        ("{'loss': nan, 'epoch': 1.3}", {"nan-shown-as-zero-loss"}),
        ("{'loss': 0.0, 'epoch': 7.3}", set()),
        ("{'loss': 1.1}\n{'loss': 1.2}\n{'loss': 1.5}\n{'loss': 1.4}", set()),
    ],
)
def test_only_strong_evidence_convicts_an_excerpt(text, expected):
    assert alarms(explain(text)) == expected


@given(
    st.lists(
        st.tuples(
            st.integers(0, 3000),
            st.integers(0, 40),
            st.sampled_from(["", "\0", "{", "}", "'", "\n", "e999", "nan", "-", "9" * 30]),
        ),
        max_size=5,
    )
)
def test_damage_gives_a_report_or_a_clear_error(edits):
    assert outcome_of_damage(with_bars(), edits)


def test_an_early_stop_gets_no_invented_steps():
    closing = {"train_runtime": 100.0, "train_steps_per_second": 2.0, "train_loss": 1.2, "epoch": 1.0}
    assert not load("\n".join([*LINES[:10], str(closing)])).has_steps


def test_an_evaluation_bar_of_the_same_length_is_not_training():
    evaluation = "".join(f"\r{n}/200 [00:{n // 20:02}<00:01]" for n in range(0, 201, 20))
    run = load(with_bars(STEPS[:6]) + evaluation + "\n{'eval_loss': 1.5, 'epoch': 0.6}\n")
    assert (run.last_step, run.restarts) == (60, ())


def test_an_error_that_training_outlived_is_no_crash():
    ignored = (
        "Exception ignored in: "
        "<function f>\nTraceback (most recent call last):\n  File 'a'\nAssertionError: child\n"
    )
    assert load(with_bars(STEPS[:9]) + ignored).crash is None
    assert load(with_bars(STEPS[:9]) + "ValueError: caught\n" + bar(95)).crash is None


def test_a_table_cut_inside_its_last_number():
    run = load("Step\tTraining Loss\n10\t1.500000\n20\t1.4")
    assert (run["loss"].values.tolist(), run.source.repairs) == ([1.5], ("truncated",))


def test_one_lost_copy_does_not_keep_the_rest():
    assert (
        load("".join(f"{line}\n" * (1 + (line != LINES[7])) for line in LINES))["loss"].values.tolist()
        == LOSSES
    )


def test_a_resume_between_rows_without_steps():
    again = "".join(f"{row(step) | {'epoch': 2 + step / 100}}\n" for step in STEPS[:5])
    assert "loss-jump-after-resume" in alarms(
        explain(f"{PLAIN}Continuing training from global step 200\n{again}")
    )


def rows_of(**columns):
    return "".join(
        f"{dict(zip(columns, cells, strict=True))}\n" for cells in zip(*columns.values(), strict=True)
    )


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (rows_of(loss=[1.2, 0.9, 7.5, 7.6]), "divergence"),
        (rows_of(eval_loss=[1.1, 1.0, 1.15, 1.4, 1.7]), "overfitting"),
        (rows_of(loss=[0.0] * 2, grad_norm=[1.41421] * 2), "deepspeed-frozen-grad-norm"),
        (rows_of(loss=[11.9312] * 3, grad_norm=[0.001] * 3), "uniform-output"),
        (rows_of(loss=[3.1, 3.3, 3.2], grad_norm=[0.0] * 3), "zero-gradient"),
        (rows_of(loss=[2.1] * 4, learning_rate=[0.0] * 4, epoch=[0.1, 0.2, 0.3, 0.4]), "fp16-overflow-stall"),
        (
            rows_of(loss=[1, 0.9, 0.8, 0.8, 0.81, 0.8], learning_rate=[2e-6, 1e-6, 0, 0, 0, 0]),
            "schedule-length-mismatch",
        ),
        ("Step\tTraining Loss\tValidation Loss\n100\t1.2\tNo log\n200\t1.1\tNo log\n", "eval-loss-missing"),
    ],
)
def test_short_pastes_with_a_plain_signature(text, rule):
    assert alarms(explain(text)) == {rule}


def notebook(progress, counter, places, more=""):
    cells = (f"{place}\t{2 / row:.6f}\t{3 / row:.6f}{more}\n" for row, place in enumerate(places, 1))
    return (
        f"[{progress}]\n{counter}\tTraining Loss\tValidation Loss{chr(9) + 'Accuracy' if more else ''}\n"
        + "".join(cells)
    )


@pytest.mark.parametrize(
    ("log", "told", "epoch_steps"),
    [
        (
            notebook("900/900 05:00, Epoch 3/3", "Step", [200, 400, 600, 800]),
            "its 900 steps (3 epochs).",
            300,
        ),
        (notebook("900/900 05:00, Epoch 1/2", "Step", [200, 400, 600, 800]), "its 900 steps.", None),
        (
            notebook("450/900 01:00 < 01:00, 7.5 it/s, Epoch 1.5/3", "Step", [100, 200, 300, 400]),
            "at step 450 of 900 (50%, 1.5 epochs)",
            300,
        ),
        (notebook("900/900 05:00, Epoch 3/3", "Epoch", [1, 2, 3]), "that finished its 3 epochs.", None),
        (notebook("900/900 05:00, Epoch 3/4", "Epoch", [0, 1, 2, 3]), "after about 4 epochs.", None),
        (notebook("600/1000 1:00 < 0:40, 10 it/s, Epoch 3/5", "Epoch", [1, 2, 3]), "at epoch 3 of 5.", None),
        (
            notebook("31/100 01:00 < 02:00, 1 it/s, Epoch 3/10", "Epoch", [1, 2, 3]),
            "run at epoch 3 of 10.",
            None,
        ),
        (
            notebook("500/900 01:00 < 00:48, 8 it/s, Epoch 1/3", "Step", [250, 500]),
            "closed early, at step 500 of 900 (56%, 1.67 epochs)",
            300,
        ),
    ],
)
def test_the_bar_above_a_notebooks_table_gives_the_plan(log, told, epoch_steps):
    report = explain(log)
    assert told in report.story[0]
    assert values(report).get("steps_per_epoch") == epoch_steps


def test_each_table_of_a_notebook_has_its_own_bar():
    text = notebook("300/300 05:00, Epoch 3/3", "Step", [100, 200, 300]) + notebook(
        "400/800 01:00 < 01:00, 7.5 it/s, Epoch 1/2", "Step", [100, 200, 300, 400]
    )
    assert [load(text, run=run).state.max_steps for run in (1, 2)] == [300, 800]


@pytest.mark.parametrize(
    ("cell", "read"),
    [("{'accuracy': 0.85}", [0.85] * 3), ("{'rouge1': 0.2, 'all': [0.1, 0.3]}", []), ("[0.5, 0.6]", [])],
)
def test_a_cell_that_holds_a_dict_or_a_list_spoils_no_row(cell, read):
    run = load(notebook("900/900 05:00, Epoch 3/3", "Epoch", [1, 2, 3], f"\t{cell}"))
    assert (run["eval_loss"].values.tolist(), run["eval_accuracy"].values.tolist()) == ([3, 1.5, 1], read)


def test_a_name_with_a_number_in_it_spoils_no_table():
    text = notebook("900/900 05:00, Epoch 3/3", "Epoch", [1, 2, 3], "\t0.9\t0.5").replace("Acc", "Top 5\tAcc")
    assert load(text)["eval_accuracy"].values.tolist() == [0.5] * 3


def test_rows_that_follow_their_bars_on_one_line_keep_those_steps():
    text = "".join(
        f"{bar(step)[1:]}{row(step)}\n{bar(step)[1:]}{ {'eval_loss': 1 / step, 'epoch': step / 100} }\n"
        for step in (50, 100, 150, 200)
    )
    assert load(text)["eval_loss"].steps.tolist() == load(text)["loss"].steps.tolist() == [50, 100, 150, 200]


@pytest.mark.parametrize("first", [[], [1]])
def test_steps_told_from_rounded_epochs_take_a_round_interval(first):
    steps = [*first, *range(500, 8835, 500)]
    rows = [{"loss": 3 - step / 9000, "epoch": round(step / 2945, 2)} for step in steps]
    closing = {"train_runtime": 6405.7, "train_steps_per_second": 1.379, "epoch": 3.0}
    text = "".join(f"{row}\n" for row in [*rows, closing]) + "100% 8835/8835 [1:46:45<00:00, 1.38it/s]\n"
    assert load(text)["loss"].steps.tolist() == steps
    assert "8,835 steps (3 epochs)" in explain(text).story[0]


def test_of_the_bars_around_a_row_it_takes_the_one_that_goes_with_its_epoch():
    text = "".join(
        f"{bar(step)[1:]} a warning\n{ {'eval_loss': 1 / step, 'epoch': step / 50} }\n"
        + f"{bar(step)[1:]}{ {'loss': 2 / step, 'epoch': step / 50} }\n" * (step % 100 == 0)
        for step in (50, 100, 150, 200)
    )
    assert load(text)["eval_loss"].steps.tolist() == [50, 100, 150, 200]


def test_one_last_bar_gives_the_steps_of_the_rows_above_it():
    text = "".join(f"{row(step)}\n" for step in range(10, 161, 10)) + bar(163)[1:] + "\n"
    assert (load(text)["loss"].steps[-1], load(text).last_step) == (160, 163)


def test_evaluations_between_two_rows_of_training_all_count():
    evaluations = [{"eval_loss": 2 - place / 10, "epoch": place / 2} for place in range(1, 9)]
    rows = [*evaluations[:5], {"loss": 1.0, "epoch": 2.6}, *evaluations[5:]]
    report = explain("".join(f"{row}\n" for row in rows))
    assert (
        report.verdict.startswith("Healthy: eval_loss fell from 1.9 to 1.2")
        and "excerpt" not in report.story[0]
    )


def test_evaluations_at_one_epoch_with_no_training_are_not_one_run():
    text = "".join(f"{ {'eval_loss': loss, 'epoch': 3.0} }\n" for loss in (0.2, 0.3, 0.4, 0.5))
    assert load(text).source.position == (4, 4) and not alarms(explain(text))


def test_a_lone_bar_between_rows_that_have_their_own_moves_none():
    lines = [f"{bar(step)[1:]}{row(step)}\n" + f"{bar(step + 4)[1:]}\n" * (step == 100) for step in STEPS]
    assert load("".join(lines))["loss"].steps.tolist() == STEPS
