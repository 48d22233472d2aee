"""A Bayesian model of the log of the loss, in terms of the learning rate summed so far.

Training advances with the summed rate S, not with the step count. The log of the loss is taken to be

- a power law in S, with an opening transient and a slope that may drift (an integrated random walk);
- less a gain from annealing, in proportion to how far the rate has come down from its peak;
- less a gain from memorisation, in proportion to the rate summed over earlier epochs, which makes a
  staircase.

Each term has a Gaussian prior, so the forecast is a Gaussian process's. How large the terms are differs
a hundredfold between runs; a grid of sizes is therefore averaged over, each weighted by its likelihood.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from runlore.stats import Floats, line, median

# Priors, relative to the size of the power law. They maximise the likelihood of the true final loss of real
# runs cut at 15, 30, 50 and 70% (docs/accuracy.md).
_SLOPE_MEAN = 0.42
_TRANSIENT_SCALE, _TRANSIENT_MEAN = 0.97, 0.47
_ANNEALING_SCALE, _ANNEALING_MEAN = 0.62, 1.16
_LEAST_ANNEALING = 0.03
_LINEAR_SCALE = 0.22
_EARLY_MISFIT = 0.008
_MEMORY_MEAN, _MEMORY_WANDER = 0.48, 0.095
_LEVEL_WANDER = 0.054
# The slope drifts less as training goes on, as this power of S.
_CALMING = 0.41
# However well the past fits, this share of the predicted change is in doubt.
_STRUCTURAL_DOUBT = 0.27

# Sizes of the power law, of memorisation, of the slope's drift, and of the noise and swell of the data.
_NOISES = [(0.6, 0), (1.2, 0), (0.7, 2)]
_TERMS = product([0.013, 0.039, 0.116, 0.35, 1.04], [0.0054, 0.027, 0.136, 0.54], [0.23, 1.5, 4.5], _NOISES)
_SIZES = np.array([(*terms, *noises) for *terms, noises in _TERMS])
_SIZE_PRIOR = -0.15 * np.log(_SIZES[:, 0] / 0.116) ** 2 - 0.5 * np.log(_SIZES[:, 1])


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
        + _LINEAR_SCALE**2 * np.outer(linear, linear)
        + np.diag(np.append((_EARLY_MISFIT * power / features.summed)[:seen] ** 2, 0))
    )
    stairs = np.outer(memory, memory) + _MEMORY_WANDER * _walk(memory)
    distance = -np.expm1(-_CALMING * power) / _CALMING
    near, far = _walk(distance), np.maximum.outer(np.abs(distance), np.abs(distance))
    drift = near**2 * far / 2 - near**3 / 6 + _LEVEL_WANDER**2 * near
    variance = _noise(logs) ** 2
    scatter = np.diag(np.append(np.ones(seen), 1 / max(bins_in_target, 0.5))) * variance

    # Easy and hard stretches of data lift a few bins together, which must not pass for a change of slope.
    swell = np.zeros_like(scatter)
    swell[:seen, :seen] = 0.7 ** np.abs(np.subtract.outer(np.arange(seen), np.arange(seen)))
    swell[seen, seen] = 0.5
    swell *= variance

    size, memory_size, drift_size, noise_size, swell_size = (column[:, None, None] for column in _SIZES.T)
    # A run that has all but levelled off gains little from annealing, however steeply it began.
    recent = slice(min(int(features.summed[:seen].searchsorted(0.4)), max(seen - 5, 0)), seen)
    steepness = max(0.0, -line(power[recent], logs[recent])[0])
    annealing_size = np.minimum(size, steepness + _LEAST_ANNEALING)
    # The 1 leaves the overall level free.
    kernels = size**2 * (smooth + drift_size**2 * drift) + noise_size**2 * scatter + 1
    kernels += memory_size**2 * stairs + swell_size**2 * swell
    kernels += (_ANNEALING_SCALE * annealing_size) ** 2 * np.outer(annealed, annealed)
    expected = _TRANSIENT_MEAN * transient - _SLOPE_MEAN * power
    means = logs[-1] + size[:, 0] * expected - memory_size[:, 0] * _MEMORY_MEAN * memory
    means -= annealing_size[:, 0] * _ANNEALING_MEAN * annealed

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
    return np.where(same_side, np.minimum.outer(np.abs(distance), np.abs(distance)), 0.0)


def _noise(logs: Floats) -> float:
    """From second differences, capped so that an epoch's step does not count as noise."""
    squares = np.diff(logs, 2) ** 2
    return max(math.sqrt(float(np.minimum(squares, 9 * median(squares) + 1e-12).mean()) / 6), 1e-5)
