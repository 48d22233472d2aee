"""Exit status 1 belongs to --fail-on, whatever happens to the streams. And no input is ever replaced."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from logs import make_state, save

RUNLORE = f'"{sys.executable}" -m runlore'


def shell(command, folder):
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("demo > /dev/full", "no space left"),
        ("--help > /dev/full", "no space left"),
        ("demo >&-", "standard output is closed"),
        ("- <&-", "standard input: it is closed"),
    ],
)
def test_a_full_or_closed_stream_is_one_line(command, cause, tmp_path):
    done = shell(f"{RUNLORE} {command}", tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and cause in done.stderr


def test_a_reader_that_has_left():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-m", "runlore", "demo"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_ctrl_c(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    # Opening the pipe returns once runlore is reading it.
    with (
        subprocess.Popen([sys.executable, "-m", "runlore", pipe], stderr=subprocess.PIPE) as job,
        pipe.open("w"),
    ):
        job.send_signal(signal.SIGINT)
        assert (job.wait(60), job.stderr.read()) == (130, b"")


@pytest.mark.parametrize(
    "command", ["export run -o run/args.json", "export - -o log.json < log.json", "export run -o link.json"]
)
def test_export_never_replaces_what_it_has_read(command, tmp_path):
    save(tmp_path / "run", make_state())
    (tmp_path / "run" / "args.json").write_text('{"seed": 1}')
    (tmp_path / "log.json").write_text(json.dumps(make_state()))
    (tmp_path / "link.json").symlink_to("run/trainer_state.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    done = shell(f"{RUNLORE} {command}", tmp_path)
    assert done.returncode == 2 and "name another file" in done.stderr
    assert {path: path.read_bytes() for path in before} == before
