"""Which rules run and with what thresholds: from arguments, flags or `[tool.runlore]` in pyproject.toml."""

import math
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runlore.errors import RunloreError
from runlore.rules import rule_named
from runlore.words import listing, suggestion

CONFIG_VERSION = 1
_KEYS = ("version", "ignore", "rules")
_LARGEST_OPTION = 1e9

Options = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Config:
    ignore: tuple[str, ...] = ()
    options: Options = field(default_factory=dict)
    # These come from flags alone: no file that lies in a folder may make runlore run code.
    roles: Mapping[str, str] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()


def checked_ignore(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise RunloreError("ignore takes a list of rule names")
    return tuple(rule_named(str(name)).name for name in names)


def checked_options(options: Mapping[str, Mapping[str, Any]]) -> Options:
    if not isinstance(options, Mapping) or not all(isinstance(own, Mapping) for own in options.values()):
        raise RunloreError("rule options take a table for each rule")
    return {
        name: dict(_option(name, *pair) for pair in own.items())
        for name, own in options.items()
        if rule_named(str(name))
    }


def _option(rule: str, spelt: str, value: Any) -> tuple[str, float]:
    known, name = rule_named(rule).options, str(spelt).replace("-", "_")
    if name not in known:
        choices = f" It has {listing(list(known))}." if known else " It has none."
        raise RunloreError(f"{rule} has no option {spelt!r}.{suggestion(name, known) or choices}")
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not (0 < value <= _LARGEST_OPTION and math.isfinite(value))
    ):
        raise RunloreError(f"{rule}.{name} must be a number above 0 and at most 1e9, not {value!r}")
    return name, float(value)


def with_flags(config: Config, ignore: Iterable[str], settings: Iterable[str]) -> Config:
    """Flags add to the file's settings, and win over them."""
    options = {rule: dict(own) for rule, own in config.options.items()}
    for setting in settings:
        target, equals, text = setting.partition("=")
        rule, dot, option = target.partition(".")
        if not (equals and dot):
            raise RunloreError(
                f"--set takes RULE.OPTION=NUMBER, as in loss-spike.min_score=9, not {setting!r}"
            )
        try:
            value: float | str = float(text)
        except ValueError:
            value = text
        options.setdefault(rule, {}).update([_option(rule, option, value)])
    names = [name.strip() for group in ignore for name in group.split(",")]
    return Config((*config.ignore, *checked_ignore(names)), options)


def find_config(start: Path) -> Config:
    """From the nearest pyproject.toml, in `start` or above, that has a `[tool.runlore]` table."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        data = _read(path) if path.is_file() else b""
        # Importing a TOML parser costs more than reading a small log, so most files are passed over.
        if b"runlore" in data and (config := _parse(path, data)) is not None:
            return config
    return Config()


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise RunloreError(f"{path}: {error.strerror}") from None


def _parse(path: Path, data: bytes) -> Config | None:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool")
        table = tools.get("runlore") if isinstance(tools, dict) else None
        return None if table is None else _from_table(table)
    except (ValueError, RecursionError, RunloreError) as error:
        raise RunloreError(f"{path}: {error}") from None


def _from_table(table: Any) -> Config:
    if not isinstance(table, dict):
        raise RunloreError("tool.runlore must be a table")
    if table.get("version", CONFIG_VERSION) != CONFIG_VERSION:
        raise RunloreError(
            f"[tool.runlore] has version {table['version']!r}; this runlore reads {CONFIG_VERSION}"
        )
    if table.keys() & {"fail-on", "fail_on"}:
        raise RunloreError(
            "fail-on is a flag only (--fail-on), so that no file can change a script's exit status"
        )
    for key in table.keys() - _KEYS:
        raise RunloreError(
            f"[tool.runlore] has no key {key!r}.{suggestion(key, _KEYS) or f' It takes {listing(_KEYS)}.'}"
        )
    return Config(checked_ignore(table.get("ignore", ())), checked_options(table.get("rules", {})))
