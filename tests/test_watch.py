"""`runlore watch`, on files that grow, rotate and vanish."""

import json
import shutil
import subprocess
import sys
import time

import pytest
from click.testing import CliRunner

from runlore.cli import main
from runlore.config import Config
from runlore.readers import text
from runlore.readers.text.scanner import Scanner
from runlore.render.terminal import Screen
from runlore.render.watching import dashboard
from runlore.watch import Watcher

import logs
from logs import after, as_text, closed, descent, make_state, noisy

BLOWN = {"loss": noisy(after(150, 9.0, descent))}


class Clock:
    def __init__(self):
        self.now = time.time()

    def __call__(self):
        return self.now


def save(folder, step, content=None, **arguments):
    logs.save(folder / f"checkpoint-{step}", content or make_state(until=step, **arguments))


def kinds(watcher):
    return [update.finding.rule if update.finding else update.kind for update in watcher.poll()]


def printed(first, last, loss=descent):
    return "".join(
        f"{step}/400 [00:{step // 10:02}<00:30]\n{{'loss': {loss(step)}, 'step': {step}}}\n"
        for step in range(first, last)
    )


def test_a_folder_is_followed_through_rotation_and_half_written_files(tmp_path):
    folder, clock = tmp_path / "run", Clock()
    watcher = Watcher(str(folder), Config(), None, clock)
    assert kinds(watcher) == ["waiting"] and not kinds(watcher)
    save(folder, 50)
    assert kinds(watcher) == ["progress"]
    save(folder, 100, as_text(make_state(until=100))[:-3000])
    assert not kinds(watcher)
    clock.now += 50
    save(folder, 100)
    shutil.rmtree(folder / "checkpoint-50")
    assert kinds(watcher) == ["progress"] and watcher.seconds_left == 300
    shutil.rmtree(folder)
    assert not kinds(watcher)
    save(folder, 200, metrics=BLOWN)
    assert kinds(watcher)[:2] == ["progress", "divergence"]
    save(folder, 300, metrics=BLOWN)
    assert "divergence" not in kinds(watcher)
    screen = dashboard("run", watcher.report, "status", watcher.findings.values(), Screen(), 24)
    assert "error  divergence" in screen and "learning_rate" in screen and screen.count("\n") < 24
    (folder / "trainer_state.json").write_text(as_text(closed(make_state(metrics=BLOWN))))
    assert kinds(watcher)[-1] == "end" and watcher.is_over


def test_only_what_is_new_is_read_and_parsed(tmp_path, monkeypatch):
    sizes, feed = [], Scanner.feed
    monkeypatch.setattr(text, "_SAMPLE", 1000)
    monkeypatch.setattr(
        Scanner, "feed", lambda self, lines, **how: (sizes.append(len(lines)), feed(self, lines, **how))
    )
    log = tmp_path / "train.log"
    log.write_text(first := printed(1, 100))
    watcher = Watcher(str(log), Config(), None, Clock())
    for more in ("", "{'loss': 0.9", "9, 'step': 100}\n"):
        with log.open("a") as file:
            file.write(more)
        watcher.poll()
        watcher.poll()
    assert len(first) < sum(sizes) < len(first) + 100
    assert watcher.report.run["loss"].values[-1] == 0.99


def rows(first, last):
    return "".join(f"{step},{descent(step):.4f}\n" for step in range(first, last))


@pytest.mark.parametrize(("header", "lines"), [("", printed), ("step,loss\n", rows)], ids=["console", "csv"])
@pytest.mark.parametrize("how", ["rotated", "truncated", "a stray line"])
def test_the_run_is_kept_through(how, header, lines, tmp_path):
    (log := tmp_path / "train.log").write_text(header + lines(1, 100))
    watcher = Watcher(str(log), Config(), None, Clock())
    assert kinds(watcher) == ["progress"]
    if how == "rotated":
        log.rename(tmp_path / "train.log.1")
    with log.open("w" if how == "truncated" else "a") as file:
        watcher.poll()
        file.write({"rotated": header, "truncated": "", "a stray line": "retrying\n"}[how] + lines(100, 150))
    assert kinds(watcher) == ["progress"]
    assert watcher.report.run["loss"].steps.tolist() == list(range(1, 150))


def test_it_says_so_when_it_can_no_longer_read_the_log(tmp_path):
    (log := tmp_path / "train.csv").write_text("step,loss\n" + rows(1, 100))
    watcher = Watcher(str(log), Config(), None, clock := Clock())
    watcher.poll()
    log.write_text("step,loss\n" + rows(1, 100) + "100,1,2,3\n" + rows(101, 110))
    assert not kinds(watcher)
    clock.now += 10
    assert ["line 101 has 4 cells" in update.text for update in watcher.poll()] == [True] and not kinds(
        watcher
    )


def test_a_log_that_is_replaced_is_another_run(tmp_path):
    log = tmp_path / "train.log"
    log.write_text(printed(1, 200, BLOWN["loss"]))
    watcher = Watcher(str(log), Config(), None, Clock())
    assert "divergence" in kinds(watcher)
    log.write_text(printed(1, 300, lambda step: 2 * descent(step)))
    assert kinds(watcher) == ["restart", "progress"] and not watcher.findings


def test_a_jump_is_no_error_until_it_lasts(tmp_path):
    watcher = Watcher(str(log := tmp_path / "train.log"), Config(), None, Clock())
    for last, severity in ((154, "warning"), (175, "error")):
        log.write_text(printed(1, last, BLOWN["loss"]))
        watcher.poll()
        assert watcher.findings["divergence"].severity == severity


def test_a_stall_is_told_once_and_by_the_jobs_own_pace(tmp_path):
    clock = Clock()
    watcher = Watcher(str(tmp_path), Config(), None, clock)
    for step in (50, 100, 150):
        save(tmp_path, step)
        assert kinds(watcher) == ["progress"]
        clock.now += 1000
    assert not kinds(watcher)
    clock.now += 2500
    assert kinds(watcher) == ["stall"] and not kinds(watcher)
    save(tmp_path, 200)
    assert kinds(watcher) == ["progress"] and not watcher.findings


def test_piped_it_prints_lines_runs_the_command_and_fails_as_asked(tmp_path):
    log, told = tmp_path / "$(touch x).log", tmp_path / "told.jsonl"
    log.write_text(printed(1, 100))
    options = ["--interval", "0.02", "--fail-on", "error", "--on-finding", f"cat >> '{told}'; exit 3"]
    with subprocess.Popen(
        [sys.executable, "-m", "runlore", "watch", log, *options], stdout=subprocess.PIPE, text=True
    ) as job:
        try:
            assert "progress step 99 of 400 (25%), loss " in job.stdout.readline()
            with log.open("a") as file:
                file.write(printed(100, 180, BLOWN["loss"]))
            assert "finding error divergence: " in job.communicate(timeout=60)[0]
        finally:
            job.kill()
    finding = json.loads(told.read_text().splitlines()[0])
    assert job.returncode == 1 and (finding["rule"], finding["path"]) == ("divergence", str(log))


def test_a_finished_run_ends_the_watch(tmp_path):
    (tmp_path / "trainer_state.json").write_text(as_text(closed(make_state())))
    result = CliRunner().invoke(main, ["watch", str(tmp_path), "--fail-on", "warning"])
    assert result.exit_code == 0 and " end Healthy: " in result.stdout.splitlines()[-1]
    assert CliRunner().invoke(main, ["watch", "-"]).exit_code == 2
