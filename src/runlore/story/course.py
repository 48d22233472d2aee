"""How the loss or reward moved, and what looks alarming in it but is not."""

from collections.abc import Iterator, Sequence

import numpy as np

from runlore.recover import Facts
from runlore.report import Finding
from runlore.roles import direction_of
from runlore.rules import voids_loss
from runlore.series import Series
from runlore.stats import (
    bin_means,
    bin_starts,
    final_stretch,
    head,
    mean,
    median,
    noise,
    running_median,
    tail,
    true_spans,
)
from runlore.words import count, listing, number

_BINS = 40
_GRPO_LOSS_FAULTS = ("kl-explosion", "grpo-zero-reward-variance", "zero-gradient")
_MOST_COMPONENTS = 6


def _ends(values: np.ndarray) -> tuple[float, float, float]:
    """The level at the start and at the end, and the noise in their difference."""
    scatter, last = noise(values), tail(values, 0.05, 3 if len(values) >= 20 else 1)
    first = head(values, 0.05)
    # A start that stands clear of the noise is quoted as it is; averaging would hide a quick descent.
    if abs(values[0] - mean(first)) > 3 * scatter:
        first = values[:1]
    last = last[-1:] if scatter < 0.01 * abs(last[-1]) else last
    return mean(first), mean(last), scatter * (1 / len(first) + 1 / len(last)) ** 0.5


def main_metric(facts: Facts, findings: Sequence[Finding]) -> Iterator[str]:
    name = facts.main_metric
    if name is None or name.startswith("eval_"):
        planned, interval = facts.run.state.max_steps, facts.run.state.logging_steps
        why = (
            f": `logging_steps` is {interval:,}, beyond its last step"
            if interval and planned and interval > facts.run.last_step
            else ""
        )
        yield f"No training loss was logged{why}."
        if facts.run.summaries and "train_loss" in facts.run.summaries[-1]:
            yield f"Its mean over the run was {number(facts.run.summaries[-1]['train_loss'])}."
        return
    logged, subject = facts.run[name], "The loss" if name == "loss" else "The reward"
    series = logged.finite
    if name == "loss" and any(map(voids_loss, findings)):
        series = series[: final_stretch(series.values == 0)]
    until = (
        f", and is {number(logged.values[-1])} from then on"
        if len(series) and series.steps[-1] < logged.steps[-1]
        else ""
    )
    if not len(series):
        yield f"{subject} is {number(logged.values[-1])} throughout."
    elif len(series) == 1:
        yield f"{subject} is {number(series.values[0])} at {facts.at(series.steps[0])}{until}."
    else:
        first, last, error = _ends(series.values)
        by = f" by {facts.at(series.steps[-1])}" if until else ""
        if 0.15 * abs(first) < abs(last - first) <= 2 * error:
            yield (
                f"{subject} swings between {number(series.values.min())} and "
                f"{number(series.values.max())}{by}{until}."
            )
        elif abs(last - first) <= 2 * error or number(first) == number(last):
            yield f"{subject} ends near where it began, at about {number(last)}{by}{until}."
        else:
            yield (
                f"{subject} {'falls' if last < first else 'rises'} from {number(first)} to "
                f"{number(last)}{by}{until}."
            )
            if all(finding.rule != "epoch-staircase" for finding in findings):
                yield from _second_wind(facts, series, 1 if last < first else -1)


def _second_wind(facts: Facts, series: Series, sign: int) -> Iterator[str]:
    """A plateau, and then a second descent (or, for a reward, ascent)."""
    if len(series) < _BINS or (sign < 0) != facts.is_reinforcement:
        return
    levels, steps = sign * bin_means(series.values, _BINS), series.steps[bin_starts(len(series), _BINS)]
    gains = levels[:-2] - levels[2:]
    for first, last in true_spans(np.abs(gains) < 0.3 * gains[_BINS // 5 :].max()):
        level, later = levels[last + 1], levels[last + 1] - levels[-1]
        epoch = float(facts.epochs_at(steps[last + 2 : last + 3])[0])
        # A plateau that ends with its epoch is a step of the usual staircase.
        flat = abs(levels[first] - level) < 0.4 * later and not (
            epoch > 0.8 and min(epoch % 1, -epoch % 1) < 0.15
        )
        if (
            last - first >= 4
            and last < len(gains) - 3
            and flat
            and later > max(0.2 * (levels[0] - levels[-1]), 10 * noise(levels), 0.1 * abs(level))
        ):
            yield (
                f"It lingers near {number(sign * median(levels[first : last + 2]), 2)} from about "
                f"{facts.at(_round(steps[first]))} to "
                f"{_round(steps[last + 2]):,}, "
                f"then {'climbs' if sign < 0 else 'descends'} {'again' if first else 'at last'}."
            )
            return


def _round(step: int) -> int:
    return int(float(f"{step:.2g}"))


def held_out(facts: Facts) -> Iterator[str]:
    chosen = facts.recipe.get("metric_for_best_model")
    names = dict.fromkeys(
        [
            *(["eval_reward"] if facts.is_reinforcement else facts.eval_loss_names[:1]),
            *([chosen.value] if chosen else []),
        ]
    )
    for name in names:
        series, sign = facts.run[name].finite, direction_of(name)
        if not len(series):
            continue
        row = int((sign * series.values).argmax()) if sign else len(series) - 1
        best, last = number(series.values[row]), number(series.values[-1])
        if len(series) == 1:
            yield f"{name} is {last} at {facts.at(series.steps[0])}."
        elif not np.ptp(series.values):
            yield f"{name} is {last} at every evaluation."
        elif best == last:
            yield f"{name} goes from {number(series.values[0])} to {last}{', its best' if sign else ''}."
        else:
            yield f"{name} is best at {facts.at(series.steps[row])}, {best}, and ends at {last}."


def components(facts: Facts) -> Iterator[str]:
    parts = {name: series.finite for name, series in facts.components.items() if len(series.finite) >= 10}
    if len(parts) > 1:
        clauses = [
            f"{name} {_component_course(facts, series)}"
            for name, series in list(parts.items())[:_MOST_COMPONENTS]
        ]
        more = f"; and {len(parts) - len(clauses)} more" if len(parts) > len(clauses) else ""
        yield f"Of its parts, {'; '.join(clauses)}{more}."


def _component_course(facts: Facts, series: Series) -> str:
    values = series.values
    if not np.ptp(values):
        return f"is always {number(values[0])}"
    first, last, error = _ends(values)
    last = median(tail(values, 0.15, 3)) if len(values) > 30 else last
    if abs(last - first) <= max(2.5 * error, 0.02 * abs(last)):
        return f"stays near {number(mean(values), 2)}"
    if last < first:
        return f"falls from {number(first, 2)} to {number(last, 2)}"
    smooth, ceiling = (
        running_median(values, max(3, len(values) // 30) if noise(values) > 0.05 * (last - first) else 3),
        values.max(),
    )
    # Its maximum is not logged, but a value that many rows reach and none passes is one.
    if mean(tail(values, 0.3) == ceiling) > 0.3 and last >= ceiling - 0.02 * (ceiling - first):
        step = series.steps[(smooth >= ceiling - 0.1 * (ceiling - first)).argmax()]
        return f"saturates at {number(ceiling, 2)} by {facts.at(step)}"
    row = int((running_median(values, max(3, len(values) // 10)) >= last - 0.1 * (last - first)).argmax())
    if row < 0.7 * len(values):
        return (
            f"rises from {number(first, 2)} and stalls near {number(mean(values[row:]), 2)} from "
            f"{facts.at(_round(series.steps[row]))}"
        )
    return f"rises from {number(first, 2)} to {number(last, 2)}"


def reassurances(facts: Facts, findings: Sequence[Finding]) -> Iterator[str]:
    if any(finding.severity == "error" for finding in findings):
        return
    run, loss = facts.run, facts.run["loss"].finite.values
    if facts.objective == "grpo" and len(loss) and not any(f.rule in _GRPO_LOSS_FAULTS for f in findings):
        beta = facts.recipe.get("beta")
        if beta and beta.value and beta.certainty != "estimate":
            yield f"Its loss is only {beta.value:g} x kl, so its rise is normal: judge by the reward."
        else:
            yield "A GRPO loss near zero, negative or rising is normal: judge by the reward."
    if facts.objective == "supervised" and (period := _sawtooth_period(run["loss"].finite)):
        yield (
            f"The loss repeats a pattern every {count(period, run.unit)}, "
            "as batches grouped by length or a fixed data order do."
        )
    norm = run["grad_norm"]
    if (
        (odd := len(norm) - len(norm.finite))
        and not facts.rates.skips
        and all(f.rule != "fp16-overflow-stall" for f in findings)
    ):
        steps = listing([f"{step:,}" for step in norm.steps[~np.isfinite(norm.values)][:100].tolist()], 3)
        yield (
            f"grad_norm is not finite at {run.unit}{'s' * (odd > 1)} {steps}; "
            "beside a sane loss that is usually fp16 skipping a step."
        )
    mean_loss = run.summaries[-1].get("train_loss", 0) if run.summaries else 0
    if len(loss) > 1 and not facts.is_reinforcement and mean_loss > 1.3 * mean(tail(loss, 0.05)) > 0:
        yield f"The summary's train_loss, {number(mean_loss)}, is the mean of the whole run."


def _sawtooth_period(loss: Series) -> int | None:
    changes = np.diff(loss.values[-400:])
    changes = changes - mean(changes)
    if len(changes) < 12 or not (power := float((changes**2).sum())):
        return None
    for lag in range(3, min(len(changes) // 3, 60) + 1):
        if float((changes[lag:] * changes[:-lag]).sum()) / power * len(changes) / (len(changes) - lag) > 0.75:
            # A smooth curve resembles itself at every lag.
            turning = mean(changes[1:] * changes[:-1] < 0) > 1.5 / lag
            return lag * loss.interval if turning else None
    return None
