"""Which recovered settings differ among runs, and which of them go with the better results."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from runlore.report import Report, Setting
from runlore.stats import Floats

# These follow from other settings, or do not touch the result.
_DERIVED = ("steps_per_epoch", "logging_steps", "eval_steps", "save_total_limit", "save_strategy")
_STATED = "stated beside the log"
_SHUFFLES, _CHANCE = 4000, 0.05


@dataclass(frozen=True)
class Link:
    """Settings that changed together, and how. It is no proof of cause."""

    settings: list[str]
    # The value of each in the group of runs that ranks best; None where the link is a trend.
    best: list[Any] | None
    # "higher" or "lower", where the link is a trend.
    trend: str | None
    # The share of shuffled rankings that show a link as strong.
    p_value: float


def with_stated(
    reports: Sequence[Report | None], stated: Sequence[Mapping[str, float]]
) -> list[Report | None]:
    """Adds the settings that differ among the runs' files or names, where their logs do not show them."""
    shown = {
        name
        for report in reports
        if report
        for name, setting in report.recipe.items()
        if setting.why != _STATED
    }
    # The runs' own words for these may be other than the recipe's.
    known = differing([*filter(None, reports)])
    topics = {word for word in ("batch", "warmup", "epoch") if any(word in name for name in known)}
    names = [
        name
        for name in dict.fromkeys(name for own in stated for name in own)
        if name not in shown
        and not any(word in name for word in topics)
        and len({own[name] for own in stated if name in own}) > 1
    ]
    added = ({name: Setting(own[name], "given", _STATED) for name in names if name in own} for own in stated)
    return [
        replace(report, recipe={**report.recipe, **own}) if report and own else report
        for report, own in zip(reports, added, strict=True)
    ]


def rate_in_name(label: str) -> dict[str, float]:
    found = re.search(r"(?i)(?<![a-z])(?:lr|learning[-_]rate)[-_= ]?(\d(?:\.\d+)?e-\d\d?|0\.\d+)", label)
    return {"learning_rate": float(found[1])} if found else {}


def value_of(report: Report, name: str) -> Any:
    """None where it is unknown, or too rough to tell two runs apart by."""
    if not (setting := report.recipe.get(name)):
        return None
    if setting.certainty == "estimate":
        return float(f"{setting.value:.1g}") if name == "learning_rate" else None
    rates = report.run.signal("learning_rate")
    if (
        name == "warmup_steps"
        and setting.certainty == "likely"
        and len(rates)
        and setting.value <= rates.steps[0]
    ):
        # It would have ended before the first row, where a warmup and a slightly other peak look alike.
        return 0
    return setting.value


def differing(reports: Sequence[Report]) -> list[str]:
    names = dict.fromkeys(name for report in reports for name in report.recipe if name not in _DERIVED)
    if all(value_of(report, "schedule_steps") in (None, report.progress.planned_steps) for report in reports):
        names.pop("schedule_steps", None)
    differ = [name for name in names if len(_groups(reports, name)) > 1]
    # Another batch brings another number of steps with it, so it is named first.
    return sorted(differ, key=lambda name: (name != "learning_rate", name != "effective_batch_size"))


def links(reports: Sequence[Report], losses: Sequence[float], names: Sequence[str]) -> list[Link]:
    """Strongest first. `losses` are the runs' results, the lower the better."""
    together = defaultdict(list)
    for name in names:
        together[tuple(_groups(reports, name))].append(name)
    found = []
    for groups, alike in together.items():
        places = [place for group in groups for place in group]
        ranks = _ranks(np.array([losses[place] for place in places]))
        shuffled = np.vstack(
            [ranks, np.random.default_rng(0).permuted(np.tile(ranks, (_SHUFFLES, 1)), axis=1)]
        )
        values = [value_of(reports[place], alike[0]) for place in places]
        sizes = np.array([len(group) for group in groups])
        if sizes.mean() >= 2:
            means = np.add.reduceat(shuffled, sizes.cumsum() - sizes, axis=1) / sizes
            winner = reports[groups[int(means[0].argmin())][0]]
            found.append(
                Link(alike, [value_of(winner, name) for name in alike], None, _chance(means**2 @ sizes))
            )
        elif all(isinstance(value, int | float) for value in values):
            slopes = shuffled @ _ranks(np.array(values, float))
            found.append(
                Link(alike[:1], None, "higher" if slopes[0] < 0 else "lower", _chance(np.abs(slopes)))
            )
    # Among many settings, some would seem linked by chance.
    return sorted(
        (link for link in found if link.p_value < _CHANCE / len(found)), key=lambda link: link.p_value
    )


def _groups(reports: Sequence[Report], name: str) -> list[tuple[int, ...]]:
    """The places of the runs that share each known value."""
    groups = defaultdict(list)
    for place, report in enumerate(reports):
        if (value := value_of(report, name)) is not None:
            groups[repr(float(value) if isinstance(value, int) else value)].append(place)
    return list(map(tuple, groups.values()))


def _ranks(values: Floats) -> Floats:
    """Centred on 0, with ties sharing one."""
    ordered = np.sort(values)
    ranks: Floats = (ordered.searchsorted(values) + ordered.searchsorted(values, "right") - len(values)) / 2
    return ranks


def _chance(strengths: Floats) -> float:
    return float((strengths >= strengths[0] - 1e-9).mean())
