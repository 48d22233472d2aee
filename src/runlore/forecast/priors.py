"""The forecast model's priors. `scripts/fit_forecast.py` fits them, and prints these lines."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Priors:
    """Means and scales are relative to the size of the power law."""

    slope_mean: float = 1.0
    transient_mean: float = 1.2
    transient_scale: float = 1.2
    annealing_mean: float = 0.94
    annealing_scale: float = 0.81
    # The gain from annealing comes late: it follows this power of the rate.
    annealing_power: float = 0.68
    least_annealing: float = 0.013
    linear_scale: float = 0.062
    early_misfit: float = 0.008
    memory_mean: float = 0.83
    memory_wander: float = 0.11
    level_wander: float = 0.11
    drift_scale: float = 1.3
    # The slope drifts less as training goes on, as this power of the summed rate.
    calming: float = 0.32
    # How much likelier a small power law and little memorisation are.
    size_pull: float = 0.48
    memory_pull: float = 1.3
    # However well the past fits, this share of the predicted change is in doubt.
    structural_doubt: float = 0.044
    # The interval's two sides, as multiples of the model's own. `below` is for runs of several epochs.
    below: float = 1.4
    above: float = 1.0
