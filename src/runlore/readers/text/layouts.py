"""Tables that are not a column for each metric: a value a row, several runs side by side, or one curve."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from runlore.errors import RunloreError
from runlore.readers.columns import Table
from runlore.readers.limits import check_metric_count
from runlore.readers.names import KEY_LABELS, RUN_LABELS, asked_roles, is_telling, plain, usual_names
from runlore.readers.timeline import row_kind
from runlore.readers.tracked import Recording
from runlore.readers.trees import name_of

# A W&B chart names its columns "<run> - <metric>", each with a minimum and a maximum.
CHARTED = re.compile(r"(?:Group: )?(.+) - (\S+?)(__MIN|__MAX)?", re.I)
_KINDS = ("training", "evaluation", "summary")


def recordings_of(table: Table) -> list[Recording]:
    names = {new: old for old, new in usual_names(table.columns).items()}
    if names.keys() >= {"step", "value"} and (
        labels := [names[n] for n in KEY_LABELS if names.get(n) in table.words]
    ):
        return [Recording(_widened(table, labels[0], names))]
    charted: dict[str, dict[str, str]] = defaultdict(dict)
    for name in table.columns:
        if (found := CHARTED.fullmatch(name)) and not found[3]:
            charted[found[1]][name] = found[2]
    if not charted:
        return [Recording(table)]
    axis = {n: _axis(table, n) for n in table.columns if not CHARTED.fullmatch(n)}
    return [
        Recording(replace(table.where(table.having(own)).renamed(axis | own), logged_as={}), name=run)
        for run, own in charted.items()
    ]


def _axis(table: Table, name: str) -> str:
    """W&B's own "Step" counts calls, unless the loop passed its step: then it moves in even strides."""
    if name.lower() != "step":
        return name
    strides = np.diff(table.columns[name][1])
    is_passed = len(strides) > 2 and strides.min() > 2 and not np.ptp(strides[:-1])
    return "step" if is_passed or "step" in map(plain, asked_roles()) else "_step"


def _widened(table: Table, label: str, names: dict[str, str]) -> Table:
    """From one value a row, as MLflow and tbparse export them."""
    table = table.where(
        table.having([names["step"]]) & table.having([names["value"]]) & table.having([label])
    )
    keys = [key.strip() for key in table.words[label]]
    check_metric_count(len(keys))
    usual, codes = usual_names(keys), table.dense(label).astype(np.int64)
    run = next((names[name] for name in RUN_LABELS if name in names), "")
    kinds = np.array([_KINDS.index(row_kind(usual.get(key, key))) for key in keys], np.int64)[codes]
    marks = np.column_stack([np.nan_to_num(table.dense(run)), table.dense(names["step"]), kinds])
    values = table.dense(names["value"])
    columns = {
        key: (own, values[own]) for code, key in enumerate(keys) if len(own := np.flatnonzero(codes == code))
    }
    columns |= {name: table.columns[name] for name in (names["step"], run) if name in table}
    rows = np.unique(marks, axis=0, return_inverse=True)[1].ravel()
    return Table(table.rows, columns, {run: table.words[run]} if run in table.words else {}).moved(rows)


def is_one_curve(header: list[str]) -> bool:
    return [plain(name) for name in header] == ["wall_time", "step", "value"]


def one_curve(table: Table, path: str) -> Table:
    """TensorBoard's page saves one curve, and has its name only in the file's."""
    if any(plain(key) == "value" for key in asked_roles()):
        return table
    tag = re.sub(r"^.*[-_]tag[-_]|(?: ?\(\d+\))?(?:\.(?:csv|json|gz))+$", "", name_of(path))
    # Without a tag, the file is named after its run, which says nothing of the curve.
    if not is_telling(usual_names([tag]).get(tag, "")) or len(tag) > 40:
        raise RunloreError(
            "it is one TensorBoard curve without its name; say what it is, as in --metric Value=loss"
        )
    return replace(table.renamed({n: tag if plain(n) == "value" else n for n in table.columns}), logged_as={})
