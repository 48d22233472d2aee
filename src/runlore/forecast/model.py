"""A Bayesian model of the log of the loss, in terms of the learning rate summed so far.

Training advances with the summed rate S, not with the step count. The log of the loss is taken to be

- a power law in S, with an opening transient and a slope that may drift (an integrated random walk);
- less a gain from annealing, in proportion to how far the rate has come down from its peak;
- less a gain from memorisation, in proportion to the rate summed over earlier epochs, which makes a staircase.

Each term has a Gaussian prior, so the forecast is a Gaussian process's. How large the terms are differs
a hundredfold between runs; a grid of sizes is therefore averaged over, each weighted by its likelihood.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from runlore.stats import Floats, median

# Priors, relative to the size of the power law. They maximise the likelihood of the true final loss of real
# runs cut at 30, 50 and 70% (docs/accuracy.md).
_SLOPE_MEAN = 0.56
_TRANSIENT_SCALE, _TRANSIENT_MEAN = 0.84, 0.43
_ANNEALING_SCALE, _ANNEALING_MEAN = 0.55, 0.74
_LINEAR_SCALE = 0.2
_EARLY_MISFIT = 0.01
_MEMORY_MEAN, _MEMORY_WANDER = 0.54, 0.06
_LEVEL_WANDER = 0.06
# However well the past fits, this share of the predicted change is in doubt.
_STRUCTURAL_DOUBT = 0.19

# Sizes of the power law, of memorisation, of the slope's drift, and of the noise against its estimate.
_SIZES = np.array(
    list(product([0.022, 0.067, 0.2, 0.6, 1.8], [0.007, 0.035, 0.18, 0.7], [0.14, 0.9, 2.7], [0.6, 1.2]))
)
_SIZE_PRIOR = -0.15 * np.log(_SIZES[:, 0] / 0.2) ** 2 - 0.5 * np.log(_SIZES[:, 1])


@dataclass(frozen=True)
class Features:
    """One entry for each bin of the log, then one for the stretch to be forecast. S is 1 at the last row."""

    summed: Floats
    log_summed: Floats
    transient: Floats
    earlier_epochs: Floats
    annealed: Floats


def predict(features: Features, logs: Floats, bins_in_target: float) -> tuple[float, float]:
    """The mean and standard deviation of the target's log loss, given each bin's."""
    seen = len(logs)
    power, memory, annealed = (
        f - f[seen - 1] for f in (features.log_summed, features.earlier_epochs, features.annealed)
    )
    transient, linear = features.transient - 1, features.summed - 1
    smooth = (
        np.outer(power, power)
        + _TRANSIENT_SCALE**2 * np.outer(transient, transient)
        + _ANNEALING_SCALE**2 * np.outer(annealed, annealed)
        + _LINEAR_SCALE**2 * np.outer(linear, linear)
        + np.diag(np.append((_EARLY_MISFIT * power / features.summed)[:seen] ** 2, 0))
    )
    stairs = np.outer(memory, memory) + _MEMORY_WANDER * _walk(memory)
    near, far = _walk(power), np.maximum.outer(np.abs(power), np.abs(power))
    drift = near**2 * far / 2 - near**3 / 6 + _LEVEL_WANDER**2 * near
    scatter = np.diag(np.append(np.ones(seen), 1 / max(bins_in_target, 0.5))) * _noise(logs) ** 2

    size, memory_size, drift_size, noise_size = (column[:, None, None] for column in _SIZES.T)
    # The 1 leaves the overall level free.
    kernels = (
        size**2 * (smooth + drift_size**2 * drift) + memory_size**2 * stairs + noise_size**2 * scatter + 1
    )
    expected = _TRANSIENT_MEAN * transient - _SLOPE_MEAN * power - _ANNEALING_MEAN * annealed
    means = logs[-1] + size[:, 0] * expected - memory_size[:, 0] * _MEMORY_MEAN * memory

    past, cross, surprises = kernels[:, :seen, :seen], kernels[:, :seen, seen], logs - means[:, :seen]
    solved = np.linalg.solve(past, np.stack([surprises, cross], axis=2))
    evidence = _SIZE_PRIOR - 0.5 * ((surprises * solved[:, :, 0]).sum(axis=1) + np.linalg.slogdet(past)[1])
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()
    centres = means[:, seen] + (cross * solved[:, :, 0]).sum(axis=1)
    variances = np.maximum(kernels[:, seen, seen] - (cross * solved[:, :, 1]).sum(axis=1), 0)
    centre = float(weights @ centres)
    structural = _STRUCTURAL_DOUBT * (centre - float(logs[-3:].mean()))
    return centre, math.sqrt(float(weights @ (variances + (centres - centre) ** 2)) + structural**2 + 1e-8)


def _walk(distance: Floats) -> Floats:
    """The covariance of a random walk that runs both ways from distance 0."""
    same_side = np.outer(distance, distance) > 0
    covariance: Floats = same_side * np.minimum.outer(np.abs(distance), np.abs(distance))
    return covariance


def _noise(logs: Floats) -> float:
    """From second differences, capped so that an epoch's step does not count as noise."""
    squares = np.diff(logs, 2) ** 2
    return max(math.sqrt(float(np.minimum(squares, 9 * median(squares) + 1e-12).mean()) / 6), 1e-5)
