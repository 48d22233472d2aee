"""From blocks of like lines to one table, in the order in which they were printed."""

import numpy as np

from runlore.readers.columns import Column, Table
from runlore.readers.limits import check_metric_count
from runlore.readers.text.bars import commonest
from runlore.readers.text.scanner import Block
from runlore.readers.text.shapes import DONE, RANK, SECONDS, TOTAL
from runlore.readers.tracked import LINE
from runlore.stats import Flags


def joined(blocks: list[Block]) -> Table:
    """Without the numbers of their bars."""
    lines = np.sort(np.concatenate([block.lines for block in blocks]), kind="stable")
    everywhere, parts = np.arange(len(lines)), dict[str, list[Column]]()
    for block in blocks:
        places = everywhere if len(blocks) == 1 else lines.searchsorted(block.lines)
        for key, values in block.values.items():
            parts.setdefault(key, []).append((places, values))
    check_metric_count(len(parts))
    columns = {LINE: (everywhere, lines.astype(float))}
    for key, own in parts.items():
        places, values = own[0]
        if len(own) > 1:
            places, values = (np.concatenate(side) for side in zip(*own, strict=True))
            order = places.argsort(kind="stable")
            places, values = everywhere if len(places) == len(lines) else places[order], values[order]
        columns[key] = (places, values)
    return Table(len(lines), columns).without(DONE, TOTAL, SECONDS)


def of_one_rank(table: Table, trains: Flags) -> Table:
    """A line number or a relaunch's process id is no rank: each comes in one stretch."""
    ranks, table = table.dense(RANK), table.without(RANK)
    labels = ranks[trains & (ranks == ranks)]
    if not len(labels) or not np.ptp(labels):
        return table
    stretches, losses = 1 + int((np.diff(labels) != 0).sum()), table.dense("loss")[trains]
    are_copies = 2 * len(np.unique(losses)) <= len(labels) == stretches
    if stretches > len(np.unique(labels)) or are_copies:
        # A NaN on one rank must not go unseen.
        broken = ranks[trains & (ranks == ranks) & table.having(["loss"]) & ~np.isfinite(table.dense("loss"))]
        return table.where((ranks != ranks) | (ranks == commonest(broken if len(broken) else labels)))
    return table
