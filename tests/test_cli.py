import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import runlore
from runlore.cli import main

from logs import as_text, make_state
from rule_cases import CASES

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def logs_here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("good.json").write_text(as_text(make_state()))
    Path("bad.json").write_text(as_text(CASES["overfitting"][0]))


def run(*arguments, **options):
    return CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


def test_json_is_the_report_of_the_python_interface():
    document = json.loads(run("bad.json", "--format", "json").stdout)
    assert document == runlore.explain("bad.json").to_dict()
    assert {
        "schema_version",
        "source",
        "run",
        "recipe",
        "events",
        "findings",
        "not_checked",
        "forecast",
    } <= document.keys()
    assert {"rule", "severity", "spans", "message", "evidence", "advice", "caused_by"} <= document[
        "findings"
    ][0].keys()


def test_standard_input():
    assert "Healthy: " in run("-", input=Path("good.json").read_text()).stdout


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("bad.json", 0),
        ("explain bad.json --fail-on warning", 1),
        ("--fail-on error bad.json", 0),
        ("good.json --fail-on note", 0),
        ("bad.json --fail-on warning --ignore divergence,overfitting", 0),
        ("bad.json --fail-on warning --set overfitting.min_rise=0.9", 0),
        ("recipe good.json --format python", 0),
        ("rules", 0),
    ],
)
def test_exit_status(arguments, status):
    assert run(*arguments.split()).exit_code == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.json", "absent.json: no such file"),
        ("recipie good.json", "Did you mean recipe?"),
        ("rules overfiting", "Did you mean overfitting?"),
        ("good.json --ignore los-spike", "Did you mean loss-spike?"),
        ("good.json --set overfitting.min_rize=1", "Did you mean min_rise?"),
        ("good.json --set overfitting.min_rise=much", "must be a number"),
        ("good.json --set overfitting", "RULE.OPTION=NUMBER"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, message):
    result = run(*arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    "table",
    [
        '[tool.runlore]\nversion = 1\nignore = ["overfitting"]',
        "[tool.runlore.rules.overfitting]\nmin-rise = 0.9",
    ],
)
def test_pyproject_configures_rules_from_a_folder_below(table, monkeypatch):
    Path("pyproject.toml").write_text(table)
    Path("below").mkdir()
    monkeypatch.chdir("below")
    assert run("../bad.json", "--fail-on", "warning").exit_code == 0


def test_a_flag_wins_over_pyproject():
    Path("pyproject.toml").write_text("[tool.runlore.rules.overfitting]\nmin_rise = 0.9")
    assert run("bad.json", "--fail-on", "warning", "--set", "overfitting.min_rise=0.05").exit_code == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ignor = []", "Did you mean ignore?"),
        ('ignore = "overfitting"', "a list"),
        ("version = 2", "version 2"),
        ("= 3", "line 2"),
        ("rules = 3", "a table"),
    ],
)
def test_a_bad_pyproject_is_an_error(line, message):
    Path("pyproject.toml").write_text(f"[tool.runlore]\n{line}")
    result = run("good.json")
    assert result.exit_code == 2
    assert "pyproject.toml" in result.stderr and message in result.stderr


def test_the_bundled_examples():
    assert "Needs attention: overfitting." in run("demo").stdout
    assert "Healthy: " in run("demo", "healthy").stdout


def test_a_terminal_without_utf8_and_no_training_library():
    script = (
        "import sys, atexit, runpy; atexit.register(lambda: print(*sys.modules)); "
        "runpy.run_module('runlore', run_name='__main__')"
    )
    environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
    output = subprocess.run(
        [sys.executable, "-c", script, "demo"], env=environment, capture_output=True, check=True
    ).stdout
    assert output.isascii() and b"\x1b" not in output and b"***" in output
    assert not {b"torch", b"transformers", b"yaml"} & set(output.splitlines()[-1].split())


def test_the_readme_shows_real_output():
    assert run("demo").stdout in (ROOT / "README.md").read_text(encoding="utf-8")


def test_the_rule_pages_are_current():
    subprocess.run([sys.executable, ROOT / "scripts" / "write_rule_docs.py", "pages"], check=True)
    pages = [
        {path.name: path.read_text() for path in folder.iterdir()}
        for folder in (Path("pages"), ROOT / "docs" / "rules")
    ]
    assert pages[0] == pages[1]
