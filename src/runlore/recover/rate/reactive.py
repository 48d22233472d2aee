"""The two schedules that follow evaluations instead of a formula: `reduce_lr_on_plateau` and `greedy`."""

import numpy as np

from runlore.recover.rate.observed import Observed
from runlore.recover.rate.plausibility import number_bits
from runlore.report import Recipe, Setting
from runlore.roles import is_held_out
from runlore.run import Run
from runlore.words import count, number

_DEFAULT_FACTORS = {"reduce_lr_on_plateau": 0.1, "greedy": 0.95}


def reactive_recipe(rates: Observed, run: Run) -> Recipe | None:
    """The recipe, if the rate holds still and moves only after evaluations, always by one factor."""
    moves = np.flatnonzero(np.diff(rates.values)) + 1
    evaluated = next((series.steps for name, series in run.metrics.items() if is_held_out(name)), None)
    if evaluated is None or not 0 < len(moves) < len(rates) - 1 or rates.values.min() <= 0:
        return None
    evaluations = evaluated.searchsorted(rates.steps[moves], side="right") - evaluated.searchsorted(
        rates.steps[moves - 1]
    )
    changes = np.log(rates.values[moves] / rates.values[moves - 1])
    doubt = 4 * (rates.slack / rates.values)[moves] + 1e-9
    factor = _common_factor(np.abs(changes), doubt)
    if factor is None or not evaluations.all():
        return None
    name = "greedy" if (changes > 0).any() or factor == 0.95 else "reduce_lr_on_plateau"
    why = (
        "the rate moves only after an evaluation, "
        f"by a factor of {number(factor)} ({count(len(moves), 'time')})"
    )
    recipe = {
        "lr_scheduler_type": Setting(name, "likely", why),
        "learning_rate": Setting(float(rates.values[0]), "likely", "the first logged rate"),
    }
    if factor != _DEFAULT_FACTORS[name]:
        recipe["lr_scheduler_kwargs"] = Setting({"factor": factor}, "likely", "the ratio of successive rates")
    return recipe


def _common_factor(sizes: np.ndarray, doubt: np.ndarray) -> float | None:
    """A round factor of which most moves are a power. The others may have hit a limit."""
    for size in sorted(set(np.round(sizes[:200], 9).tolist()))[:20]:
        factor = float(f"{np.exp(-size):.3g}")
        if not 0 < factor < 1 or number_bits(factor) > 8:
            continue
        powers = np.rint(sizes / -np.log(factor))
        if ((np.abs(sizes + powers * np.log(factor)) <= doubt) & (powers > 0) & (doubt < sizes)).mean() > 0.6:
            return factor
    return None
