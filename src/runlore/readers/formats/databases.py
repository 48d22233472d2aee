"""The SQLite stores of MLflow and Trackio, each of which holds many runs."""

import math
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from itertools import count, groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from runlore.errors import RunloreError
from runlore.readers.arguments import json_fields
from runlore.readers.formats import mlflow
from runlore.readers.tracked import Point, Recording, as_runs, recorded
from runlore.run import Run, Source
from runlore.words import first_line

# Reading a table takes a few instructions for each byte. A file that asks for more is no tracker's.
_INSTRUCTIONS_PER_BYTE, _INSTRUCTIONS_PER_CHECK = 20, 100_000
# What MLflow stores for infinity.
_LARGEST = 1.797e308


def read_database(data: bytes, journal: bytes, path: str, repairs: list[str]) -> list[Run]:
    # SQLite writes beside a database even to read it, so it is given a copy.
    with TemporaryDirectory() as folder:
        Path(folder, "copy").write_bytes(data)
        Path(folder, "copy-wal").write_bytes(journal)
        try:
            with closing(sqlite3.connect(Path(folder, "copy"))) as database:
                return _read(database, len(data) + len(journal), path, repairs)
        except (sqlite3.Error, ValueError, TypeError, MemoryError) as error:
            raise RunloreError(f"its database is cut short or damaged ({first_line(error)})") from None


def _read(database: sqlite3.Connection, size: int, path: str, repairs: list[str]) -> list[Run]:
    checks, allowed = count(), 10 + size * _INSTRUCTIONS_PER_BYTE // _INSTRUCTIONS_PER_CHECK
    database.set_progress_handler(lambda: next(checks) > allowed, _INSTRUCTIONS_PER_CHECK)
    database.execute("PRAGMA trusted_schema = OFF")
    database.text_factory = lambda text: text.decode(errors="replace")
    tables = {name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
    if tables >= {"runs", "metrics", "params"}:
        form, recordings = "mlflow", _mlflow(database)
    elif tables >= {"metrics", "configs"}:
        form, recordings = "trackio", _trackio(database)
    else:
        raise RunloreError("not a training log: it is an SQLite database, but not MLflow's or Trackio's")
    return as_runs(recordings, Source(path, form, tuple(repairs)))


def _mlflow(database: sqlite3.Connection) -> Iterator[Recording]:
    runs = "SELECT run_uuid, name FROM runs WHERE lifecycle_stage = 'active' ORDER BY start_time"
    for run, name in database.execute(runs).fetchall():
        values = database.execute(
            "SELECT step, timestamp, key, value, is_nan FROM metrics WHERE run_uuid = ?", [run]
        )
        points = [
            Point(float(step), time / 1000, str(key), math.nan if is_nan else _unclipped(value))
            for step, time, key, value, is_nan in values
        ]
        parameters = dict(database.execute("SELECT key, value FROM params WHERE run_uuid = ?", [run]))
        yield mlflow.recording(points, parameters, str(name or run))


def _unclipped(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > _LARGEST else value


def _trackio(database: sqlite3.Connection) -> Iterator[Recording]:
    columns = {column[1] for column in database.execute("PRAGMA table_info(metrics)")}
    key = "run_id" if "run_id" in columns else "run_name"
    configs = dict(database.execute(f"SELECT {key}, CAST(config AS BLOB) FROM configs"))
    logged = database.execute(
        f"SELECT {key}, run_name, timestamp, step, CAST(metrics AS BLOB), "
        f"MIN(id) OVER (PARTITION BY {key}) AS first FROM metrics ORDER BY first, id"
    )
    for (run, name), entries in groupby(logged, lambda entry: entry[:2]):
        timed = [(datetime.fromisoformat(entry[2]), entry[3], json_fields(entry[4])) for entry in entries]
        rows = [
            {"step": step, "elapsed_time": (time - timed[0][0]).total_seconds(), **values}
            for time, step, values in timed
        ]
        yield recorded(rows, json_fields(configs.get(run, b"{}")), str(name))
