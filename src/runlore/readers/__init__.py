"""Turns whatever a user has into a `Run`. The format is told from the content."""

import os
import stat
import sys
from dataclasses import replace
from pathlib import Path

from runlore.errors import RunloreError
from runlore.readers import folders
from runlore.readers.arguments import read_beside
from runlore.readers.decode import read_stream, to_utf8, too_large
from runlore.readers.limits import MAX_BYTES
from runlore.readers.no_log import is_web_page, not_a_log
from runlore.readers.trainer_state import looks_like_state, read_state
from runlore.run import Run
from runlore.words import count, printable


def load(path: str | os.PathLike[str], *, run: int | None = None) -> Run:
    """Read a log file, a checkpoint folder, an output folder, or "-" for standard input.

    `run` picks one of several runs in a console log, counting from 1; the default is the last.
    Raises `RunloreError`, naming the cause, for anything that is no log.
    """
    if not isinstance(path, str | os.PathLike):
        raise RunloreError(f"expected the path of a log, not a {type(path).__name__}")
    name = os.fspath(path)
    try:
        if name == "-":
            return _read(read_stream(sys.stdin.buffer), name, run)
        if not name or "\0" in name:
            raise RunloreError("that is not a path")
        if "://" in name and not Path(name).exists():
            raise RunloreError("runlore reads local files only; download it first")
        return _read_folder(Path(name), run) if Path(name).is_dir() else _read_file(Path(name), run)
    except (RunloreError, OSError) as error:
        cause = (error.strerror or "unreadable").lower() if isinstance(error, OSError) else error
        raise RunloreError(printable(f"{'standard input' if name == '-' else name}: {cause}")) from None


def _read(data: bytes, name: str, position: int | None) -> Run:
    repairs: list[str] = []
    data = to_utf8(data, repairs)
    if is_web_page(data):
        raise not_a_log(data)
    if looks_like_state(data):
        runs = [read_state(data, name, repairs)]
    else:
        from runlore.readers.console import read_console

        runs = read_console(data, name, repairs)
    if not runs:
        raise not_a_log(data)
    if position is not None and not 1 <= position <= len(runs):
        raise RunloreError(f"there is no run {position}: it holds {count(len(runs), 'run')}")
    return runs[(position or 0) - 1]


def _read_file(path: Path, position: int | None) -> Run:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size > MAX_BYTES:
            raise too_large()
        regular = stat.S_ISREG(status.st_mode)
        run = _read(file.read() if regular else read_stream(file), str(path), position)
    if not regular or run.source.format != "trainer_state":
        return run
    given, unread = read_beside(list(dict.fromkeys([path.absolute().parent, folders.output_folder(path)])))
    return replace(run, given=given, unread=unread, checkpoints=folders.saved_checkpoints(path))


def _read_folder(folder: Path, position: int | None) -> Run:
    """The fullest state: the top one may be stale, and the newest checkpoint's half-written."""
    best: Run | None = None
    unread, cut = [], []
    for path in folders.states_of_one_run(folder):
        step = folders.checkpoint_step(path.parent)
        if best and step is not None and _fullness(best)[:2] >= (step, True):
            break
        try:
            run = _read_file(path, position)
        except (RunloreError, OSError) as error:
            unread.append(
                f"{path.relative_to(folder)}: {error.strerror if isinstance(error, OSError) else error}"
            )
            continue
        if "truncated" in run.source.repairs:
            cut.append(run.source.path)
        best = max(best or run, run, key=_fullness)
    if best is None:
        raise RunloreError(unread[0])
    unread += [
        f"{Path(path).relative_to(folder)}: it is cut short" for path in cut if path != best.source.path
    ]
    return replace(best, unread=(*unread, *best.unread))


def _fullness(run: Run) -> tuple[int, bool, int]:
    whole = "truncated" not in run.source.repairs
    logged = max((int(series.steps[-1]) for series in run.metrics.values()), default=0)
    return run.last_step if whole else logged, whole, run.records
