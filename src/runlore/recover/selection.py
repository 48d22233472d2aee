"""Which metric chose the best checkpoint, and in which direction."""

import re

import numpy as np

from runlore.report import Recipe, Setting
from runlore.run import Run

_NOT_SCORES = re.compile(r"runtime|per_second|preparation_time|num_tokens|gen_len|_total$|thresh$")
_LOWER_IS_BETTER = re.compile(
    r"loss|perplexity|error|(?:^|[_/ -])(?:wer|cer|per|ter|ppl|mse|mae|rmse|fid|eer|der)(?:$|[_/ -])"
)
_HIGHER_IS_BETTER = re.compile(
    r"reward$|success|acc|f1|bleu|rouge|exact|iou|auc|pearson|spearman|matthews|mcc|meteor|chrf|ndcg|mrr|dice|(?:^|_)map"
)


def evaluation_scores(run: Run) -> list[str]:
    """The evaluation metrics that measure the model, not the evaluation."""
    return [name for name in run.metrics if name.startswith("eval_") and not _NOT_SCORES.search(name)]


def better_direction(name: str) -> int:
    """1 if by its name higher is better, -1 if lower is, and 0 if the name does not tell."""
    name = name.lower()
    return -1 if _LOWER_IS_BETTER.search(name) else 1 if _HIGHER_IS_BETTER.search(name) else 0


def selection_settings(run: Run) -> Recipe:
    best = run.state.best_metric
    names = [name for name in evaluation_scores(run) if best is not None and (run[name].values == best).any()]
    if not names:
        return {}
    # A metric that merely passed through the value is not the one.
    names = [n for n in names if best in (np.nanmin(run[n].values), np.nanmax(run[n].values))] or names
    why = "best_metric is one of its values" + (f", as of {len(names) - 1} more" if len(names) > 1 else "")
    recipe = {"metric_for_best_model": Setting(names[0], "exact" if len(names) == 1 else "likely", why)}
    values = run[names[0]].finite.values
    if values.min() < values.max() and best in (values.min(), values.max()):
        highest = bool(best == values.max())
        why = f"best_metric is its {'highest' if highest else 'lowest'} value"
        recipe["greater_is_better"] = Setting(highest, "likely", why)
    return recipe
