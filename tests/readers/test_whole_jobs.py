"""A job's output as a whole: its folds, stages and ranks, and the errors that it outlived."""

import pytest

from logs import alarms, explain, load
from printed_logs import LOSS, each

EPOCHS = each("Epoch {e}/10 loss {l} val_loss {v}")
STEPS = each("step {s}/2000 loss {l}")
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***\n"


def out_of_memory(call):
    return (
        f'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    {call}\n'
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    )


@pytest.mark.parametrize(
    ("log", "then"),
    [
        (f"Fold 1/2\n{EPOCHS}", "resume"),
        (f"Fold 1/2\n{EPOCHS}Fold 2/2\n{EPOCHS}", "done"),
        (f"Fold 0/2\n{EPOCHS}Fold 1/2\n{EPOCHS}", "done"),
        (f"Fold 1/2\n{EPOCHS}Fold 2/2\n{TIME_LIMIT}", "resume"),
        (f"Stage 1\n{EPOCHS}Stage 2\n{out_of_memory('train()')}", "fix"),
        (EPOCHS + out_of_memory("loss.backward()"), "fix"),
        (EPOCHS + out_of_memory("plot()"), "done"),
    ],
)
def test_a_job_is_done_only_after_its_last_stage(log, then):
    assert explain(log).next == then


@pytest.mark.parametrize("error", [out_of_memory("train()"), TIME_LIMIT])
def test_an_error_that_a_resume_follows_did_not_end_the_job(error):
    later = "".join(f"step {step}/2000 loss 0.25\n" for step in (1100, 1200))
    assert load(f"{STEPS}{error}Resuming from last.pt\n{later}").crash is None
    # Without that line, these are rows that were flushed as the job died.
    assert load(STEPS + error + later).crash


@pytest.mark.parametrize("end", ["No improvement for 5 epochs, stopping.", "Done!"])
def test_a_loop_that_says_it_has_stopped_is_done(end):
    log = each("Epoch {e}/100 loss {l}")
    assert (explain(log).next, explain(f"{log}{end}\n").next) == ("resume", "done")


def test_a_heading_parts_two_phases_whose_epochs_run_on():
    second = "".join(f"epoch {10 + e}/20 loss {5 * loss:.4f}\n" for e, loss in enumerate(LOSS, 1))
    report = explain(
        each("epoch {e}/20 loss {l}", "Phase 1: pretraining\n", f"Phase 2: classifier\n{second}")
    )
    assert (report.run.source.position, report.outcome) == ((2, 2), "healthy")


def test_a_broken_fold_is_not_hidden_by_the_last():
    report = explain(EPOCHS + each("Epoch {e}/10 loss nan val_loss nan") + EPOCHS)
    assert "`--run 2`" in report.verdict and "--run" not in explain(EPOCHS * 2).verdict


@pytest.mark.parametrize("prefix", ["[GPU{}] ", "[rank{}] ", ""])
@pytest.mark.parametrize("broken", range(3))
def test_a_nan_on_any_rank_is_seen(prefix, broken):
    lines = (
        f"{prefix.format(rank)}step {100 * row} loss "
        f"{'nan' if rank == broken and row > 5 else loss + rank / 64}\n"
        for row, loss in enumerate(LOSS, 1)
        for rank in range(3)
    )
    [finding] = explain("".join(lines)).faults
    assert (finding.rule, finding.spans[0][0]) == ("nan-shown-as-zero-loss", 600)


def test_a_closing_line_about_a_nan_leaves_the_steps_as_they_are():
    report = explain(f"{STEPS}Loss is nan, stopping training\n")
    assert (report.progress.last_step, report.progress.planned_steps) == (1000, 2000)
    assert "nan-shown-as-zero-loss" in alarms(report)


def test_two_counters_in_brackets_are_an_epoch_and_its_batch():
    lines = [f"[{e}/3][{b}/150]\tLoss_D: 0.{b + 7}\tLoss_G: 2.{e}\n" for e in range(3) for b in (0, 50, 100)]
    report = explain("".join(lines))
    assert (report.run.records, report.next, explain("".join(lines[:-2])).next) == (9, "done", "resume")
    assert "The loss is logged as Loss_D and Loss_G, with no total to judge it by." in report.story


def test_a_loss_of_no_known_split_that_rebounds_is_pointed_out():
    rows = (f"epoch {e} loss {loss} loss_b {0.5 + (e - 4) ** 2 / 20}\n" for e, loss in enumerate(LOSS, 1))
    assert "--metric 'loss_b=eval_loss'" in explain("".join(rows)).verdict


@pytest.mark.parametrize(("stride", "unit"), [(1, "row"), (50, "step")])
def test_a_wandb_chart_has_steps_where_the_loop_passed_them(stride, unit):
    rows = "".join(f'"{stride * row}","{loss}"\n' for row, loss in enumerate(LOSS, 1))
    assert load(f'"Step","fox - train/loss"\n{rows}').unit == unit


def test_a_remark_with_commas_among_the_rows_is_no_header():
    remark = "Skipped, since on this batch of the data the loss was odd, as before\nRows 7, 300, 547\n"
    assert len(load(STEPS.replace("\n", f"\n{remark}", 1))["loss"]) == len(LOSS)


def test_a_score_that_only_a_closing_evaluation_gives_is_passed_over():
    rows = [{"step": 1, "loss": 2.0}, {"step": 2, "eval_f1": float("nan")}, {"step": 2, "eval_f1": 0.5}]
    assert explain({"log_history": rows}).outcome == "unclear"
