"""Fit the forecast's priors to finished runs, or score them.

    python scripts/fit_forecast.py LOG... [--rounds N] [--test LOG...]

Each finished supervised run of 40 rows or more with no fault is cut at 30, 50 and 70% of its plan. The fit
minimises the interval score and the error of the forecast against the true mean of the last tenth, each
relative to the error of taking the last value, so that smooth pre-training curves count beside noisy
fine-tunes. A LOG without a stated plan, such as a CSV of step, lr and loss, is taken to be whole,
and its plan to be its last step to two digits.
"""

import argparse
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import product

import numpy as np

import runlore
from runlore.forecast import Problem, pose, solve
from runlore.forecast.priors import Priors
from runlore.recover import recover

CUTS = (0.3, 0.5, 0.7)
COVERAGE = 0.86


@dataclass(frozen=True)
class Case:
    problem: Problem
    cut: float
    truth: float
    last_value: float
    is_curve: bool


def cases_of(path: str) -> list[Case]:
    report = runlore.explain(path)
    run, loss = report.run, report.run.signal("loss").finite
    planned, tenth = report.progress.planned_steps, len(loss) // 10
    if (
        report.objective != "supervised"
        or len(loss) < 40
        or any(f.rule != "overfitting" for f in report.faults)
    ):
        return []
    steps, truth = planned or int(float(f"{run.last_step:.2g}")), float(loss.values[-tenth:].mean())
    if loss.steps[-1] < 0.95 * steps or truth <= 0.05:
        return []
    cases = []
    for cut in CUTS:
        seen = {name: series.between(0, cut * steps) for name, series in run.metrics.items()}
        state = replace(
            run.state, max_steps=steps, global_step=None, epoch=None, told_to_stop=False, best_metric=None
        )
        part = replace(
            run, metrics={name: rows for name, rows in seen.items() if len(rows)}, state=state, summaries=()
        )
        last_value = float(part.signal("loss").finite.values[-tenth:].mean())
        cases.append(Case(pose(recover(part)), cut, truth, last_value, not planned))
    return cases


def misses(priors: Priors, cases: list[Case]) -> np.ndarray:
    """For each case, the logarithms of the forecast and of its interval's ends over the truth."""
    return np.log([np.maximum(solve(case.problem, priors), 1e-9) / case.truth for case in cases])


def cost(priors: Priors, cases: list[Case]) -> float:
    value, low, high = misses(priors, cases).T
    scale = np.abs(np.log([case.last_value / case.truth for case in cases])) + 0.02
    interval_score = high - low + 20 * np.maximum(np.maximum(low, -high), 0)
    scores = np.log1p(interval_score / scale / 4) + np.log1p(10 * np.abs(value) / scale) / 2
    is_curve = np.array([case.is_curve for case in cases])
    return sum(float(scores[side].mean()) for side in (is_curve, ~is_curve) if side.any())


def fit(priors: Priors, cases: list[Case], rounds: int) -> Priors:
    """Coordinate descent in steps that shrink, and then the narrowest interval that keeps its coverage."""
    best = cost(priors, cases)
    for step in (1 + 0.6 / (1 + done) for done in range(rounds)):
        for name in [name for name in asdict(priors) if name not in ("below", "above")]:
            for factor in (step, 1 / step):
                trial = replace(priors, **{name: float(f"{getattr(priors, name) * factor:.2g}")})
                if (score := cost(trial, cases)) < best - 1e-4:
                    priors, best = trial, score
                    break
    return calibrated(priors, [case for case in cases if not case.is_curve]) if rounds else priors


def calibrated(priors: Priors, cases: list[Case]) -> Priors:
    widths = {}
    for below, above in product(range(8, 21), range(6, 13)):
        trial = replace(priors, below=below / 10, above=above / 10)
        _, low, high = misses(trial, cases).T
        shortfall = max(0, COVERAGE - ((low <= 0) & (high >= 0)).mean())
        widths[trial] = shortfall, np.median(np.exp(high) - np.exp(low))
    return min(widths, key=widths.__getitem__)


def describe(title: str, priors: Priors, cases: list[Case]) -> None:
    for is_curve, kind in ((False, "runs"), (True, "curves")):
        if own := [case for case in cases if case.cut == 0.5 and case.is_curve == is_curve]:
            value, low, high = np.array(
                [np.divide(solve(case.problem, priors), case.truth) for case in own]
            ).T
            naive = np.median([abs(case.last_value / case.truth - 1) for case in own])
            print(
                f"{title}, {len(own)} {kind} cut at half: mean error {np.abs(value - 1).mean():.2%}, "
                f"median error / last value's {np.median(np.abs(value - 1)) / naive:.2f}, "
                f"covered {((low <= 1) & (high >= 1)).mean():.0%}, median width {np.median(high - low):.1%}"
            )


def read(paths: list[str]) -> list[Case]:
    cases = []
    for path in paths:
        with suppress(runlore.RunloreError):
            cases += cases_of(path)
    return cases


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="*", metavar="LOG")
    parser.add_argument("--rounds", type=int, default=3, help="0 only scores the present priors")
    parser.add_argument("--test", nargs="*", default=[], metavar="LOG", help="runs to score and not fit")
    asked = parser.parse_args()
    fitted_on = read(asked.logs)
    priors = fit(Priors(), fitted_on, asked.rounds) if fitted_on else Priors()
    print(*(f"    {name}: float = {value}" for name, value in asdict(priors).items()), sep="\n")
    describe("Fitted", priors, fitted_on)
    describe("Unseen", priors, read(asked.test))
