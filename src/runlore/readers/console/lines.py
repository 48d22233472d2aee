"""The rows that a Trainer prints as Python dicts, one copy of each."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from runlore.readers.columns import parse_duration
from runlore.roles import is_held_out, is_training_row, role_of, words

# One level of nesting is allowed for a metric that is itself a dict.
_DICT = re.compile(r"""\{\s*['"][^{}]*(?:\{[^{}]*\}[^{}]*){0,50}\}""")
_NESTED = re.compile(r"\{[^{}]*\}|(?<=:) ?\[[^\[\]]*\]")
# A metric library gives each score in a dict of its own.
_ONE_SCORE = re.compile(r"""\{['"]\w{1,40}['"]: ([^{},]{1,60})\}""")
_PAIR = re.compile(r"""(['"])([^'"]{1,200})\1\s*:\s*('[^']*'|"[^"]*"|[\w.]{1,30}\([^()]*\)|[^,'"]*)""")
_WRAPPED = re.compile(r"[\w.]+\(\s*([^,()]+)")
_RANK = re.compile(
    r"\[(?:rank|default) ?\d+\]|\brank[ =:]?\d+|^ *\d{1,4}: |^[\w.-]{1,60}: (?=$)|\bpid=\d+", re.I
)
_CLOCK_KEYS = ("elapsed_time", "remaining_time")


@dataclass
class Row:
    values: dict[str, float]
    # Where it lies in the text.
    start: int
    end: int
    rank: str = ""
    # transformers 5 prints values as strings of four digits.
    quoted: bool = False

    @cached_property
    def trains(self) -> bool:
        return "ppo/loss/total" in self.values or is_training_row(
            # A printed dict of arguments has a learning rate too.
            tuple(name for name in self.values if role_of(name) != ("learning_rate", 0))
        )

    @property
    def closes(self) -> bool:
        return not self.trains and "train_runtime" in self.values


def dict_rows(text: str) -> list[Row]:
    rows = []
    for found in _DICT.finditer(text):
        # A terminal wraps a long line anywhere, even inside a number.
        body = _NESTED.sub("", _ONE_SCORE.sub(r"\1", found[0][1:-1])).replace("\n", "")
        row = Row({}, *found.span())
        for _, name, cell in _PAIR.findall(body):
            _add_cell(row, name, cell.strip())
        if row.trains or row.closes or any(_is_evaluation(name) for name in row.values):
            before = text[max(0, row.start - 200) : row.start].rpartition("\n")[2]
            row.rank = rank[0].strip() if (rank := _RANK.search(before)) else ""
            rows.append(row)
    return rows


def _is_evaluation(name: str) -> bool:
    return is_held_out(name) and words(name)[-1] in ("loss", "runtime")


def _add_cell(row: Row, name: str, cell: str) -> None:
    text = wrapped[1] if (wrapped := _WRAPPED.match(cell)) else cell.strip("'\"")
    if name == "global_step/max_steps":
        if counts := re.fullmatch(r"(\d{1,15})/(\d{1,15})", text):
            row.values |= {"step": float(counts[1]), "total_steps": float(counts[2])}
    elif name in _CLOCK_KEYS and cell != text:
        if (seconds := parse_duration(text)) is not None:
            row.values[name] = seconds
    else:
        try:
            value = float(text)
        except ValueError:
            return
        # One shared NaN, so that equal rows compare equal.
        row.values["step" if name in ("current_steps", "global_step") else name] = (
            math.nan if value != value else value
        )
        row.quoted |= name == "loss" and cell.startswith("'")


def without_copies(rows: list[Row]) -> list[Row]:
    """Drop what other ranks, hosts or loggers printed again."""
    ranks = Counter(row.rank for row in rows if row.rank and row.trains)
    if len(ranks) > 1 and _ranks_overlap(rows):
        lead = ranks.most_common(1)[0][0]
        rows = [row for row in rows if row.rank in ("", lead)]
    groups = [list(group) for _, group in groupby(rows, lambda row: row.values)]
    # Equal rows can be real (a dead run), so they count as copies only if most rows have as many.
    sizes = Counter(len(group) for group in groups if group[0].trains)
    usual, times = sizes.most_common(1)[0] if sizes else (1, 0)
    copies = usual if times > max(1, sizes.total() / 2) else 1
    kept: list[Row] = []
    for group in groups:
        for row in group[::copies] if group[0].trains else group[:1]:
            if kept and _same_step_again(kept[-1], row):
                poorer, richer = sorted((kept[-1].values, row.values), key=len)
                kept[-1].values = poorer | richer
            else:
                kept.append(row)
    return kept


def _ranks_overlap(rows: list[Row]) -> bool:
    """Whether the prefixes mark ranks. A line number or a relaunch's process id comes in one stretch."""
    labels = [row.rank for row in rows if row.rank and row.trains]
    stretches = len(list(groupby(labels)))
    distinct = len({tuple(row.values.items()) for row in rows if row.trains})
    return stretches > len(set(labels)) or 2 * distinct <= len(labels) == stretches


def _same_step_again(first: Row, second: Row) -> bool:
    """LLaMA-Factory prints each row through two loggers, with different keys."""
    one, other = first.values, second.values
    shared = all(name in one and one[name] == other.get(name) for name in ("loss", "epoch"))
    return shared and one.keys() != other.keys() and one.get("step") == other.get("step")
