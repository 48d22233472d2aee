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
from runlore.run import Run, Source, State

_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")


def read_console(data: bytes, path: str, repairs: list[str]) -> list[Run]:
    """Every run in the text, in order; none if it has no rows."""
    text, colours = _ESCAPES.subn("", data.decode(errors="replace"))
    if colours:
        repairs.append("colour-codes")
    if "\0" in text:
        # The brace ends a row that the zeros cut, so that it cannot join the next one.
        text = re.sub(r"\0+", "\n{\n", text)
        repairs.append("zero-filled")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    printed = dict_rows(text) or table_rows(text, repairs)
    if not printed and (crash := notices.crash(text)):
        raise RunloreError(f"the job died before it logged a step: {crash.line}")
    rows = without_copies(printed)
    if len(rows) < len(printed):
        repairs.append("repeated-lines")
    groups = split_runs(rows, text, Bars(text) if rows else None)
    return [
        _run(launches, Source(path, "console", tuple(repairs), (place, len(groups))))
        for place, launches in enumerate(groups, 1)
    ]


def _run(launches: list[Launch], source: Source) -> Run:
    columns, last = Columns(), launches[-1]
    rows = [row for launch in launches for row in launch.rows]
    columns.add([row.values for row in rows])
    table = columns.finish()
    given = notices.banner(last.text)
    resumes = [step for launch in launches if (step := notices.resumed_from(launch.text))]
    state = State(
        max_steps=last.planned_steps if table.has_steps else None,
        global_step=last.reached if table.has_steps else None,
        num_train_epochs=notices.planned_epochs(last.text),
    )
    guessed = (
        ("steps-inferred",) if table.has_steps and any(launch.steps_inferred for launch in launches) else ()
    )
    return Run(
        replace(source, repairs=(*source.repairs, *table.repairs, *guessed)),
        table.metrics,
        table.records,
        state,
        table.summaries,
        table.has_steps,
        digits=4 if any(row.quoted for row in rows) else None,
        restarts=tuple(sorted({*(resumes or table.restarts)}))
        if table.has_steps
        else tuple(accumulate(sum(row.trains for row in launch.rows) for launch in launches[:-1])),
        checkpoints=notices.saved_checkpoints([launch.text for launch in launches]),
        given=given,
        crash=notices.crash(last.aftermath),
    )
