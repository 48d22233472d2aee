"""What kind of line a template is: a row, a progress bar, a table's header or its cells, or prose."""

import re
import zlib
from dataclasses import dataclass, field
from functools import lru_cache

from runlore.engines import engines
from runlore.readers.clocks import TOTAL_EPOCHS, TOTAL_STEPS
from runlore.readers.names import is_counter, plain
from runlore.readers.text.pairs import EPOCH, STEP, Reading, is_metric, read_dict, read_pairs, split_of
from runlore.readers.text.slots import (
    ANY_MARK,
    INFINITY,
    MARK,
    MOST_NUMBERS,
    NAN,
    NOT_A_NUMBER,
    Slot,
    marked,
    seconds_of,
    slot_of,
    unmarked,
)
from runlore.roles import direction_of, is_held_out, role_of

# A progress bar's numbers, and the rank or line number that a line begins with.
DONE, TOTAL, SECONDS, RANK = "#done", "#total", "#seconds", "#rank"
_LONGEST_LINE, _LONGEST_REWRITTEN, _MOST_CELLS = 30_000, 700, 200

# tqdm's "12/300 [00:05<02:00, 3it/s" and the notebook's "[ 12/300 00:05 < 02:00".
_BAR = re.compile(
    rf"(?:{MARK}% ?(?:\|[^|]*\|)? *)?({MARK})/({MARK}) \[?({MARK}(?::{MARK}){{1,2}}) ?(?:<|(?=, Epoch))"
    rf" ?[:?\ue000-\uefff]*(?:, *[?\ue000-\uefff] ?\w+/\w+)?"
)
_TITLE = re.compile(r"[A-Za-z)\ue000-\uefff]: +$")
_RANK = re.compile(
    rf"\[(?:rank|default)\d+\]|\brank[ =:]?({MARK})|^ *({MARK}): |^[\w.-]{{1,60}}: (?=\{{)|\bpid=({MARK})",
    re.I,
)
_DICT = re.compile(r"""\{\s*['"][^{}]*(?:\{[^{}]*\}[^{}]*){0,50}(\})?""")
_ARGUMENTS = re.compile(r"Namespace\(|=dict\(|\w \.{5,} |^\s*(?:wandb:|File \")|\b(?:self|torch)\.\w+\(")
_FLAG = re.compile(r"[=:] ?(?:True|False)\b")
_TWO_WORDS = re.compile(r"(?i)\b(training|train|validation|valid|val|test|no) (loss|log|acc(?:uracy)?)\b")
_BAR_AFTER_CELLS = re.compile(rf": +{MARK}%.*")
_CELL = re.compile(rf"(-?{ANY_MARK}(?:,{MARK})*)(?:/({MARK})|(?::{MARK}){{1,2}}|[A-Za-z%]{{0,2}})")
_COLLECTION = re.compile(r"\{.*\}|\[.*\]")
_ONE_ENTRY = re.compile(rf"\{{'[^']*': (?:np\.float\w*\()?(-?{ANY_MARK})\)?\}}")
_EMPTY_CELLS = ("no log", "all", "-", "", "n/a", "none", "?")
_SPLIT_ALONE = re.compile(r"(?i)\W*(\w+)(?: (?:set|results?|phase|metrics|stage|error))?\W*")
_TIME_STAMP = re.compile(rf"^{MARK}-\d\d-\d\d\S*(?: {MARK}:\S+)? +(?=\S+  )")
_PREFIX = re.compile(rf"^.*(?:{MARK}:{MARK}\S*|INFO\W*) ")


@dataclass(frozen=True)
class Shape:
    slots: tuple[tuple[str, Slot], ...] = ()
    is_dict: bool = False
    # A dict that its line does not close: a terminal wrapped it, or the file is cut.
    is_open: bool = False
    # transformers 5 prints values as strings of four digits.
    is_quoted: bool = False
    # Any metric is set off by `:` or `=`, or stands under a header.
    is_marked: bool = False
    has_means: bool = False
    # A description ("Map:", "Loading checkpoint shards:") marks a bar that is not the Trainer's.
    is_titled: bool = False
    # One line of a box that holds one row, as Stable-Baselines3 draws it.
    is_boxed: bool = False
    # The split that the line names. Alone on its line, it holds for the lines below.
    split: str = ""
    header: tuple[str, ...] = ()
    cells: tuple[str, ...] = ()
    text: str = field(default="", compare=False)

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(key for key, _ in self.slots)


PROSE = Shape()


def shape_of(template: str) -> Shape:
    if len(template) > _LONGEST_LINE or template.count("\0") > MOST_NUMBERS:
        return PROSE
    line = marked(template).strip().lstrip("> ")
    for pattern, replacement in _rewrites(len(engines())) if len(line) < _LONGEST_REWRITTEN else ():
        line = pattern.sub(replacement, line)
    if not re.search(ANY_MARK, _BAR_AFTER_CELLS.sub("", line)) and (shape := _without_numbers(line)):
        return shape
    if not re.search(ANY_MARK, line):
        return Shape(is_open=True) if (found := _DICT.search(line)) and not found[1] else PROSE
    cells = _cells(line)
    if len(cells) > 2 and cells[0] in ("Step", "Epoch") and cells[1] == "Training Loss":
        # A template has lost the digits of a name such as "Top 5 Acc", so that column is passed over.
        names = tuple("" if re.search(ANY_MARK, cell) else cell for cell in cells)
        return Shape(header=names, text="\t".join(names))
    # A printed dict can stand beside a bar or a tab too, but then no counter leads.
    is_led = not _DICT.search(line) or (len(cells) > 2 and _CELL.fullmatch(cells[0]))
    if any(cells) and is_led and all(_CELL.fullmatch(c) or c.lower() in _EMPTY_CELLS for c in cells):
        return Shape(cells=cells)
    return _row(line)


@lru_cache(maxsize=1)
def _rewrites(_: int) -> list[tuple[re.Pattern[str], str]]:
    """A plugin's engine changes the argument."""
    return [
        (
            re.compile(pattern.replace("|nan", f"|{NAN}").replace("|inf", f"|{INFINITY}").replace("#", MARK)),
            new.replace("nan", NAN),
        )
        for engine in engines()
        for pattern, new in engine.lines.items()
    ]


def _row(line: str) -> Shape:
    reading, text, bar, is_titled = Reading(), unmarked(line), {}, False
    if (found := _BAR.search(line)) and (seconds := seconds_of(found[3])):
        bar = {DONE: slot_of(found[1]), TOTAL: slot_of(found[2]), SECONDS: seconds}
        is_titled = _TITLE.search(line[: found.start()][-30:]) is not None
        line = f"{line[: found.start()]} ; {line[found.end() :]}"
    braces = _DICT.search(line)
    if braces and not braces[1]:
        return Shape(tuple(bar.items()), is_open=True, is_titled=is_titled)
    if braces:
        read_pairs(before := line[: braces.start()], reading)
        reading.hear(before[-40:])
        read_dict(braces[0][1:-1], reading)
    elif not (_ARGUMENTS.search(line) or len(_FLAG.findall(line)) > 1):
        read_pairs(line, reading)
    slots, is_boxed = reading.slots, line[:1] == line[-1:] == "|" and line.count("|") == 3
    if is_boxed and STEP in slots and "timesteps" not in line:
        # A box also counts its iterations and episodes.
        slots = {}
    if not any(map(is_metric, slots)) and not (braces and "train_runtime" in slots):
        # Counters head the rows below them. Other numbers are kept only to say what a log holds.
        slots = slots if slots.keys() & {STEP, EPOCH} else {}
    if slots and (rank := _RANK.search(line[:200])):
        number = next(filter(None, rank.groups()), None)
        slots[RANK] = slot_of(number) if number else Slot("sum", (), (zlib.crc32(rank[0].encode()),))
    return Shape(
        tuple((slots | bar).items()),
        is_dict=bool(braces and slots),
        is_quoted=reading.is_quoted,
        is_marked=reading.is_marked,
        has_means=reading.has_means,
        is_titled=is_titled,
        is_boxed=is_boxed,
        split=reading.split * bool(slots),
        text=text,
    )


def _without_numbers(line: str) -> Shape | None:
    if (alone := _SPLIT_ALONE.fullmatch(_PREFIX.sub("", line[:200]))) and split_of(alone[1]):
        return Shape(split=split_of(alone[1]))
    cells = tuple(cell.removeprefix("Box(").removesuffix(")" * ("(" not in cell)) for cell in _cells(line))
    if len(cells) < 2 or max(map(len, cells)) > 40 or any(mark in line for mark in "={}"):
        return None
    is_spaced = re.search(r"[|\t]|  ", line)
    is_header = any(map(is_metric, cells)) and (is_spaced or any(map(is_counter, cells)))
    return Shape(header=cells, text=line) if is_header else None


def _cells(line: str) -> tuple[str, ...]:
    line = (
        _BAR_AFTER_CELLS.sub("", _TIME_STAMP.sub("", line))
        .replace(" / ", "/")
        .replace("\u2502", "|")
        .strip()
        .strip("|")
    )
    if separator := next((mark for mark in "|\t" if mark in line), None):
        cells = [_scalar(cell.strip()) for cell in line.split(separator)]
    elif "  " in line and re.search(r"[A-Z][a-z]+ [A-Z][a-z]", line):
        cells = re.split(r" {2,}", line)
    else:
        cells = [cell.replace("\n", " ") for cell in _TWO_WORDS.sub("\\1\n\\2", line).split(" ") if cell]
    return tuple(cells) if len(cells) <= _MOST_CELLS else ()


def _scalar(cell: str) -> str:
    """A metric can be a list or a dict. Only a dict of one number has a value."""
    if not _COLLECTION.fullmatch(cell):
        return cell
    return found[1] if (found := _ONE_ENTRY.fullmatch(cell)) else ""


@lru_cache(maxsize=1024)
def fits(header: tuple[str, ...], cells: tuple[str, ...], is_in_table: bool = False) -> bool:
    """Tables can take turns, as Ultralytics' do. A count such as 3/40 stands only under a counter."""
    if _has_index(header, cells) or (is_in_table and _class_scores(header, cells)):
        return True
    is_count = bool(_CELL.fullmatch(cells[0])) if is_counter(header[0]) else "/" not in cells[0]
    return len(header) == len(cells) and is_count


@lru_cache(maxsize=1024)
def usual_header(cells: tuple[str, ...]) -> Shape | None:
    """Of a row whose engine is plain from its cells."""
    row = unmarked(" ".join(cells))
    headers = (
        header for engine in engines() for sign, header in engine.headers.items() if re.fullmatch(sign, row)
    )
    return next((Shape(header=tuple(header.split()), text=header) for header in headers), None)


def _class_scores(header: tuple[str, ...], cells: tuple[str, ...]) -> int:
    """Where a short row's scores of single classes begin, as "Loc f1". The Trainer leaves no gap for one."""
    places = [place for place, name in enumerate(header) if place > 2 and " " in name]
    is_trainers = header[1:3] == ("Training Loss", "Validation Loss") and _CELL.fullmatch(cells[0])
    return places[0] if is_trainers and 0 < len(header) - len(cells) <= len(places) else 0


def _has_index(header: tuple[str, ...], cells: tuple[str, ...]) -> bool:
    """pandas prints each row's number under no name."""
    return len(cells) == len(header) + 1 and all(re.fullmatch(f"-?{ANY_MARK}", cell) for cell in cells)


def under(header: Shape, cells: Shape) -> Shape:
    """A line of bare values, with the names that its table's header gives them."""
    slots, is_after_evaluation = dict[str, Slot](), False
    in_place = cells.cells[: _class_scores(header.header, cells.cells)] or cells.cells[-len(header.header) :]
    for name, cell in zip(header.header, in_place, strict=False):
        if not name and header.header[1:2] == ("Training Loss",):
            continue
        is_evaluation = is_held_out(name) and direction_of(name) < 0
        # Beside a validation loss, the Trainer and fastai show the other scores without a prefix.
        is_score = is_after_evaluation or plain(name) in ("wer", "cer")
        if is_score and not is_held_out(name) and not is_counter(name) and "train" not in name.lower():
            name = name if role_of(plain(name)) == ("learning_rate", 0) else f"eval_{plain(name)}"
        is_after_evaluation |= is_evaluation
        if not (value := _CELL.fullmatch(cell)):
            # An evaluation ran, for a time that the table does not show, and gave no loss.
            slots |= {"eval_runtime": NOT_A_NUMBER} if is_evaluation and cell.lower() == "no log" else {}
        elif ":" not in cell:
            slots[name] = slot_of(value[1])
            total = TOTAL_EPOCHS if plain(name) == EPOCH else TOTAL_STEPS
            slots |= {total: slot_of(value[2])} if value[2] and is_counter(name) else {}
    return Shape(tuple(slots.items()), is_marked=True, text=header.text)


def held_out(shape: Shape, split: str) -> Shape:
    """A row under a line that names its split."""
    reading = Reading(split=split)
    for key, slot in shape.slots:
        reading.add(key, slot)
    return Shape(tuple(reading.slots.items()), is_marked=shape.is_marked, split=split, text=shape.text)
