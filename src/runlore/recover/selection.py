"""Which metric chose the best checkpoint, and in which direction."""

import re

import numpy as np

from runlore.report import Recipe, Setting
from runlore.roles import is_held_out
from runlore.run import Run

_NOT_SCORES = re.compile(r"runtime|per_second|preparation_time|num_tokens|gen_len|_total$|thresh$")


def evaluation_scores(run: Run) -> list[str]:
    """The evaluation metrics that measure the model, not the evaluation."""
    return [name for name in run.metrics if is_held_out(name) and not _NOT_SCORES.search(name)]


def selection_settings(run: Run) -> Recipe:
    best = run.state.best_metric
    names = [name for name in evaluation_scores(run) if best is not None and (run[name].values == best).any()]
    if not names:
        return {}
    # A metric that merely passed through the value is not the one.
    names = [n for n in names if best in (np.nanmin(run[n].values), np.nanmax(run[n].values))] or names
    why = "best_metric is one of its values" + (
        f", and of {len(names) - 1} more metrics" if len(names) > 1 else ""
    )
    recipe = {"metric_for_best_model": Setting(names[0], "exact" if len(names) == 1 else "likely", why)}
    values = run[names[0]].finite.values
    if values.min() < values.max() and best in (values.min(), values.max()):
        highest = bool(best == values.max())
        why = f"best_metric is its {'highest' if highest else 'lowest'} value"
        recipe["greater_is_better"] = Setting(highest, "likely", why)
    return recipe
