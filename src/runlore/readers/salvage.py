"""Whole values out of JSON that is cut short, abridged or followed by prose.

A value is kept only when what follows it shows that it ended, so a number cut in half is never read.
"""

import json
import re
from typing import Any

from runlore.errors import RunloreError

_FILLER = re.compile(r"[\s,.\u2026]*")
_KEY = re.compile(r'"([^"\\]*)"\s*:\s*')
_VALUE_END = re.compile(r"\s*[,}]")
_ROW_KEY = re.compile(r'"step"\s*:')
_STATE_KEY = re.compile(r'"(?:max_steps|num_train_epochs|trial_name)"\s*:')


class _Walk:
    def __init__(self, text: str, lines_before: int, repairs: list[str]) -> None:
        self.text, self.lines_before, self.repairs = text, lines_before, repairs
        self.place = 1
        self.cut = False
        self._decoder = json.JSONDecoder()

    def rows(self) -> list[Any]:
        rows = []
        while not self._closes("]"):
            rows.append(self._value())
            if self.cut:
                return rows[:-1]
        return rows

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        while not self.cut and not self._closes("}"):
            if not (key := _KEY.match(self.text, self.place)):
                self._stop(self.place, "expected a key in double quotes")
                break
            self.place = key.end()
            if key[1] == "log_history" and self.text.startswith("[", self.place):
                self.place += 1
                fields[key[1]] = self.rows()
                continue
            value = self._value()
            if not self.cut and not _VALUE_END.match(self.text, self.place):
                self._stop(self.place, "expected ',' or '}'")
            if not self.cut:
                fields[key[1]] = value
        return fields

    def finish(self) -> None:
        if self.cut:
            self.repairs.append("truncated")
        elif _ROW_KEY.search(self.text, self.place):
            line = self._line(self.place)
            raise RunloreError(f"the log ends at line {line:,}, but more rows follow: give one log at a time")
        elif self.text[self.place :].strip():
            self.repairs.append("surrounding-text")
        elif not self.repairs:
            self.repairs.append("stray-commas")

    def _closes(self, bracket: str) -> bool:
        filler = _FILLER.match(self.text, self.place)
        assert filler is not None
        if filler[0].replace(",", " ").strip():
            self.repairs.append("abridged")
        closes = self.text.startswith(bracket, filler.end())
        self.place = filler.end() + closes
        return closes

    def _value(self) -> Any:
        try:
            value, self.place = self._decoder.raw_decode(self.text, self.place)
        except json.JSONDecodeError as error:
            return self._stop(error.pos, error.msg.lower().removesuffix(" at"))
        except (RecursionError, ValueError):
            raise RunloreError(
                f"a value at line {self._line(self.place):,} is too long or too deeply nested"
            ) from None
        return value

    def _stop(self, place: int, reason: str) -> None:
        """Take a syntax error for the place of a cut, unless the log goes on after it."""
        if _ROW_KEY.search(self.text, place + 1) or _STATE_KEY.search(self.text, place + 1):
            raise RunloreError(f"its JSON is damaged at line {self._line(place):,}: {reason}")
        self.cut = True

    def _line(self, place: int) -> int:
        return self.lines_before + self.text.count("\n", 0, place) + 1


def salvage_state(text: str, lines_before: int, repairs: list[str]) -> dict[str, Any]:
    """The whole fields of the object that opens `text`."""
    walk = _Walk(text, lines_before, repairs)
    fields = walk.fields()
    walk.finish()
    return fields


def salvage_history(text: str, lines_before: int, repairs: list[str]) -> list[Any]:
    """The whole rows of the list that opens `text`."""
    walk = _Walk(text, lines_before, repairs)
    rows = walk.rows()
    walk.finish()
    return rows
