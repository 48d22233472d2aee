"""Picks a run's rows from all that a loop printed: one kind of line for each role, each row once."""

from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import numpy as np

from runlore.engines import Engine
from runlore.readers.clocks import TOTAL_EPOCHS, TOTAL_STEPS, leading_rows
from runlore.readers.columns import Table
from runlore.readers.text.bars import commonest
from runlore.readers.text.blocks import joined, of_one_rank
from runlore.readers.text.crashes import crash_in
from runlore.readers.text.pairs import BATCH, BATCHES, EPOCH, STEP
from runlore.readers.text.scanner import Block
from runlore.readers.text.shapes import DONE, RANK, TOTAL
from runlore.readers.tracked import LINE, standardised
from runlore.roles import (
    HELD_OUT_WORDS,
    TRAINING_WORDS,
    assign,
    direction_of,
    is_held_out,
    is_loss_term,
    role_of,
    words,
)
from runlore.stats import Flags, Floats, mean

_COUNTERS = (STEP, EPOCH, BATCH, BATCHES, TOTAL_STEPS, TOTAL_EPOCHS, RANK, DONE, TOTAL)
_LEADING_ROLES = ("reward", "loss", "accuracy", "eval_loss", "score", "chosen_reward", "kl")
_MOST_STAGES = 20
# Marks a row of one evaluation batch, where no mean of the batches is printed.
_ONE_BATCH = "#one-batch"

# Lines that are one kind of row, though some have keys that others lack.
_Family = list[Block]


def printed_tables(blocks: list[Block], engine: Engine, headings: list[int]) -> list[Table]:
    """One for each stage, such as pre-training and then fine-tuning, that has a heading or its own lines."""
    named = [_named(block, engine) for block in blocks]
    stages = sorted(filter(_is_stage, _families(named, "loss")), key=lambda family: family[0].lines[0])
    cuts, reach = [0], -1
    for family in stages:
        if 0 <= reach < family[0].lines[0] and _names_training(family[0]):
            cuts.append(reach + 1)
        reach = max(reach, *(block.lines[-1] for block in family))
    for heading in headings:
        if any(2 < b.lines.searchsorted(heading) < len(b) - 2 for family in stages for b in family):
            cuts = sorted({*cuts, heading})
    tables = []
    for start, end in pairwise([*cuts[:_MOST_STAGES], np.inf]):
        own = [part for block in named if (part := block.between(start, end))]
        if leader := _leader(own):
            tables.append(_table(own, leader, engine))
    return [table for table in tables if table.rows]


def _is_stage(family: _Family) -> bool:
    return _rows(family) >= 10 and bool({STEP, EPOCH} & family[0].values.keys())


def _names_training(block: Block) -> bool:
    """A closing test can print a counter and a loss too."""
    return block.shape.split == "train" or "learning_rate" in block.values


def _table(named: list[Block], leader: _Family, engine: Engine) -> Table:
    # A table's rows are all of one kind, whichever cells they leave empty.
    leader += [b for b in named if b not in leader and b.shape.text == leader[0].shape.text]
    chosen = _chosen([_with_bare_splits(block, leader) for block in named], leader)
    table = joined([_counted(block, leader) for block in chosen])
    keys = {name: b.logged_as.get(name, name) for b in chosen[::-1] for name in b.values}
    table = replace(table, logged_as={name: key for name, key in keys.items() if name != key})
    if engine.blanks_losses and (blank := (table.dense("loss") < 0) | (table.dense("eval_loss") < 0)).any():
        table = table.where(~blank) if not blank.all() else table.without("loss", "eval_loss")
    table = _with_headings(_of_the_run(table), named)
    table = _each_row_once(
        _with_epochs(_of_training_passes(table)), engine, any(DONE in b.values for b in leader)
    )
    return table.without(BATCH, BATCHES, _ONE_BATCH)


def _named(block: Block, engine: Engine) -> Block:
    everywhere = np.arange(len(block))
    if not any(map(is_loss_term, block.values)) and not engine.roles.keys() & block.values.keys():
        # On a line without the training loss, these come from an evaluation.
        block = replace(
            block, values={"val " * _is_task_score(key) + key: own for key, own in block.values.items()}
        )
    table = standardised(
        Table(len(block), {key: (everywhere, own) for key, own in block.values.items()}), engine
    )
    return replace(
        block, values={name: own for name, (_, own) in table.columns.items()}, logged_as=table.logged_as
    )


def _is_task_score(key: str) -> bool:
    own = {*words(key)} if len(words(key)) <= 3 else set()
    return bool(own & {"map", "miou", "bleu", "wer", "cer", "psnr", "ssim", "auc", "f1"}) and not (
        is_held_out(key) or own & TRAINING_WORDS
    )


def _roles(block: Block) -> dict[str, str]:
    """The leading key of each role. Where a loss comes only in terms, "terms" has the first."""
    roles: dict[str, str] = {role: keys[0] for role, keys in assign(tuple(block.values)).items()}
    terms = [key for key in block.values if (role_of(key) or [None])[0] == "loss"]
    return roles | ({"terms": terms[0]} if terms and "loss" not in roles else {})


def _families(blocks: list[Block], role: str) -> list[_Family]:
    families = defaultdict(list)
    for block in blocks:
        if key := _roles(block).get(role):
            counters = {STEP, EPOCH, BATCH, DONE} & block.values.keys()
            families[block.logged_as.get(key, key), frozenset(counters)].append(block)
    return list(families.values())


def _rows(family: _Family) -> int:
    return sum(map(len, family))


def _is_row(family: _Family, role: str) -> bool:
    """Prose and source code have numbers after such words too, but once, and mostly round ones."""
    block = family[0]
    value, is_counted = block.values[_roles(block)[role]][0], {STEP, EPOCH, BATCH, DONE} & block.values.keys()
    if not np.isfinite(value):
        return True
    is_measured = bool(value % 1)
    return (
        bool(is_counted)
        or _rows(family) > 2
        or (block.shape.is_marked and (is_measured or block.shape.is_dict))
    )


def _leader(blocks: list[Block]) -> _Family | None:
    """The lines that training prints most often. A bar's values are stale or smoothed, so others go first."""

    def merit(family: _Family, role: str) -> tuple[bool, bool, float]:
        rows, key = _rows(family), _roles(family[0])[role]
        is_term = (role_of(key) or ("", 0))[1] >= 100
        weight = (
            rows * (1 + len(_roles(family[0])) / 4) * (0.3 if is_term else 1) * (3 if role == "reward" else 1)
        )
        return rows > 2, DONE not in family[0].values or rows < 3, weight

    for roles in (("loss", "reward", "terms"), *((role,) for role in _LEADING_ROLES[2:])):
        found = [(merit(f, role), f) for role in roles for f in _families(blocks, role) if _is_row(f, role)]
        if found:
            return max(found, key=lambda candidate: candidate[0])[1]
    # Whatever is printed for both splits is a metric, though its name does not tell what.
    paired = [
        block
        for block in blocks
        if len(block) > 2
        and any(map(is_held_out, block.values))
        and any(TRAINING_WORDS & {*words(key)} for key in block.values)
    ]
    # And whatever a step's line holds, it must not be NaN.
    broken = [
        block
        for block in blocks
        if block.values.keys() & {STEP, EPOCH}
        and any(np.isnan(own[-1]) for k, own in block.values.items() if k not in _COUNTERS)
    ]
    found_blocks = (
        paired
        or [block for block in blocks if block.shape.is_boxed and any(map(is_loss_term, block.values))]
        or broken
    )
    return [max(found_blocks, key=len)] if found_blocks else None


def _with_bare_splits(block: Block, leader: _Family) -> Block:
    """In "train 2.76 val 2.82" both are losses, if the first is the training loss of that moment."""
    lead, held_out = leader[0], next((key for key in block.values if key in HELD_OUT_WORDS), None)
    if block in leader or not (held_out and "train" in block.values and "loss" in lead.values):
        return block
    beside = lead.values["loss"][lead.lines.searchsorted(block.lines).clip(max=len(lead) - 1)]
    is_loss = mean(np.isclose(block.values["train"], beside, rtol=0.25)) > 0.6
    return (
        replace(block, values={"eval_loss" if k == held_out else k: v for k, v in block.values.items()})
        if is_loss
        else block
    )


def _chosen(blocks: list[Block], leader: _Family) -> list[Block]:
    """The leader's lines, and of the others the keys whose roles they fill best."""
    first, last = min(b.lines[0] for b in leader), max(b.lines[-1] for b in leader)
    led = {role for block in leader for role in _roles(block)} | {"terms"}
    # Settings come before the rows and summaries after them, where only an evaluation is a row.
    others = [
        block
        for block in blocks
        if block not in leader
        and (
            (block.lines[-1] > first and (block.lines[0] < last or _rows(leader) < 3))
            or (
                any(map(is_held_out, _roles(block).values()))
                and (block.lines[-1] > first or STEP in block.values)
            )
        )
    ]
    kept: dict[Block, set[str]] = defaultdict(set)
    for role in {role for block in others for role in _roles(block)} - led:
        families = [
            family
            for family in _families(others, role)
            if _is_row(family, role) or _rows(leader) < 3 or _rows(family) > 1
        ]
        for family in _fullest(families, role):
            for block in family:
                kept[block] |= {key for key in block.values if (role_of(key) or [None])[0] == role}
    # A loop that stops at a NaN often says so in a line of another kind.
    for block in (b for b in blocks if b not in leader and b.lines[0] > last and "loss" in b.values):
        # Without a counter it has no place among the rows, and the crash that it tells of is enough.
        is_told = not block.values.keys() & {STEP, EPOCH} and _rows(leader) > 2 and crash_in(block.shape.text)
        if "loss" in leader[0].values and not np.isfinite(block.values["loss"]).any() and not is_told:
            kept[block].add("loss")
    for block in (b for b in blocks if b not in leader and "loss" not in b.values):
        kept[block] |= {
            key for key, own in block.values.items() if is_loss_term(key) and not np.isfinite(own[-1])
        }
    taken = {key for block in leader for key in block.values}
    chosen = list(leader)
    for block, keys in sorted(kept.items(), key=lambda item: item[0].lines[0]):
        keys |= {key for key in block.values if not role_of(key) and key not in taken} if keys else set()
        if keys:
            chosen.append(
                replace(block, values={k: v for k, v in block.values.items() if k in keys or k in _COUNTERS})
            )
    return chosen


def _fullest(families: list[_Family], role: str) -> list[_Family]:
    """One family for each key. A key that is logged far less often than another is a closing test."""
    by_key = defaultdict(list)
    for family in families:
        by_key[_roles(family[0])[role]].append(family)

    def is_by_batch(family: _Family) -> bool:
        return bool({BATCH, DONE} & family[0].values.keys())

    best = [max(own, key=lambda f: (_rows(f) > 1, not is_by_batch(f), _rows(f))) for own in by_key.values()]
    most = max((_rows(family) for family in best if not is_by_batch(family)), default=0)
    return [family for family in best if 2 * _rows(family) >= most]


def _counted(block: Block, leader: _Family) -> Block:
    """With the leader's way of counting as `step`. Another line's batches are no steps."""
    values, own = dict(block.values), leader[0].values
    if DONE in values and BATCH not in values:
        values[BATCH], values[BATCHES] = values[DONE], values[TOTAL]
    is_evaluation = not {"loss", "reward"} & _roles(block).keys() and block not in leader
    if STEP not in own and BATCH in values and not is_evaluation:
        values |= {STEP: values[BATCH]} | ({TOTAL_STEPS: values[BATCHES]} if BATCHES in values else {})
    elif block not in leader:
        values.pop(TOTAL_STEPS, None)
    if is_evaluation and BATCH in values and DONE not in values and not block.shape.has_means:
        values[_ONE_BATCH] = np.ones(len(block))
    return replace(block, values=values)


def _of_the_run(table: Table) -> Table:
    """Of one rank. A number that opens each row and always grows is no rank, but its step."""
    leads = leading_rows(table)
    ranks = table.dense(RANK)
    if STEP not in table and EPOCH not in table and leads.sum() > 2 and (np.diff(ranks[leads]) > 0).all():
        return table.with_column(STEP, ranks).without(RANK)
    return of_one_rank(table, leads)


def _with_headings(table: Table, blocks: list[Block]) -> Table:
    """Rows that lack a counter take it from a line of its own, such as "Epoch 2/20"."""
    leads, lines = leading_rows(table), table.dense(LINE)
    for counter, total in ((EPOCH, TOTAL_EPOCHS), (STEP, TOTAL_STEPS)):
        candidates = [b for b in blocks if counter in b.values and not {"loss", "reward"} & _roles(b).keys()]
        if table.having([counter])[leads].any() or not candidates:
            continue
        heading = max(candidates, key=lambda b: (len(b) > 1, total in b.values, not _roles(b), len(b)))
        # A step that is printed far less often than the rows cannot place them, nor one line many epochs.
        if len(heading) < (0.5 if counter == STEP else 0) * leads.sum() or (
            len(heading) == 1 and heading.lines[0] > lines[leads][0]
        ):
            continue
        marks, counts = heading.lines, heading.values[counter]
        if heading.shape.is_boxed:
            # A box holds its step anywhere, so each of its lines takes the nearest.
            nearest = ((marks[1:] + marks[:-1]) / 2).searchsorted(lines + mean(marks[:1] - lines[leads][:1]))
            own = counts[nearest]
        elif lines[leads][0] < marks[0] and lines[leads][-1] < marks[-1]:
            own = counts[marks.searchsorted(lines).clip(max=len(marks) - 1)]
        else:
            above = marks.searchsorted(lines, side="right") - 1
            own = np.where(above >= 0, counts[above], max(counts[0] - 1, 0))
        logged = table.dense(counter)
        table = table.with_column(counter, np.where(logged == logged, logged, own))
        if total in heading.values:
            table = table.with_column(
                total, heading.values[total][(marks.searchsorted(lines, side="right") - 1).clip(0)]
            )
    return table


def _of_training_passes(table: Table) -> Table:
    """An evaluation or a prediction often draws the training's own line, over another number of batches."""
    leads, totals, epochs = leading_rows(table), table.dense(BATCHES), np.nan_to_num(table.dense(EPOCH))
    drawn = np.flatnonzero(leads & (totals == totals))
    if len(drawn) < 2 or not np.ptp(totals[drawn]):
        return table
    kept, is_evaluated = np.ones(table.rows, bool), table.having(filter(is_held_out, table.columns))
    for rows in np.split(drawn, np.flatnonzero(np.diff(epochs[drawn]) < 0)[:1000] + 1):
        telling = rows[is_evaluated[rows]]
        kept[rows] = totals[rows] == commonest(totals[telling if len(telling) else rows])
    return table.where(kept)


def _with_epochs(table: Table) -> Table:
    """Where no epoch is printed, a counter that goes back while the loss goes on has begun one."""
    leads = leading_rows(table)
    steps, losses = table.dense(STEP)[leads], table.dense("loss")[leads]
    if table.having([EPOCH])[leads].any() or not len(turns := np.flatnonzero(np.diff(steps) < 0) + 1):
        return table
    goes_on = np.abs(losses[turns] - losses[turns - 1]) <= np.abs(losses[turns] - losses[0])
    is_batch = table.having([BATCH])[leads].all()
    if not is_batch and not (len(turns) > 1 and mean(goes_on) > 0.6 and (steps[turns] <= steps[0]).all()):
        return table
    begins = np.zeros(table.rows)
    begins[np.flatnonzero(leads)[turns]] = 1
    return table.with_column(EPOCH, 1 + begins.cumsum())


def _each_row_once(table: Table, engine: Engine, is_bar: bool) -> Table:
    leads = leading_rows(table)
    steps, epochs = (np.nan_to_num(table.dense(name)[leads]) for name in (STEP, EPOCH))
    main = table.dense(next((name for name in ("loss", "reward") if name in table), LINE))[leads]
    ends_epoch, moves = np.append(np.diff(epochs) != 0, True), np.append(main[1:] != main[:-1], True)
    passes = int(ends_epoch.sum())
    is_stale = is_bar and passes > 2 and moves.sum() <= 2 * passes
    if (engine.running_means or is_stale) and EPOCH in table and (passes > 2 or STEP not in table):
        kept = ends_epoch
        totals = table.dense(TOTAL_STEPS)[leads]
        # The mean of part of an epoch is no row, unless it shows a NaN.
        kept[-1] = not (steps[-1] < totals[-1] and np.isfinite(main[-1]))
    elif STEP in table and not engine.rounded_steps:
        kept = ends_epoch | np.append(np.diff(steps) != 0, True)
        # A bar is first drawn with the values that the last epoch left.
        kept &= ~((steps == 0) & is_bar & ~np.roll(moves, 1))
        if kept.sum() < 2 < len(kept) and not is_bar and moves.sum() > 1:
            kept = moves
        elif not is_bar and "loss" in table:
            kept = _preferring(~np.isfinite(main), kept)
    else:
        kept = ends_epoch | moves | (EPOCH not in table)
    rows = ~leads
    rows[leads] = kept if kept.any() else True
    table = table.where(rows)
    # A held-out loss that mostly repeats, and yet changes, is carried over from the last evaluation.
    news = (
        _changes(table.columns["eval_loss"][1])
        if "eval_loss" in table and STEP in table
        else np.ones(1, bool)
    )
    repeats = is_bar or engine.repeats_evaluations or 1 < news.sum() < 0.4 * len(news)
    return _each_evaluation_once(table, leading_rows(table), repeats)


def _preferring(broken: Flags, lasts: Flags) -> Flags:
    """Of the rows that ranks print for one step, the last that is broken, or else the last."""
    rows, places = np.flatnonzero(lasts), np.flatnonzero(broken)
    rows[rows.searchsorted(places)] = places
    kept = np.zeros(len(lasts), bool)
    kept[rows] = True
    return kept


def _each_evaluation_once(table: Table, leads: Flags, repeats: bool) -> Table:
    """Its last batch's line has the mean of all. And a bar repeats an evaluation until the next."""
    columns, before = dict(table.columns), leads.cumsum()
    is_one_batch = table.having([_ONE_BATCH])
    for name, (places, values) in table.columns.items():
        if not (is_held_out(name) and direction_of(name)) and not name.endswith("_epoch"):
            continue
        if repeats and leads[places].all():
            kept = _changes(values)
        else:
            counts = np.nan_to_num(
                table.dense(STEP)[places] * ~table.having([BATCH])[places]
            ) + np.nan_to_num(table.dense(EPOCH)[places])
            kept = np.append((np.diff(before[places]) != 0) | (np.diff(counts) != 0), True)
            if is_one_batch[places].all():
                passes = np.append(0, kept[:-1].cumsum())
                values = (np.bincount(passes, values) / np.bincount(passes))[passes]
        columns[name] = (places[kept], values[kept])
    return replace(table, columns=columns)


def _changes(values: Floats) -> Flags:
    is_nan = values != values
    return np.append(True, (values[1:] != values[:-1]) & ~(is_nan[1:] & is_nan[:-1]))
