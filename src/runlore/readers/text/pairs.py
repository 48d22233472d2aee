"""Reads the template of a printed line as a person would: which number is what, and of which split."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from runlore.engines import engines
from runlore.readers.clocks import TOTAL_EPOCHS, TOTAL_STEPS
from runlore.readers.columns import DURATIONS
from runlore.readers.names import asked_roles, plain
from runlore.readers.text.slots import ANY_MARK, MARK, Slot, place_of, seconds_of, slot_of
from runlore.roles import HELD_OUT_WORDS, TRAINING_WORDS, direction_of, is_held_out, role_of, trains, words

# What a line counts. Whether a step or a batch runs on through the epochs shows only from many lines.
STEP, EPOCH, BATCH, BATCHES = "step", "epoch", "#batch", "#batches"
_TOTALS = {STEP: TOTAL_STEPS, EPOCH: TOTAL_EPOCHS, BATCH: BATCHES}
_COUNTERS = {
    **dict.fromkeys(["epoch", "epochs", "ep", "epoch_num", "round"], EPOCH),
    **dict.fromkeys(["step", "steps", "iter", "iters", "iteration", "iterations", "itr", "it"], STEP),
    **dict.fromkeys(["global_step", "train_step", "num_updates", "update", "updates", "episode"], STEP),
    **dict.fromkeys(["timestep", "timesteps", "total_timesteps", "num_timesteps", "current_steps"], STEP),
    **dict.fromkeys(["batch", "batch_idx", "batch_id", "minibatch"], BATCH),
}
_FIRM_COUNTERS = ("global_step", "num_updates", "total_timesteps", "num_timesteps", "timesteps")
# Before a counter, these make it a setting or a record.
_NO_COUNT = {
    "total", "max", "num", "number", "warmup", "per", "every", "best", "skipped", "nan", "start", "from",
    "accumulation", "time", "this", "remaining", "last", "optimization", "for", "after",
}  # fmt: skip
_RECORDS = {"best", "minimum", "maximum", "lowest", "highest", "previous", "improved", "wandb"}
# A key begins after the last of these.
_NO_KEY = {
    "info", "debug", "warning", "and", "with", "has", "the", "at", "in", "s", "ms", "sec", "secs", "seconds",
    "batches", "done", "finished", "complete", "completed", "results", "result", "summary", "root",
}  # fmt: skip
_LINKS = {"is", "was", "of", "value", "are"}
_THOUSANDS = {"K": 1e3, "k": 1e3, "M": 1e6}

_VALUE = re.compile(
    rf"(?P<number>(?:(?<![\w\ue000-\uf001])-)?{ANY_MARK}(?:,{MARK})*)"
    rf"(?:(?P<clock>(?::{MARK}){{1,3}}|-\d[-\d]*|(?:/{MARK}){{2}}|\.\d+)"
    rf"| *(?:/|of|out of) *(?P<total>-?{ANY_MARK}(?:,{MARK}(?![,\ue000-\uf001]))*))?"
    r"(?P<unit>[A-Za-z%]+(?:/[a-z]+)?)?"
    rf"(?: *\((?:[Aa]vg\w*:? *)?(?P<mean>-?{ANY_MARK})%?\))?"
)
_OPENING = re.compile(r"""(?:[\s'"\[(#]|(?:[a-z]+\.)?(?:[Tt]ensor|[Aa]rray|float\d*)\()*$""")
_SEPARATOR = re.compile(r"""['"]?\s*(?:[:=|]|->|=>)$""")
_KEY = re.compile(
    rf"([^\W\d_][\w/@.-]*(?: [^\W\d_][\w/@.-]*){{0,6}})(?: ?\((?:([\w%/ -]{{1,12}})|({MARK}))\))?$"
)
_FREE_WORD = re.compile(r"(?<![\w./\\-])[A-Za-z]+(?:_inner)?(?![\w/\\]|\.\w)")
_UNIT_IN_KEY = re.compile(rf"(\w)\(({MARK})\):({MARK})")

_NESTED = re.compile(r"\{[^{}]*\}|(?<=:) ?\[[^\[\]]*\]")
# A metric library gives each score in a dict of its own.
_ONE_SCORE = re.compile(r"""\{['"]\w{1,40}['"]: ([^{},]{1,60})\}""")
_ITEM = re.compile(r"""(['"])([^'"]{1,200})\1\s*:\s*('[^']*'|"[^"]*"|[\w.]{1,30}\([^()]*\)|[^,'"]*)""")
_CELL = re.compile(rf"""['"]?(?:[\w.]+\(\s*\[?)?(-?{ANY_MARK})(?:['"]|\]?[,)].*)?""")


@dataclass
class Reading:
    """What has been made of a line so far."""

    slots: dict[str, Slot] = field(default_factory=dict)
    # "val" or "test" from a word of the line on, and "train" or "" otherwise.
    split: str = ""
    # What the numbers measure, where the line says it once: "loss: box 1.2, total 3.4".
    measure: str = ""
    is_record: bool = False
    # Whether any metric is set off by `:` or `=`, and any loss is in quotes or followed by its mean.
    is_marked: bool = False
    is_quoted: bool = False
    has_means: bool = False
    _is_firm: bool = False

    def hear(self, text: str) -> None:
        """Words that belong to no number."""
        for word in (word.lower().removesuffix("_inner") for word in _FREE_WORD.findall(text)):
            self.split = split_of(word) or self.split
            self.is_record |= word in _RECORDS
            self.measure = word if word in ("loss", "accuracy", "acc") else self.measure

    def count(self, word: str, value: re.Match[str]) -> None:
        counter, is_firm = _COUNTERS[word], word in _FIRM_COUNTERS
        if counter not in self.slots or (is_firm and not self._is_firm):
            self._is_firm |= is_firm
            # "[best] Epoch 3: loss 0.2" is that epoch's row.
            self.is_record = False
            self.slots[counter] = slot_of(value["number"], _THOUSANDS.get(value["unit"], 1))
            self.slots.pop(_TOTALS[counter], None)
            if value["total"]:
                self.slots[_TOTALS[counter]] = slot_of(value["total"])

    def add(self, key: str, slot: Slot) -> None:
        if self.split in ("val", "test") and not is_held_out(key) and TRAINING_WORDS.isdisjoint(words(key)):
            key = f"{self.split} {key}" if direction_of(key) or key in asked_roles() else key
        if self.is_record and direction_of(key):
            return
        self.slots.setdefault(key + "_" * (key in _TOTALS), slot)


def split_of(word: str) -> str:
    word = word.lower().rstrip(".")
    if word in HELD_OUT_WORDS:
        return "test" if word.startswith("test") else "val"
    return "train" if word in TRAINING_WORDS else ""


def is_metric(key: str) -> bool:
    """Whether its words, an engine or the user give this key a meaning."""
    return bool(role_of(key) or direction_of(key)) or key in _engine_keys(len(engines())) or is_asked(key)


def is_asked(key: str) -> bool:
    return any(plain(key) == plain(asked) for asked in asked_roles())


@lru_cache(maxsize=1)
def _engine_keys(_: int) -> set[str]:
    """A plugin's engine changes the argument."""
    return {key for engine in engines() for key in engine.roles if len(key) > 2}


def read_pairs(line: str, reading: Reading) -> None:
    """`key: value`, `key=value` and `key value`, however they are set apart."""
    scales = {place_of(value): place_of(unit) for _, unit, value in _UNIT_IN_KEY.findall(line)}
    line, end = _UNIT_IN_KEY.sub(r"\1:\3", line), 0
    for value in _VALUE.finditer(line):
        before, end = line[end : value.start()][-160:], value.end()
        opening = _OPENING.search(before[-30:])
        bare = before.removesuffix(opening[0]) if opening else before
        separator = _SEPARATOR.search(bare[-30:])
        bare = bare.removesuffix(separator[0]).rstrip() if separator else bare
        found = _KEY.search(bare[-80:])
        reading.hear(bare.removesuffix(found[0]) if found else bare)
        if value["clock"]:
            continue
        own, remark = (found[1].split(" "), found[2] or "") if found else ([], "")
        if not _as_counter(own, remark, value, line[end:], reading) and own:
            _as_metric(own, remark, value, bool(separator), scales, reading)


def _as_counter(own: list[str], remark: str, value: re.Match[str], rest: str, reading: Reading) -> bool:
    lowered = [word.lower().rstrip(".-") for word in own]
    last = lowered[-1] if own else ""
    if not re.fullmatch("[,\ue000-\uefff]+", value["number"]) or value["unit"] in ("s", "ms", "%"):
        return False
    if last in _COUNTERS and (not remark or split_of(remark)):
        if _NO_COUNT.isdisjoint(lowered[-3:-1]) or lowered[-2:] == ["total", "timesteps"]:
            reading.hear(" ".join([*own[:-1], remark]))
            reading.count(last, value)
        return True
    is_split = bool(split_of(last))
    if value["total"] and (is_split or not own or not is_metric(" ".join(own))):
        # "Epoch 3 [50/250]", "Test: [50/299]", "295/295 [====]".
        reading.hear(" ".join(own))
        if is_split or not own or last in _NO_KEY:
            reading.count("batch", value)
        return True
    # "Train 40, loss: 1.5" counts epochs, where "Loss: train 1.5, val 1.7" counts nothing.
    if (
        is_split
        and not reading.measure
        and not reading.slots
        and any(map(direction_of, _FREE_WORD.findall(rest[:80])))
    ):
        reading.hear(last)
        reading.count("epoch", value)
        return True
    return False


def _as_metric(
    own: list[str],
    remark: str,
    value: re.Match[str],
    is_marked: bool,
    scales: dict[int, int],
    reading: Reading,
) -> None:
    while len(own) > 1 and own[-1].lower() in _LINKS:
        own = own[:-1]
    cut = max((place + 1 for place, word in enumerate(own[:-1]) if _ends_phrase(word)), default=0)
    reading.hear(" ".join(own[:cut]))
    own, splits = own[cut:], [split for word in [*own[cut:], *remark.split()] if (split := split_of(word))]
    if re.search(r"\.(?:py|cpp|cc|cu)$", own[-1]):
        return
    if reading.measure and len(own) == 1 and (splits or own[0].lower() in ("total", "avg", "mean")):
        own = [*own, reading.measure]
    key = " ".join(word.rstrip(".") for word in own) + (f" ({remark})" if remark else "")
    is_marked |= "_" in own[-1] and is_metric(own[-1])
    if not (
        is_marked
        or (split_of(key) and reading.slots)
        or is_metric(own[-1])
        or is_asked(key)
        or key.lower() == "learning rate"
    ):
        reading.hear(key)
        return
    # A split that stands as a word of its own holds for the keys after it.
    reading.split = splits[-1] if splits else reading.split
    slot = slot_of(value["number"])
    if value["total"] and (both := re.search(r"(?i)\(?train\w*/(val\w*|test|dev)\)?", key)):
        rest = key.replace(both[0], "").strip()
        reading.add(f"train {rest}", slot)
        key, slot = f"{both[1]} {rest}", slot_of(value["total"])
    elif (
        value["total"]
        and direction_of(key) > 0
        and len(slot.places) == len(slot_of(value["total"]).places) == 1
    ):
        slot = Slot("ratio", slot.places + slot_of(value["total"]).places)
    elif value["mean"] and (direction_of(key) > 0 or reading.split in ("val", "test") or is_held_out(key)):
        # One batch, and then the mean so far, which is the better measure of anything but the training loss.
        slot, reading.has_means = slot_of(value["mean"]), True
    elif len(slot.places) == 1 and slot.places[0] in scales:
        slot = Slot("product", (*slot.places, scales[slot.places[0]]))
    reading.is_marked |= is_marked and is_metric(key)
    reading.add(key, slot)


def _ends_phrase(word: str) -> bool:
    is_sentence_end = word.endswith(".") and not split_of(word) and len(word) > 4
    return word.lower() in _NO_KEY or is_sentence_end or "/s" in word[-4:] or word.endswith("..")


def read_dict(body: str, reading: Reading) -> None:
    """The inside of a printed dict or JSON object, whose keys are whole."""
    for _, key, cell in _ITEM.findall(_NESTED.sub("", _ONE_SCORE.sub(r"\1", body))):
        text = cell.strip().strip("'\"")
        if key == "global_step/max_steps" and re.fullmatch(f"{MARK}/{MARK}", text):
            reading.slots |= {STEP: slot_of(text[0]), TOTAL_STEPS: slot_of(text[2])}
        elif key in DURATIONS and text != cell.strip():
            reading.slots |= {key: seconds} if (seconds := seconds_of(text)) else {}
        elif (number := _CELL.fullmatch(cell.strip())) and not re.search(ANY_MARK, key):
            reading.is_marked = True
            reading.is_quoted |= key == "loss" and cell.startswith("'")
            if key.lower() in (EPOCH, STEP, "current_steps", "global_step"):
                reading.slots[_COUNTERS[key.lower()]] = slot_of(number[1])
            else:
                reading.add(key, slot_of(number[1]))
    if "eval_loss" in reading.slots and not any(map(trains, reading.slots)):
        # Some wrappers leave the prefix off an evaluation's scores.
        reading.slots = {
            f"eval_{key}" if direction_of(key) > 0 and not is_held_out(key) else key: slot
            for key, slot in reading.slots.items()
        }
