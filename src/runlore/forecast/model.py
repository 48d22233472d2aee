"""A Bayesian model of the log of the loss, in terms of the learning rate summed so far.

Training advances with the summed rate S, not with the step count. The log of the loss is taken to be

- a power law in S, with an opening transient and a slope that may drift (an integrated random walk);
- less a gain from annealing, which grows as the rate comes down from its peak;
- less a gain from memorisation, in proportion to the rate summed over earlier epochs, which makes a
  staircase.

Each term has a Gaussian prior, so the forecast is a Gaussian process's. How large the terms are differs
a hundredfold between runs; a grid of sizes is therefore averaged over, each weighted by its likelihood.
"""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from runlore.forecast.priors import Priors
from runlore.stats import Floats, line, median

# Sizes of the power law, of memorisation, of the slope's drift, and of the noise and swell of the data.
_NOISES = [(0.6, 0), (1.2, 0), (0.7, 2)]
_TERMS = product([0.013, 0.039, 0.116, 0.35, 1.04], [0.0054, 0.027, 0.136, 0.54], [0.23, 1.5, 4.5], _NOISES)
_SIZES = np.array([(*terms, *noises) for *terms, noises in _TERMS])


@dataclass(frozen=True)
class Features:
    """One entry for each bin of the log, then one for the stretch to be forecast. S is 1 at the last row."""

    summed: Floats
    log_summed: Floats
    transient: Floats
    earlier_epochs: Floats
    annealed: Floats


def predict(features: Features, logs: Floats, bins_in_target: float, priors: Priors) -> Floats:
    """The median of the target's log loss and the ends of its 90% interval, given each bin's."""
    seen = len(logs)
    cooled = 1 - np.maximum(1 - features.annealed, 0) ** priors.annealing_power
    power, memory, annealed = (
        f - f[seen - 1] for f in (features.log_summed, features.earlier_epochs, cooled)
    )
    transient, linear = features.transient - 1, features.summed - 1
    smooth = (
        np.outer(power, power)
        + priors.transient_scale**2 * np.outer(transient, transient)
        + priors.linear_scale**2 * np.outer(linear, linear)
        + np.diag(np.append((priors.early_misfit * power / features.summed)[:seen] ** 2, 0))
    )
    stairs = np.outer(memory, memory) + priors.memory_wander * _walk(memory)
    distance = -np.expm1(-priors.calming * power) / priors.calming
    near, far = _walk(distance), np.maximum.outer(np.abs(distance), np.abs(distance))
    drift = near**2 * far / 2 - near**3 / 6 + priors.level_wander**2 * near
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
    annealing_size = np.minimum(size, steepness + priors.least_annealing)
    # The 1 leaves the overall level free.
    kernels = (
        size**2 * (smooth + (priors.drift_scale * drift_size) ** 2 * drift) + noise_size**2 * scatter + 1
    )
    kernels += memory_size**2 * stairs + swell_size**2 * swell
    kernels += (priors.annealing_scale * annealing_size) ** 2 * np.outer(annealed, annealed)
    expected = priors.transient_mean * transient - priors.slope_mean * power
    means = logs[-1] + size[:, 0] * expected - memory_size[:, 0] * priors.memory_mean * memory
    means -= annealing_size[:, 0] * priors.annealing_mean * annealed

    past, cross, surprises = kernels[:, :seen, :seen], kernels[:, :seen, seen], logs - means[:, :seen]
    solved = np.linalg.solve(past, np.stack([surprises, cross], axis=2))
    likelier = -priors.size_pull * np.log(_SIZES[:, 0] / 0.116) ** 2 - priors.memory_pull * np.log(
        _SIZES[:, 1]
    )
    evidence = likelier - 0.5 * ((surprises * solved[:, :, 0]).sum(axis=1) + np.linalg.slogdet(past)[1])
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()
    centres = means[:, seen] + (cross * solved[:, :, 0]).sum(axis=1)
    variances = np.maximum(kernels[:, seen, seen] - (cross * solved[:, :, 1]).sum(axis=1), 0)
    doubts = np.sqrt(variances + (priors.structural_doubt * (centres - logs[-3:].mean())) ** 2 + 1e-8)
    centre, low, high = _quantiles(weights, centres, doubts)
    # A model that meets its data again may start to memorise it, which nothing so far need show.
    below = priors.below if features.earlier_epochs[seen] > 0 else priors.above
    return np.array([centre, centre - below * (centre - low), centre + priors.above * (high - centre)])


def _quantiles(weights: Floats, centres: Floats, doubts: Floats) -> Floats:
    """Of the mixture itself, whose variance one unlikely size would swell. Its parts have logistic tails."""
    likely = weights > 1e-4
    grid = np.sort((centres[likely] + np.outer([-3, -1.5, 0, 1.5, 3], doubts[likely])).ravel())[:, None]
    shares = (0.5 + 0.5 * np.tanh(0.85 * (grid - centres[likely]) / doubts[likely])) @ weights[likely]
    return np.interp([0.5, 0.05, 0.95], shares, grid[:, 0]) if len(grid) else np.full(3, np.nan)


def _walk(distance: Floats) -> Floats:
    """The covariance of a random walk that runs both ways from distance 0."""
    same_side = np.outer(distance, distance) > 0
    return np.where(same_side, np.minimum.outer(np.abs(distance), np.abs(distance)), 0.0)


def _noise(logs: Floats) -> float:
    """From second differences, capped so that an epoch's step does not count as noise."""
    squares = np.diff(logs, 2) ** 2
    return max(math.sqrt(float(np.minimum(squares, 9 * median(squares) + 1e-12).mean()) / 6), 1e-5)
