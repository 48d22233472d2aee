"""Runs that differ only in their seed, and what their spread says of any gap."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from runlore.compare import scores, settings
from runlore.compare.entry import Entry
from runlore.stats import median, t_quantile

_SEED_IN_NAME = re.compile(r"(?i)[-_/ ,.]?(?<![a-z])(?:seed[-_= ]?|s(?=\d+$))(\d{1,10})(?!\d)")


@dataclass(frozen=True)
class Group:
    label: str
    paths: list[str]
    seeds: list[int]
    # Of the runs that have a finite value.
    mean: float
    spread: float | None
    tied: bool = False


@dataclass(frozen=True)
class Noise:
    """The standard deviation between seeds, and its degrees of freedom."""

    spread: float
    freedom: int

    def margin(self, ours: int, theirs: int) -> float:
        """The gap that chance gives between the means of so many runs."""
        return t_quantile(1.96, self.freedom) * self.spread * math.sqrt(1 / ours + 1 / theirs)


def seed_in_name(label: str) -> int | None:
    """Only where it is spelt out: "s3" may be a stage."""
    found = _SEED_IN_NAME.search(label)
    return int(found[1]) if found and "seed" in found[0].lower() else None


def sets_of(entries: Sequence[Entry]) -> list[list[Entry]]:
    """Every run, in a set with its repeats."""
    names = [name for name in settings.differing([e.report for e in entries if e.report]) if name != "seed"]
    alike = defaultdict(list)
    for entry in entries:
        assert entry.report is not None
        # A name can tell apart what no log records, such as the model.
        values = [settings.value_of(entry.report, name) for name in names]
        alike[repr(values), entry.caveats, _stem(entry)].append(entry)
    sets = []
    for runs in alike.values():
        seeds = {entry.seed for entry in runs}
        # Two runs with one seed differ in something else.
        sets += [runs] if None not in seeds and len(seeds) == len(runs) else [[entry] for entry in runs]
    return sets


def _stem(entry: Entry) -> str | None:
    found = _SEED_IN_NAME.search(entry.label)
    return (
        _SEED_IN_NAME.sub("", entry.label, 1).strip("-_/ ,.")
        if found and int(found[1]) == entry.seed
        else None
    )


def sound_values(runs: Sequence[Entry]) -> list[float]:
    return [entry.value or 0.0 for entry in runs if entry.is_finite and not scores.blew_up(entry.report)]


def noise_of(sets: Sequence[Sequence[Entry]]) -> Noise | None:
    """Pooled, since two or three repeats say little by themselves."""
    repeated = [values for values in map(sound_values, sets) if len(values) > 1]
    if not repeated:
        return None
    variances, freedoms = np.array([np.var(v, ddof=1) for v in repeated]), [len(v) - 1 for v in repeated]
    # Runs at the brink of blowing up scatter far more than the ones in question.
    calm = np.minimum(variances, 16 * median(variances))
    return Noise(math.sqrt(np.average(calm, weights=freedoms)), sum(freedoms))


def with_groups(ranked: list[Entry], higher: bool) -> tuple[list[Entry], list[Group], Noise | None]:
    """The runs with their group and whether they are tied, and the groups, best first."""
    sets = sorted(sets_of(ranked), key=lambda runs: scores.as_loss(_mean(runs), higher))
    noise, groups, changed = noise_of(sets), [], {}
    for runs in sets:
        if noise:
            is_tied = abs(_mean(runs) - _mean(sets[0])) <= noise.margin(len(runs), len(sets[0]))
        else:
            is_tied = runs is sets[0] or bool(runs[0].within_noise_of_best)
        label = (_stem(runs[0]) or min(entry.label for entry in runs)) if len(runs) > 1 else None
        for entry in runs:
            is_sound = entry is ranked[0] or not scores.blew_up(entry.report)
            changed[entry.label] = replace(entry, group=label, tied=is_tied and entry.is_finite and is_sound)
        if label:
            values = [entry.value or 0.0 for entry in runs if entry.is_finite]
            spread = float(np.std(values, ddof=1)) if len(values) > 1 else None
            seeds = [entry.seed or 0 for entry in runs]
            groups.append(Group(label, [entry.path for entry in runs], seeds, _mean(runs), spread, is_tied))
    return [changed[entry.label] for entry in ranked], groups, noise


def _mean(runs: Sequence[Entry]) -> float:
    values = [entry.value or 0.0 for entry in runs if entry.is_finite]
    return sum(values) / len(values) if values else math.nan
