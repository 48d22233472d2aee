"""A run of MLflow's file store, and what its SQLite store has in common with that."""

from collections.abc import Iterable, Mapping
from typing import Any

import jiter

from runlore.errors import RunloreError
from runlore.readers.arguments import STATED_NAMES
from runlore.readers.tracked import Point, Recording, as_runs, recorded, rows_of
from runlore.readers.trees import Tree, read_within_limit
from runlore.run import Run, Source

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "'": '"'}


def read_file_store(tree: Tree, folder: str, files: list[str]) -> list[Run]:
    points: list[Point] = []
    repairs: list[str] = []
    parameters, name = {}, None
    for path in files:
        part, _, key = path[len(folder) :].replace("\\", "/").lstrip("/").partition("/")
        if part == "metrics":
            points += _points(key, read_within_limit(tree, path), repairs)
        elif part == "params" and key in STATED_NAMES:
            parameters[key] = read_within_limit(tree, path).decode(errors="replace")
        elif part == "tags" and key == "mlflow.runName":
            name = read_within_limit(tree, path).decode(errors="replace")
    if not (runs := as_runs([recording(points, parameters, name)], Source(folder, "mlflow", tuple(repairs)))):
        raise RunloreError("this MLflow run holds no loss, reward or learning rate yet")
    return runs


def recording(points: Iterable[Point], parameters: Mapping[str, str], name: str | None) -> Recording:
    # One call's values share a time. Evaluation can follow training within the same millisecond.
    ordered = sorted(points, key=lambda p: (p.time, p.step, p.name.startswith(("eval_", "train_", "total_"))))
    return recorded(rows_of(ordered), {key: _parameter(text) for key, text in parameters.items()}, name)


def _points(name: str, data: bytes, repairs: list[str]) -> list[Point]:
    *lines, unfinished = data.split(b"\n")
    repairs += ["truncated"] * bool(unfinished.strip())
    points = []
    for number, line in enumerate(lines, 1):
        try:
            milliseconds, value, step = map(float, [*line.split(), b"0"][:3])
        except ValueError:
            raise RunloreError(f"metrics/{name} is damaged at line {number:,}") from None
        points.append(Point(step, milliseconds / 1000, name, value))
    return points


def _parameter(text: str) -> Any:
    """MLflow stores each as Python prints it."""
    spelt = text = str(text)
    for python, json in _PYTHON_WORDS.items():
        spelt = spelt.replace(python, json)
    try:
        return jiter.from_json(spelt.encode())
    except ValueError:
        return text
