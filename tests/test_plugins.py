"""`--plugin`, in a process of its own: a plugin stays loaded."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from printed_logs import each

MANUAL = (Path(__file__).parents[1] / "docs" / "plugins.md").read_text()


@pytest.fixture
def run(tmp_path):
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.S)[1])
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "train.log").write_text(each("tick {s} xent={l} idle_experts=0.{z}"))

    def run(*arguments):
        command = [Path(sys.executable).with_name("runlore"), *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("name", ["mine", "mine.py"])
def test_the_manuals_plugin_adds_its_engine_and_rule(run, name):
    report = json.loads(run("runs", "--plugin", name, "--format", "json").stdout)
    assert (report["source"]["engine"], report["metrics"]["loss"]["name"]) == ("forge", "xent")
    assert [(f["rule"], f["advice"]) for f in report["findings"]] == [
        ("idle-experts", "Make `--peak-lr` about 2 times lower.")
    ]


def test_it_serves_other_commands_and_the_workers_of_a_scan(run, tmp_path):
    assert "idle-experts" in run("rules", "--plugin", "mine").stdout
    assert run("scan", "runs", "-o", "t.parquet", "--workers", "1", "--plugin", "mine").returncode == 0
    assert pq.read_table(tmp_path / "t.parquet")["findings"].to_pylist() == [["idle-experts"]]


def test_nothing_is_loaded_unless_it_is_named(run, tmp_path):
    assert run("runs").returncode == 2
    (tmp_path / "pyproject.toml").write_text('[tool.runlore]\nplugins = ["mine"]\n')
    assert "has no key 'plugins'" in run("runs").stderr


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("1 / 0", "cannot be loaded (ZeroDivisionError"),
        ("x = 1", "no rule and no engine"),
        ("from runlore.plugins import Engine\nx = Engine('keras')", "keras, whose name is taken"),
        (
            "from runlore.plugins import rule\n@rule()\ndef odd(facts): yield {}[0]",
            "the rule odd failed (KeyError",
        ),
    ],
)
def test_a_broken_plugin_is_a_clear_error(run, tmp_path, code, cause):
    (tmp_path / "bad.py").write_text(code)
    done = run("runs", "--plugin", "mine", "--plugin", "bad")
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr
