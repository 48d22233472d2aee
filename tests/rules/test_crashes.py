"""How a job died, and whether to start it again."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import runlore
from runlore.cli import main
from runlore.rules import RULES

from logs import alarms, explain, make_state, save
from printed_logs import each

ROWS = each("step {s}/5000 loss {l}")
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    train()\n'
LAUNCHER = (
    "W0101 api.py:897] Sending process 71 closing signal SIGTERM\n"
    f"{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n"
    "Root Cause (first observed failure):\n  rank      : 3 (local_rank: 3)\n  exitcode  : 1 (pid: 70)\n"
    "srun: error: node1: task 0: Exited with exit code 1\n"
)
TIMEOUT = (
    "[rank0]:[E101 ProcessGroupNCCL.cpp:607] [Rank 0] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=1580)\n"
)
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON node1 CANCELLED AT 2025-01-01T10:00:00 DUE TO TIME LIMIT ***"
# For each rule: an error, and what to do next.
ERRORS = {
    "gpu-out-of-memory": (
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1 GiB free."),
        "fix",
    ),
    "host-out-of-memory": ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", "fix"),
    "disk-full": ("OSError: [Errno 28] No space left on device", "fix"),
    "time-limit": (TIME_LIMIT, "resume"),
    "collective-timeout": ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1580)", "resume"),
    "hardware-fault": ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "resume"),
    "index-out-of-range": ("IndexError: Target 10 is out of bounds.", "fix"),
    "shape-mismatch": ("RuntimeError: mat1 and mat2 shapes cannot be multiplied (8x4 and 5x2)", "fix"),
    "dtype-mismatch": ("ValueError: Attempting to unscale FP16 gradients.", "fix"),
    "device-mismatch": ("RuntimeError: Expected all tensors to be on the same device, but found two", "fix"),
    "no-gradient": (
        ("RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"),
        "fix",
    ),
    "loss-scale-exhausted": ("Exception: Current loss scale already at minimum - cannot decrease", "fix"),
    "data-loader": ("RuntimeError: DataLoader worker (pid 9) is killed by signal: Bus error.", "fix"),
    "checkpoint-unreadable": ("EOFError: Ran out of input", "fix"),
    "version-mismatch": ("ImportError: cannot import name 'Old' from 'library'", "fix"),
}


def finding_of(log, rule):
    return next(finding for finding in explain(log).findings if finding.rule == rule)


def test_every_crash_rule_has_its_case():
    assert ERRORS.keys() == {name for name, rule in RULES.items() if rule.is_crash}


@pytest.mark.parametrize("rule", ERRORS)
@pytest.mark.parametrize("rows", [ROWS, ""], ids=["after rows", "alone"])
def test_the_first_cause_is_named_and_quoted_whole(rule, rows):
    error, then = ERRORS[rule]
    report = explain(f"{rows}[rank3]: {error}\n{TIMEOUT}{LAUNCHER}")
    finding = next(finding for finding in report.findings if finding.rule == rule)
    assert finding.message.endswith(error) and finding.evidence["ranks"][0] == 3
    assert (report.outcome, report.next) == ("faulty", then)
    assert alarms(report) & ERRORS.keys() == {rule}
    assert ("step 1,000 of 5,000" in finding.message) == bool(rows) and "before" not in " ".join(report.story)


@pytest.mark.parametrize(
    "rule", [rule for rule in ERRORS if rule not in ("time-limit", "host-out-of-memory")]
)
def test_an_error_that_training_outlived_is_none(rule):
    lines = ROWS.splitlines(keepends=True)
    assert explain("".join([*lines[:5], f"{ERRORS[rule][0]}\n", *lines[5:]])).run.crash is None


def test_a_bar_or_buffered_rows_after_the_traceback_do_not_hide_it():
    error, lines = f"{TRACEBACK}{ERRORS['gpu-out-of-memory'][0]}\n", ROWS.splitlines(keepends=True)
    bars = "".join(
        f"{{'loss': {1 / n}, 'epoch': {n / 10}}}\n 5%|# | {10 * n}/900 [00:0{n}<01:00]\n" for n in range(1, 6)
    )
    for log in (f"{bars}{error} 5%|# | 53/900 [00:07<01:00]\n", "".join([*lines[:7], error, *lines[7:]])):
        assert "gpu-out-of-memory" in alarms(explain(log))


def test_lines_that_open_with_a_time_in_brackets():
    log = "".join(f"[2025-01-01 10:00:00] {line}\n" for line in f"{TRACEBACK}KeyError: 'text'".splitlines())
    assert explain(log).findings[0].message == "The job died: KeyError: 'text'"


@pytest.mark.parametrize(
    ("ending", "rule", "quote"),
    [
        (
            (
                "KeyError: 'a'\n\nDuring handling of the above exception, another exception "
                "occurred:\nValueError: b"
            ),
            "run-ended-early",
            "KeyError: 'a'",
        ),
        (
            (
                f"OSError: Caught OSError in DataLoader worker process 0.\nOriginal {TRACEBACK}OSError: "
                "image "
                "is cut"
            ),
            "data-loader",
            "OSError: image is cut",
        ),
        (
            (
                "RuntimeError: CUDA error: device-side assert triggered\nLoss.cu:250: Assertion `t >= 0 "
                "&& t < "
                "n_classes` failed."
            ),
            "index-out-of-range",
            "n_classes` failed.",
        ),
        (
            ("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."),
            "host-out-of-memory",
            "low on memory.",
        ),
        (f"KeyError: 'a'\n{TIME_LIMIT}", "run-ended-early", "KeyError: 'a'"),
        (f"{TIME_LIMIT}\nRuntimeError: a worker went away", "time-limit", "TIME LIMIT ***"),
        (
            ("RuntimeError: probability tensor contains either `inf`, `nan` or element < 0"),
            "nan-shown-as-zero-loss",
            "element < 0",
        ),
    ],
)
def test_a_follow_on_error_is_not_the_cause(ending, rule, quote):
    first = explain(f"{ROWS}{TRACEBACK}{ending}\n").findings[0]
    assert first.rule == rule and first.message.endswith(quote)


def test_signal_9_alone_is_a_guess():
    assert (
        "most likely"
        in finding_of(ROWS + LAUNCHER.replace(": 1 (pid", ": -9 (pid"), "host-out-of-memory").message
    )


def test_a_crash_is_tied_to_the_curve():
    growing = each("step {s} loss {l} memory {e}.5") + ERRORS["gpu-out-of-memory"][0]
    assert finding_of(growing, "gpu-out-of-memory").caused_by == "memory-growth"
    broken = f"{ROWS}step 1100/5000 loss nan\nstep 1200/5000 loss nan\n{TIMEOUT}"
    assert finding_of(broken, "collective-timeout").caused_by == "nan-shown-as-zero-loss"
    assert explain(broken).next == "fix"


def test_the_checkpoint_to_go_on_from_is_the_last_whole_one():
    lines = ROWS.splitlines(keepends=True)
    log = "".join(
        [*lines[:5], "Saving checkpoint to out/5.pt\n", *lines[5:], "Saving checkpoint to out/10.pt\n"]
    )
    assert "from out/10.pt" in finding_of(log + TIME_LIMIT, "time-limit").advice
    assert "from out/5.pt" in finding_of(log + ERRORS["disk-full"][0], "disk-full").advice


def test_the_same_crash_at_the_same_step_twice_is_to_be_fixed():
    lines = ROWS.splitlines(keepends=True)
    first, again = "".join(lines[:8]) + TIMEOUT, "".join(lines[5:8]) + TIMEOUT
    assert [explain(log).next for log in (first, first + again, first + "".join(lines[5:]) + TIMEOUT)] == [
        "resume",
        "fix",
        "resume",
    ]
    assert explain("".join(lines[:8]) + f"{TIME_LIMIT}\n" + "".join(lines[:7]) + TIME_LIMIT).next == "fix"
    assert explain(TIMEOUT.replace("1580", "1")).next == "fix"


def test_an_error_after_the_end_of_training_spoils_nothing():
    report = explain(each("Epoch {e}/10 loss {l}") + f"{TRACEBACK}ConnectionError: the upload failed\n")
    assert (report.outcome, report.next, report.notes[0].rule) == ("healthy", "done", "run-ended-early")


def test_harmless_warnings_are_called_harmless():
    overflow = "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to {}\n"
    report = explain(overflow.format(32768.0) + "Setting OMP_NUM_THREADS environment variable to 1\n")
    assert report.outcome == "unclear" and [" harmless" in line for line in report.normal] == [True, True]
    sunk = explain("".join(overflow.format(2.0**-n) for n in range(20, 24)))
    assert (alarms(sunk), sunk.normal) == ({"fp16-overflow-stall"}, ())


def test_a_folder_has_its_crash_from_the_jobs_output(tmp_path):
    save(tmp_path / "checkpoint-200", make_state(until=200))
    (tmp_path / "checkpoint-200" / "model.safetensors").touch()
    (tmp_path / "slurm-7.err").write_text(TIME_LIMIT)
    report = runlore.explain(tmp_path)
    assert report.next == "resume" and "from checkpoint-200" in report.faults[0].advice


def test_next_prints_one_word_and_its_reason_apart(tmp_path):
    (log := tmp_path / "log").write_text(ROWS + TIME_LIMIT)
    result = CliRunner().invoke(main, ["next", str(log)])
    assert (result.exit_code, result.stdout) == (0, "resume\n") and result.stderr.startswith("time-limit: ")


@pytest.mark.parametrize(
    ("output", "requeues", "status"),
    [
        (ROWS, True, 0),
        (ROWS + ERRORS["hardware-fault"][0], True, 0),
        (ROWS + ERRORS["gpu-out-of-memory"][0], False, 1),
        (each("step {s}/1000 loss {l}"), False, 0),
        ("no such script", False, 1),
    ],
)
def test_the_manuals_slurm_script(tmp_path, output, requeues, status):
    manual = (Path(__file__).parents[2] / "docs" / "crashes.md").read_text()
    (tmp_path / "job.sh").write_text(re.search(r"```sh\n(#!.*?)```", manual, re.S)[1])
    (tmp_path / "output").write_text(output + "\n")
    commands = {
        "srun": "cat output; exit 1",
        "scontrol": 'echo "$@" > requeued',
        "runlore": f'exec "{sys.executable}" -m runlore "$@"',
    }
    (programs := tmp_path / "bin").mkdir()
    for name, body in commands.items():
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    environment = {"PATH": f"{programs}:/usr/bin:/bin", "SLURM_JOB_ID": "7"}
    done = subprocess.run(["bash", "job.sh"], cwd=tmp_path, env=environment, capture_output=True)
    asked = (tmp_path / "requeued").read_text() if (tmp_path / "requeued").exists() else ""
    assert (asked, done.returncode) == ("requeue 7\n" * requeues, status)
