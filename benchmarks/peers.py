"""Runs the other tools that judge a trainer_state.json, each with its defaults.

Install them into an environment of their own, and pass its `bin` folder to a benchmark as `--peers`:

    pip install losslint trainspotter runmedic trainproof rldoctor
"""

import json
import subprocess
from pathlib import Path
from typing import Any

_COMMANDS = {
    "losslint": "losslint check {} --format json",
    "trainspotter": "trainspotter analyze {} --output json",
    "runmedic": "runmedic diagnose {} --json",
    "trainproof": "trainproof epoch {} --json",
    "rldoctor": "rl-doctor diagnose {} --format json",
}
NAMES = tuple(_COMMANDS)
_GRAVE = ("warn", "warning", "fail", "error", "critical")


def command(name: str, folder: Path, log: Path) -> list[str]:
    program, *words = _COMMANDS[name].split()
    return [str(folder / program), *(str(log) if word == "{}" else word for word in words)]


def alarms(name: str, folder: Path, log: Path) -> bool:
    """Whether it gives any warning or error. A tool that cannot read the file gives none."""
    result = subprocess.run(command(name, folder, log), capture_output=True, stdin=subprocess.DEVNULL)
    try:
        return _has_grave_finding(json.loads(result.stdout))
    except ValueError:
        return False


def _has_grave_finding(part: Any) -> bool:
    if isinstance(part, list):
        return any(map(_has_grave_finding, part))
    if not isinstance(part, dict):
        return False
    levels = [str(found.get("severity", found.get("level"))).lower() for found in part.get("findings", [])]
    return any(level in _GRAVE for level in levels) or _has_grave_finding(part.get("reports"))
