"""Turns console output into columns of numbers, a block for each kind of line.

A log prints the same few lines again and again. So each template is read once, with care, and the numbers of
all its lines are then taken at once.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from runlore.readers.limits import check_metric_count, check_size
from runlore.readers.text.pairs import is_metric
from runlore.readers.text.prose import NOTABLE, Prose
from runlore.readers.text.shapes import DONE, PROSE, Shape, fits, held_out, shape_of, under, usual_header
from runlore.readers.text.slots import NUMBER
from runlore.stats import Floats, Ints

_MOST_TEMPLATES = 50_000
_WRAPPED_DICT = re.compile(r"""\{\s*['"][^{}]*(?:\{[^{}]*\}[^{}]*){0,50}\}""")
# Prose that has none of these is passed over without a closer look.
_MAY_TELL = re.compile(r"\0|[Nn]a[Nn]|NAN|[Ii]nf\b|\{|(?i:loss|acc|epoch|step|train|val|test)")
_CUT_NUMBER = re.compile(r"(?:\0(?:\.|[eE][-+]?)?|-)$")
_LINES_OF_A_SPLIT = 2
# Far more than the lines that any loop prints.
_MOST_SHAPES = 20_000
BARE = "value"


class _Kind(NamedTuple):
    shape: Shape
    numbers: int
    is_prose: bool


@dataclass(frozen=True, eq=False)
class Block:
    """All lines that have the same keys."""

    shape: Shape
    lines: Ints
    values: dict[str, Floats]
    logged_as: Mapping[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lines)

    def between(self, start: float, end: float) -> "Block":
        rows = slice(*self.lines.searchsorted([start, end]))
        return replace(
            self, lines=self.lines[rows], values={key: own[rows] for key, own in self.values.items()}
        )


class Scanner:
    def __init__(self) -> None:
        self.prose, self.lines, self.repairs = Prose(), 0, list[str]()
        self._codes: dict[str, int] = {}
        self._kinds: list[_Kind] = []
        self._kind_codes: dict[_Kind, int] = {}
        self._parts: dict[object, list[Block]] = defaultdict(list)
        self._rows = self._values = 0
        # The last few headers, the last split named alone, and the last line under each.
        self._headers: list[Shape] = []
        self._split, self._split_line, self._header_line, self._table_line = "", -1, -2, -2
        self._recent: list[str] = []

    def finished(self, rest: str) -> "Scanner":
        """A copy that has also read the last line, which lacks its end and may be cut."""
        self.blocks()
        twin = copy.copy(self)
        twin.prose, twin.repairs, twin._headers = self.prose.copy(), list(self.repairs), list(self._headers)
        twin._parts = defaultdict(list, {key: list(parts) for key, parts in self._parts.items()})
        *whole, last = rest.split("\n")
        twin.feed("".join(f"{line}\n" for line in whole))
        if last.strip() and twin._is_cut(last):
            twin.repairs.append("truncated")
        else:
            twin.feed(f"{last}\n")
        return twin

    def _is_cut(self, last: str) -> bool:
        """Whether it is only the start of the kind of row above it, or ends in a number with fewer digits."""
        template = NUMBER.sub("\0", last)
        rows = [line for line in self._recent if not self._kinds[self._code(NUMBER.sub("\0", line))].is_prose]
        alike = [line for line in rows if NUMBER.sub("\0", line) == template]
        if not alike:
            opening = re.sub(" +", " ", _CUT_NUMBER.sub("", template))
            is_whole = not _CUT_NUMBER.search(template) or re.search(r"(?i)nan|inf", last)
            return not is_whole and any(
                re.sub(" +", " ", NUMBER.sub("\0", line)).startswith(opening) for line in rows
            )
        decimals = {len(NUMBER.findall(line)[-1].partition(".")[2]) for line in alike if template[-1] == "\0"}
        return len(decimals) == 1 and len(NUMBER.findall(last)[-1].partition(".")[2]) < min(decimals) <= 8

    def feed(self, text: str, *, may_join: bool = True) -> None:
        """Whole lines."""
        text = text.replace("}, {'", "}\n{'")
        parts = NUMBER.split(text)
        templates = "\0".join(parts[::2]).split("\n")[:-1]
        if len(self._codes) > _MOST_TEMPLATES:
            self._codes.clear()
        used = [self._kinds[self._code(template)] for template in dict.fromkeys(templates)]
        if may_join and any(kind.shape.is_open for kind in used):
            # A terminal wraps a long line anywhere, even inside a number.
            self.feed(_WRAPPED_DICT.sub(_unwrapped, text), may_join=False)
            return
        codes = np.fromiter(map(self._codes.__getitem__, templates), np.int64, len(templates))
        if self.lines <= self._split_line + _LINES_OF_A_SPLIT or any(
            kind.shape.cells or (kind.shape.split and not kind.shape.slots) or kind.shape.header
            for kind in used
        ):
            codes = self._in_context(codes)
        self._keep(codes, parts[1::2], text)
        self.lines += len(templates)
        self._recent = [*self._recent, *text[-20_000:].split("\n")[len(text) > 20_000 : -1]][-30:]

    def _code(self, template: str) -> int:
        if (code := self._codes.get(template)) is None:
            may_tell = len(self._kinds) < _MOST_SHAPES and _MAY_TELL.search(template)
            shape = shape_of(template) if may_tell else PROSE
            tells = shape.cells or DONE in shape.keys or any(map(is_metric, shape.keys))
            is_prose = not tells or NOTABLE.search(template) is not None
            code = self._codes[template] = self._code_of(_Kind(shape, template.count("\0"), is_prose))
        return code

    def _code_of(self, kind: _Kind) -> int:
        if kind not in self._kind_codes:
            self._kind_codes[kind] = len(self._kinds)
            self._kinds.append(kind)
        return self._kind_codes[kind]

    def _in_context(self, codes: Ints) -> Ints:
        """Gives bare values the names of the header above them, and rows the split named above them."""
        changed, known = codes.tolist(), dict[tuple[int, object], int]()
        for line, code in enumerate(changed, self.lines):
            shape = (kind := self._kinds[code]).shape
            context: Shape | str | None = None
            if shape.header:
                self._header_line = line
                self._headers = [shape, *(other for other in self._headers[:8] if other is not shape)]
            elif shape.cells:
                follows = line - 1 in (self._header_line, self._table_line)
                context = next((one for one in self._headers if fits(one.header, shape.cells, follows)), None)
                context = context or usual_header(shape.cells)
                if not context and line == self._table_line + 1:
                    self.repairs.append("damaged-lines")
                self._table_line = line if context else self._table_line
                context = context or (BARE if len(shape.cells) == 1 else None)
            elif shape.split:
                self._split, self._split_line = shape.split * (not shape.slots), line
            elif (
                shape.slots
                and self._split in ("val", "test")
                and line <= self._split_line + _LINES_OF_A_SPLIT
            ):
                is_plain = all(map(is_metric, shape.keys[:1])) and not {"step", "epoch", DONE} & {*shape.keys}
                context, self._split_line = (self._split, line - 1) if is_plain else (None, -9)
            if context:
                if (key := (code, id(context) if isinstance(context, Shape) else context)) not in known:
                    known[key] = self._code_of(kind._replace(shape=_within(context, shape)))
                changed[line - self.lines] = known[key]
        return np.array(changed, np.int64)

    def _keep(self, codes: Ints, spelt: list[str], text: str) -> None:
        present, inverse = np.unique(codes, return_inverse=True)
        kinds = [self._kinds[code] for code in present.tolist()]
        counts = np.array([kind.numbers for kind in kinds], np.int64)[inverse]
        starts, numbers = counts.cumsum() - counts, np.fromiter(map(float, spelt), float, len(spelt))
        order = inverse.argsort(kind="stable")
        for kind, lines in zip(kinds, np.split(order, np.bincount(inverse).cumsum()[:-1]), strict=False):
            if (shape := kind.shape).slots:
                values = {key: slot.values(numbers, spelt, starts[lines]) for key, slot in shape.slots}
                layout = (shape.keys, shape.is_dict, shape.is_quoted, shape.is_titled, shape.is_boxed)
                self._parts[layout].append(Block(shape, lines + self.lines, values))
                self._rows, self._values = self._rows + len(lines), self._values + len(lines) * len(values)
        check_size(self._rows, self._values)
        check_metric_count(len(self._parts))
        if len(prose := np.flatnonzero(np.array([kind.is_prose for kind in kinds], bool)[inverse])):
            whole = text.split("\n")
            filled = [line for line in prose.tolist() if whole[line].strip()]
            self.prose.add([line + self.lines for line in filled], [whole[line] for line in filled])

    def blocks(self) -> list[Block]:
        """In the order of their first lines."""
        for parts in self._parts.values():
            if len(parts) > 1:
                lines = np.concatenate([part.lines for part in parts])
                order = lines.argsort(kind="stable") if (lines[1:] < lines[:-1]).any() else slice(None)
                keys = list(parts[0].values)
                values = {key: np.concatenate([part.values[key] for part in parts])[order] for key in keys}
                parts[:] = [Block(parts[0].shape, lines[order], values)]
        return sorted((parts[0] for parts in self._parts.values()), key=lambda block: block.lines[0])


def _within(context: Shape | str, shape: Shape) -> Shape:
    if isinstance(context, Shape):
        return under(context, shape)
    return under(Shape(header=(BARE,)), shape) if context == BARE else held_out(shape, context)


def _unwrapped(found: re.Match[str]) -> str:
    return found[0].replace("\n", "") if len(found[0]) < 10_000 else found[0]
