"""Console output of a training job, as saved or pasted."""

import re
from dataclasses import replace
from itertools import accumulate

from runlore.errors import RunloreError
from runlore.readers.columns import Columns
from runlore.readers.console import notices
from runlore.readers.console.bars import Bars
from runlore.readers.console.launches import Launch, split_runs
from runlore.readers.console.lines import dict_rows, without_copies
from runlore.readers.console.tables import table_rows
from runlore.readers.guard_record import from_console
from runlore.run import Run, Source, State, numbered

_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")


def read_console(data: bytes, path: str, repairs: list[str]) -> list[Run]:
    """Every run in the text, in order; none if it has no rows."""
    text = plain_text(data, repairs)
    printed = dict_rows(text) or table_rows(text, repairs)
    if not printed and (crash := notices.crash(text)):
        raise RunloreError(f"the job died before it logged a step: {crash.line}")
    rows = without_copies(printed)
    if len(rows) < len(printed):
        repairs.append("repeated-lines")
    groups = split_runs(rows, text, Bars(text) if rows else None)
    return numbered([_run(launches, Source(path, "console", tuple(repairs))) for launches in groups])


def plain_text(data: bytes, repairs: list[str]) -> str:
    """Without what a terminal or a failed write put in."""
    text, colours = _ESCAPES.subn("", data.decode(errors="replace"))
    if colours:
        repairs.append("colour-codes")
    if "\0" in text:
        # The brace ends a row that the zeros cut, so that it cannot join the next one.
        text = re.sub(r"\0+", "\n{\n", text)
        repairs.append("zero-filled")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _run(launches: list[Launch], source: Source) -> Run:
    columns, last = Columns(), launches[-1]
    rows = [row for launch in launches for row in launch.rows]
    columns.add([row.values for row in rows])
    state = State(
        max_steps=last.planned_steps,
        global_step=last.reached,
        num_train_epochs=notices.planned_epochs(last.text),
    )
    run = columns.as_run(source, state)
    resumes = [step for launch in launches if (step := notices.resumed_from(launch.text))]
    guessed = run.has_steps and any(launch.steps_inferred for launch in launches)
    return replace(
        run,
        source=replace(run.source, repairs=run.source.repairs + ("steps-inferred",) * guessed),
        digits=4 if any(row.quoted for row in rows) else None,
        restarts=tuple(sorted({*(resumes or run.restarts)}))
        if run.has_steps
        else tuple(accumulate(sum(row.trains for row in launch.rows) for launch in launches[:-1])),
        checkpoints=notices.saved_checkpoints([launch.text for launch in launches]),
        given=notices.banner(last.text),
        crash=notices.crash(last.aftermath),
        interventions=tuple(item for launch in launches for item in from_console(launch.text)),
    )
