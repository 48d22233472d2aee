"""Console output of a training job, as saved or pasted."""

import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from runlore.engines import PLAIN, TRANSFORMERS, Engine, engines, recognise
from runlore.errors import RunloreError
from runlore.readers.clocks import leading_rows
from runlore.readers.limits import MAX_STEP
from runlore.readers.text import notices
from runlore.readers.text.bars import Bars, bars_in
from runlore.readers.text.launches import are_trainers_rows, kind_of, trainer_runs
from runlore.readers.text.notebook_bar import is_notebook_bar, with_notebook_bar
from runlore.readers.text.notices import Stretch
from runlore.readers.text.pairs import EPOCH, STEP, is_metric
from runlore.readers.text.printed import printed_tables
from runlore.readers.text.scanner import BARE, Block, Scanner
from runlore.readers.text.shapes import DONE, TOTAL
from runlore.readers.tracked import LINE, Recording, grouped, run_of, without_roles
from runlore.run import Run, Source, State, numbered

_ESCAPES = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_TRAINING_BAR = re.compile(r"(?i)\W*#%|.*\b(?:train\w*|steps?|iter\w*)\b")
_MOST_KINDS_SHOWN = 40

_Found = list[tuple[Run, list[Stretch]]]


class Console:
    def __init__(self) -> None:
        self._scanner = Scanner()

    def feed(self, text: str) -> None:
        self._scanner.feed(_plain_text(text, self._scanner.repairs))

    def runs(self, rest: str, source: Source) -> list[Run]:
        """Every run in the text, in order; none if it has neither rows nor a crash."""
        scanner = self._scanner.finished(_plain_text(rest, repairs := list(source.repairs)))
        blocks, repairs = scanner.blocks(), list(dict.fromkeys([*repairs, *scanner.repairs]))
        engine, bars = _engine_of(blocks, scanner), bars_in(blocks)
        form = "verl" if engine.name == "verl" else "console"
        source = replace(source, format=form, engine=engine.name, repairs=tuple(repairs))
        if engine is TRANSFORMERS and are_trainers_rows(blocks):
            found = trainer_runs(blocks, bars, scanner.prose, scanner.lines, source)
        else:
            found = _printed_runs(_with_bare_loss(blocks), bars, scanner, source, engine)
        runs = notices.annotated(found or _without_rows(blocks, scanner.lines, source), scanner.prose)
        if not (found or runs[0].crash or runs[0].harmless or runs[0].loss_scales):
            _refuse_unnamed(blocks)
            return []
        return numbered(runs)


def _plain_text(text: str, repairs: list[str]) -> str:
    """Without what a terminal or a failed write put in."""
    if "\x1b" in text:
        text = _ESCAPES.sub("", text)
        repairs += ["colour-codes"] * ("colour-codes" not in repairs)
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    if "\0" in text:
        # The line that the zeros cut is dropped.
        *cut, last = re.split("\0+", re.sub("\0(?<!\0\0)(?!\0)", "", text))
        text = "".join(piece[: piece.rfind("\n") + 1] for piece in cut) + last
        repairs += ["zero-filled"] * ("zero-filled" not in repairs)
    return re.sub("\b+", "\n", text) if "\b" in text else text


def _engine_of(blocks: list[Block], scanner: Scanner) -> Engine:
    rows = sorted(
        (b for b in blocks if any(map(is_metric, b.values)) or b.shape.is_dict), key=len, reverse=True
    )
    # A dump of settings, printed once, can hold any engine's keys.
    rows = [
        block for block in rows[:_MOST_KINDS_SHOWN] if len(block) > 1 or len(rows[0]) < 10 or kind_of(block)
    ]
    keys = dict.fromkeys(
        key for block in rows + [b for b in blocks if b.shape.is_boxed] for key in block.values
    )
    engine = recognise(keys, (block.shape.text[:500] for block in rows))
    if engine is PLAIN and not rows:
        paths = re.findall(r"-packages[/\\](\S{1,100})", scanner.prose.text(0, scanner.lines))[:500]
        frames = (path.replace("\\", "/") for path in paths)
        return next(
            (e for frame in frames for e in engines() if e.package and re.match(e.package, frame)), PLAIN
        )
    return engine


def _with_bare_loss(blocks: list[Block]) -> list[Block]:
    """Numbers without a name could be anything. But whatever they are, they must not explode or turn NaN."""
    if len(blocks) == 1 and BARE in blocks[0].values and len(values := blocks[0].values[BARE]) > 2:
        explodes = (values[1:] > 2 * values[:-1]).all() and values[-1] > 1e6 * values[0] > 0
        if explodes or not np.isfinite(values[-2:]).any():
            return [replace(blocks[0], values={"unnamed loss": values})]
    return blocks


def _printed_runs(
    blocks: list[Block], bars: Bars, scanner: Scanner, source: Source, engine: Engine
) -> _Found:
    above_tables = [block for block in blocks if engine is TRANSFORMERS and is_notebook_bar(block)]
    blocks = [block for block in blocks if block not in above_tables]
    groups = [
        group
        for table in printed_tables(blocks, engine, notices.stage_headings(scanner.prose))
        for group in grouped([Recording(table)], engine, is_printed=True)
    ]
    if not groups:
        return []
    launches = [launch for group in groups for launch in group]
    lines = [launch.table.dense(LINE).astype(np.int64) for launch in launches]
    cuts = [
        notices.launch_start(scanner.prose, bars[:0], one[-1], other[0]) for one, other in pairwise(lines)
    ]
    stretches = {}
    for launch, rows, (start, end) in zip(launches, lines, pairwise([0, *cuts, scanner.lines]), strict=True):
        reach = float(launch.table.dense("step")[leading_rows(launch.table)][-1:].sum())
        stretches[id(launch)] = Stretch(
            start, end, rows, np.intersect1d(rows[-200:], bars.lines[-1000:]), reach
        )
    found, end_of_last = [], 0
    for group in groups:
        own = [stretches[id(launch)] for launch in group]
        # The bar of a run's last launch stands between its rows and those before them.
        after = int(own[-2].rows[-1]) if len(own) > 1 else end_of_last
        run = with_notebook_bar(run_of(group, source, engine), above_tables, after, int(own[-1].rows[0]))
        found.append((_without_stale_losses(run), own))
        end_of_last = int(own[-1].rows[-1])
    last = found[-1][0]
    # These engines' rows stand beside a bar of the whole plan.
    if engine.name in ("transformers", "verl") and last.has_steps and not last.state.max_steps:
        totals = bars.around(lines[-1]).total[-1:]
        if len(totals) and last.last_step <= totals[0] <= MAX_STEP:
            found[-1] = replace(last, state=replace(last.state, max_steps=int(totals[0]))), found[-1][1]
    return found


def _without_stale_losses(run: Run) -> Run:
    """A table that opens with "No log" evaluates more often than it logs, and repeats the last loss."""
    loss, held_out = run["loss"], run.signal("eval_loss", "score")
    if not (run.is_trainers and len(loss) and len(held_out) and held_out.steps[0] < loss.steps[0]):
        return run
    is_new = np.append(True, loss.values[1:] != loss.values[:-1]) | (loss.values == 0)
    # A loss that stays for longer than the table took to show its first is really frozen.
    if np.diff(np.flatnonzero(is_new), append=len(loss)).max() > len(held_out.between(0, loss.steps[0])) + 1:
        return run
    return replace(run, metrics={**run.metrics, "loss": loss[is_new]})


def _without_rows(blocks: list[Block], lines: int, source: Source) -> _Found:
    """A crash or a warning. A bar may still show how far training got."""
    drawn = [
        b for b in blocks if DONE in b.values and EPOCH not in b.values and _TRAINING_BAR.match(b.shape.text)
    ]
    state, none = State(), np.empty(0, np.int64)
    if drawn and 1 <= (last := max(drawn, key=lambda block: block.lines[-1])).values[TOTAL][-1] <= MAX_STEP:
        done, total = last.values[DONE][-1], last.values[TOTAL][-1]
        state = State(global_step=int(done), max_steps=int(total)) if done < total else state
    return [(Run(source, {}, 0, state), [Stretch(0, lines, none, none)])]


def _refuse_unnamed(blocks: list[Block]) -> None:
    block = max(blocks, key=len, default=None)
    keys = [key for key in (block.values if block else ()) if key not in (STEP, EPOCH) and key[0] != "#"]
    if block and len(block) > 2 and keys == [BARE]:
        raise RunloreError("its numbers have no name. If they are a training loss, pass --metric value=loss")
    if block and len(block) > 2 and (keys := [key for key in keys if not key.startswith("total_")]):
        raise without_roles(keys)
