"""The dicts that the Trainer prints. They have no step, and come again from other ranks and launches."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from runlore.readers.clocks import TOTAL_STEPS
from runlore.readers.columns import Table, stacked
from runlore.readers.limits import MAX_STEP, check_run_count
from runlore.readers.names import as_asked
from runlore.readers.text import notices
from runlore.readers.text.bars import Bars, commonest
from runlore.readers.text.blocks import joined, of_one_rank
from runlore.readers.text.notices import Stretch
from runlore.readers.text.prose import Prose
from runlore.readers.text.scanner import Block
from runlore.readers.timeline import as_run
from runlore.readers.tracked import LINE
from runlore.roles import is_held_out, is_training_row, role_of, words
from runlore.run import Run, Source, State
from runlore.series import Series
from runlore.stats import Flags, Floats, mean

# Columns that say what kind of row each is, and how many keys it has.
_KIND, _WIDTH = "#kind", "#width"
_TRAINS, _CLOSES, _EVALUATES = 1, 2, 3


@dataclass
class _Launch:
    table: Table
    stretch: Stretch
    text: str
    planned_steps: int | None = None
    reached: int | None = None
    steps_inferred: bool = False

    @property
    def trains(self) -> Flags:
        return _is(self.table, _TRAINS)

    def of_training(self, name: str) -> Floats:
        values = self.table.dense(name)[self.trains]
        return values.compress(values == values)


def kind_of(block: Block) -> int:
    """0 for a line that is none of the Trainer's rows."""
    # A printed dict of arguments has a learning rate too.
    keys = tuple(key for key in block.values if role_of(key) != ("learning_rate", 0)) * block.shape.is_dict
    if "ppo/loss/total" in keys or is_training_row(keys):
        return _TRAINS
    evaluates = any(is_held_out(key) and words(key)[-1] in ("loss", "runtime") for key in keys)
    return _CLOSES if "train_runtime" in keys else _EVALUATES * evaluates


def are_trainers_rows(blocks: list[Block]) -> bool:
    """A loop of one's own can print its evaluations as dicts, and its training loss in words."""
    kinds = {*map(kind_of, blocks)} - {0}
    has_own_loss = any(
        words(key) == ("train", "loss")
        for b in blocks
        if len(b) > 1 and not b.shape.is_dict
        for key in b.values
    )
    return bool(kinds) and not (kinds == {_EVALUATES} and has_own_loss)


def trainer_runs(
    blocks: list[Block], bars: Bars, prose: Prose, lines: int, source: Source
) -> list[tuple[Run, list[Stretch]]]:
    others, blocks = blocks, [block for block in blocks if kind_of(block)]
    printed = joined(
        [
            replace(
                b,
                values=b.values
                | {
                    _KIND: np.full(len(b), kind_of(b), np.int8),
                    _WIDTH: np.full(len(b), len(b.values), np.int16),
                },
            )
            for b in blocks
        ]
    )
    table = _merged(_without_copies(of_one_rank(printed, _is(printed, _TRAINS))))
    source = replace(source, repairs=source.repairs + ("repeated-lines",) * (table.rows < printed.rows))
    runs: list[list[_Launch]] = []
    for launch in _launches(table.without(_WIDTH), bars, prose, lines):
        if runs and _continues(runs[-1], launch):
            runs[-1].append(launch)
        else:
            runs.append([launch])
    digits = 4 if any(block.shape.is_quoted for block in blocks) else None
    return [
        (
            _with_closing_scores(replace(_run(own, source), digits=digits), others, own[-1].stretch),
            [launch.stretch for launch in own],
        )
        for own in runs
    ]


def _with_closing_scores(run: Run, blocks: list[Block], launch: Stretch) -> Run:
    """The example scripts evaluate once after training, and print a line for each result."""
    later = (block.between(launch.rows[-1], launch.end) for block in blocks if len(block.values) == 1)
    closing = {
        key: Series(np.array([run.last_step]), values[:1])
        for block in later
        for key, values in block.values.items()
        if len(values) and key.startswith("eval_") and role_of(key) and run.summaries
    }
    return replace(run, metrics={**run.metrics, **{k: v for k, v in closing.items() if k not in run.metrics}})


def _is(table: Table, kind: int) -> Flags:
    flags: Flags = table.dense(_KIND) == kind
    return flags


def _as_above(table: Table, names: list[str]) -> Flags:
    """The rows that have these values of the row above, or lack them as it does."""
    same = np.ones(table.rows - 1, bool)
    for name in names:
        values = table.dense(name)
        same &= (values[1:] == values[:-1]) | ((values[1:] != values[1:]) & (values[:-1] != values[:-1]))
    return np.append(False, same)


def _without_copies(table: Table) -> Table:
    """Drop what other ranks or hosts printed again."""
    if not (again := _as_above(table, [name for name in table.columns if name != LINE])).any():
        return table
    firsts, trains = np.flatnonzero(~again), _is(table, _TRAINS)
    # Equal rows can be real (a dead run), so they count as copies only if most rows have as many.
    sizes = np.diff(firsts, append=table.rows)[trains[firsts]]
    usual = commonest(sizes.astype(float)) if len(sizes) else 1
    copies = usual if (sizes == usual).sum() > max(1, len(sizes) / 2) else 1
    offsets = np.arange(table.rows) - firsts[(~again).cumsum() - 1]
    return table.where(np.where(trains, offsets % copies == 0, offsets == 0))


def _merged(table: Table) -> Table:
    """LLaMA-Factory prints each row through two loggers, with different keys. The fuller one is the finer."""
    widths = table.dense(_WIDTH)
    again = _as_above(table, ["loss", "epoch", "step"]) & table.having(["loss"]) & table.having(["epoch"])
    rates = table.dense("learning_rate")
    again[1:] &= ~(np.abs(np.diff(rates)) > 1e-3 * rates[1:])
    if not (again := again & (np.diff(widths, prepend=widths[0]) != 0)).any():
        return table
    rows = (~again).cumsum() - 1
    order = np.lexsort((widths, rows))
    return table.moved(order.argsort()).moved(rows)


def _launches(table: Table, bars: Bars, prose: Prose, lines: int) -> list[_Launch]:
    row_lines, places = table.dense(LINE).astype(np.int64), np.flatnonzero(_is(table, _TRAINS))
    marks = np.array(prose.matching(notices.RELAUNCH), np.int64)
    step, epoch = (np.diff(table.dense(name)[places]) for name in ("step", "epoch"))
    # Under accumulation the epoch can slip back by a rounding step at an epoch's end.
    breaks = np.where(step == step, step < 0, epoch < -0.025)
    breaks |= np.diff(_is(table, _CLOSES).cumsum()[places]) > 0
    breaks |= np.diff(marks.searchsorted(row_lines[places])) > 0
    starts, epochs = places[1:][breaks].tolist(), table.dense("epoch")
    if not len(places) and _is(table, _EVALUATES).all() and table.rows > 1 and not np.ptp(epochs):
        # Evaluations at one epoch, with no training between them, are of different models or sets.
        starts = list(range(1, table.rows))
    check_run_count(len(starts))
    # A launch's preamble starts at its banner; what lies before that is the last one's crash.
    cuts = [notices.launch_start(prose, bars, row_lines[row - 1], row_lines[row]) for row in starts]
    launches = []
    for (first, last), (start, end) in zip(
        pairwise([0, *starts, table.rows]), pairwise([0, *cuts, lines]), strict=True
    ):
        rows, own_lines = table.between(first, last), row_lines[first:last]
        trained = own_lines[_is(rows, _TRAINS)]
        own = bars.between(start, end).around(trained if len(trained) else own_lines)
        launch = _Launch(rows, Stretch(start, end, own_lines, own.advances), prose.text(start, end))
        _find_steps(launch, own)
        reach = launch.reached or max(
            launch.of_training("step")[-1:].tolist() or launch.of_training("epoch")[-1:].tolist(), default=0
        )
        launch.stretch = replace(launch.stretch, reach=reach)
        launches.append(launch)
    return launches


def _continues(run: list[_Launch], launch: _Launch) -> bool:
    """A launch that starts well past the run's own start was resumed from a checkpoint."""
    if notices.resumed_from(launch.text):
        return True
    clock = "step" if len(run[0].of_training("step")) and len(launch.of_training("step")) else "epoch"
    first, marks = run[0].of_training(clock)[:1], launch.of_training(clock)[:20]
    if not (len(first) and len(marks)):
        return False
    if len(marks) < 2:
        return bool(marks[0] > first[0] + 0.015)
    return bool(marks[0] > max(first[0], 1.5 * mean(np.diff(marks)) + 0.015))


def _count(value: float) -> int | None:
    return int(value) if 1 <= value <= MAX_STEP else None


def _find_steps(launch: _Launch, own: Bars) -> None:
    table = launch.table.without(TOTAL_STEPS)
    # A short run can end before its first logging step, and print evaluations alone.
    trains = launch.trains if launch.trains.any() else _is(table, _EVALUATES)
    stated = launch.table.columns[TOTAL_STEPS][1][-1] if TOTAL_STEPS in launch.table else 0
    launch.planned_steps, launch.table = _count(stated) or notices.planned_steps(launch.text), table
    total, has_steps = _count(own.total[-1]) if own else None, table.having(["step"])[trains].all()
    ways = [] if has_steps else own.of_rows(table.dense(LINE).astype(np.int64), trains)
    drawn = next((way for way in ways if _keeps_pace(way.done, table.dense("epoch"))), None)
    if not has_steps and drawn is None:
        launch.planned_steps = launch.planned_steps or total
        launch.steps_inferred = _steps_from_epochs(launch, own)
        # Even spacing alone says little of a few rows.
        drawn = None if launch.steps_inferred or trains.sum() < 4 else next(iter(ways), None)
    if drawn is not None:
        logged = table.dense("elapsed_time")
        seconds = np.where(trains & (logged != logged), drawn.seconds, logged)
        launch.table = table.with_column("step", drawn.done).with_column("elapsed_time", seconds)
    if total and "step" in launch.table and total >= np.nan_to_num(launch.table.dense("step")).max():
        launch.planned_steps = launch.planned_steps or total
        furthest = launch.table.dense("step").max() if launch.steps_inferred else 0
        launch.reached = _count(max(own.done[-1], furthest)) if total == launch.planned_steps else None


def _keeps_pace(steps: Floats, epochs: Floats) -> bool:
    """Whether these steps go with the epochs, to within their rounding."""
    steps, epochs = steps[epochs > 0], epochs[epochs > 0]
    per_epoch = steps[-1] / epochs[-1] if len(steps) else 0
    return bool((np.abs(steps - epochs * per_epoch) <= 0.011 * per_epoch + 2).all())


def _steps_from_epochs(launch: _Launch, own: Bars) -> bool:
    """Number evenly spaced rows by the logging interval, where the steps in an epoch can be told."""
    table, trains = launch.table, launch.trains
    marks = table.dense("epoch")[trains]
    if len(marks) < 2 or not 0 <= marks[0] < marks[-1]:
        return False
    for per_epoch in filter(None, (_steps_per_epoch(launch, own), _steps_by_bar(launch, own) / marks[-1])):
        slack = 0.006 * per_epoch + 1
        if marks[-1] < MAX_STEP / per_epoch and (rows := _even_steps(marks * per_epoch, slack)) is not None:
            break
    else:
        return False
    steps, estimates = np.append(0, rows)[trains.cumsum()], np.nan_to_num(table.dense("epoch")) * per_epoch
    # Evaluations at the ends of epochs do not wait for a logging step.
    ends = table.dense("epoch")[_is(table, _EVALUATES)]
    gap = 0.5 if len(ends) > 1 and not (ends % 1).any() and not per_epoch % 1 else slack
    steps = np.where(~trains & (steps + gap < estimates) & (estimates <= MAX_STEP), estimates.round(), steps)
    for row in np.flatnonzero(_is(table, _CLOSES))[:1].tolist():
        if planned := launch.planned_steps or max(int(rows[-1]), round(_summary_steps(table, row))):
            launch.planned_steps = planned
            steps[row] = planned if estimates[row] + slack > 0.98 * planned else steps[row]
    launch.table = table.with_column("step", steps)
    return True


def _steps_by_bar(launch: _Launch, own: Bars) -> float:
    """The last row's step, if a round interval gives as many rows by where the bar ends; or else 0."""
    rows, last_line = int(launch.trains.sum()), launch.table.dense(LINE)[launch.trains][-1]
    if not own or own.lines[-1] < last_line - 1:
        return 0
    done, stated = own.done[-1], notices.planned_steps(launch.text)
    # A full bar may be an evaluation's.
    is_trainings = own.total[-1] == stated if stated else done < own.total[-1]
    interval = done // rows if done >= rows else 0
    interval -= interval % 10 ** math.floor(math.log10(max(interval, 1)))
    return float(rows * interval) if is_trainings and done <= (rows + 1) * interval else 0


def _even_steps(estimates: Floats, slack: float) -> Floats | None:
    """Multiples of the roundest interval that fits, after step 1 if `logging_first_step` is on."""
    for extra in (0, 1):
        counts = np.arange(1.0 - extra, len(estimates) + 1 - extra)
        gap = estimates[-1] / counts[-1]
        for interval, drift in (
            (float(f"{gap:.1g}"), 0.002),
            (float(f"{gap:.2g}"), 0.002),
            (round(gap), 0.01),
        ):
            even = np.maximum(interval * counts, 1)
            is_whole = interval > extra and not interval % 1 and abs(gap - interval) <= 0.02 * interval
            if is_whole and (np.abs(estimates - even) <= slack + drift * even).all():
                return even
    return None


def _summary_steps(table: Table, row: int) -> float:
    steps = float(table.dense("train_runtime")[row]) * float(table.dense("train_steps_per_second")[row])
    if not 0 < steps <= MAX_STEP:
        return 0
    # The speed has three decimals, and whole epochs are all of one length.
    epochs, doubt = float(table.dense("epoch")[row]), 0.0005 * float(table.dense("train_runtime")[row])
    whole = round(steps / epochs) * epochs if epochs >= 1 and epochs.is_integer() else steps
    return whole if abs(whole - steps) <= doubt else steps


def _steps_per_epoch(launch: _Launch, own: Bars) -> float | None:
    banner = notices.banner(launch.text)
    if banner.keys() >= {"dataset_size", "effective_batch_size"}:
        batches = float(banner["dataset_size"].value / banner["effective_batch_size"].value)
        # Releases round a short last batch up or down, and the plan shows which.
        whole = (launch.planned_steps or 0) / (notices.planned_epochs(launch.text) or 1)
        return whole if abs(whole - batches) < 1 and whole else batches
    closings, rates = np.flatnonzero(_is(launch.table, _CLOSES)), launch.of_training("learning_rate")
    # The summary's speed counts the planned steps, which are those run only if nothing stopped it early.
    ran_to_plan = (own and own.done[-1] == own.total[-1]) or (
        len(rates) > 2 and rates[-1] <= min(0.1 * rates.max(), rates[-2] - rates[-1])
    )
    if not (len(closings) and ran_to_plan and (epochs := launch.table.dense("epoch")[closings[0]]) > 0.01):
        return None
    return float((launch.planned_steps or _summary_steps(launch.table, closings[0])) / epochs)


def _rows_with_evaluations(table: Table) -> Floats | None:
    """Each row's number, where evaluations come more often than training rows and so must count too."""
    trains, is_later = _is(table, _TRAINS), np.diff(table.dense("epoch"), prepend=np.nan) > 0
    evaluates = _is(table, _EVALUATES)
    if not trains.any() or not (evaluates[1:] & evaluates[:-1] & is_later[1:]).any():
        return None
    counts = trains | (evaluates & is_later)
    counts[0] = True
    return counts.cumsum().astype(float)


def _run(launches: list[_Launch], source: Source) -> Run:
    last, table, unit = launches[-1], stacked([launch.table for launch in launches]), "step"
    if "step" not in table and len(launches) == 1 and (rows := _rows_with_evaluations(table)) is not None:
        table, unit = table.with_column("step", rows), "row"
    table = table.without(LINE, _KIND)
    state = State(
        max_steps=last.planned_steps,
        global_step=last.reached,
        num_train_epochs=notices.planned_epochs(last.text),
    )
    run = as_run(table.renamed(as_asked({name: name for name in table.columns})), source, state, unit)
    resumes = [step for launch in launches if (step := notices.resumed_from(launch.text))]
    guessed = run.has_steps and any(launch.steps_inferred for launch in launches)
    return replace(
        run,
        source=replace(run.source, repairs=run.source.repairs + ("steps-inferred",) * guessed),
        restarts=tuple(sorted({*(resumes or run.restarts)}))
        if run.has_steps
        else tuple(accumulate(int(launch.trains.sum()) for launch in launches[:-1])),
        given=notices.banner(last.text),
    )
