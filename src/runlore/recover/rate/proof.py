"""Which values of a fitted schedule the log proves. A wrong `exact` is the worst thing runlore can say."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runlore.recover.rate.observed import CLEAR, PINNED, Observed
from runlore.recover.rate.search import Match
from runlore.schedules import ENDLESS_KINDS, Schedule
from runlore.stats import Floats

_TOLD_BY_WARMUP = ("WarmupLR", "WarmupDecayLR", "cosine_warmup_with_min_lr")


@dataclass(frozen=True)
class Proof:
    """`kind`, `warmup`, `peak` and `length` say whether the rows allow no other value."""

    match: Match
    rates: Observed
    alone: bool

    @property
    def schedule(self) -> Schedule:
        return self.match.fit.schedule

    @cached_property
    def updates(self) -> Floats:
        return self.match.fit.updates(self.rates.steps) * self.schedule.stride

    @cached_property
    def rising(self) -> int:
        return int((self.rates.changes & (self.updates > 0) & (self.updates < self.schedule.warmup)).sum())

    @cached_property
    def falling(self) -> Floats:
        values, past_warmup = self.rates.values, self.updates > self.schedule.warmup
        return values[self.rates.changes & past_warmup & (values < self.schedule.peak)]

    @property
    def flat(self) -> bool:
        return self.schedule.kind in ("constant", "WarmupLR")

    @property
    def on_plan(self) -> bool:
        planned = self.schedule.length == self.rates.planned and self.schedule.stride == 1
        return planned or self.schedule.kind in ENDLESS_KINDS

    def unrivalled(self, field: str) -> bool:
        own = getattr(self.schedule, field)
        return self.alone and all(getattr(rival, field) == own for rival in self.match.rivals)

    @cached_property
    def kind(self) -> bool:
        schedule, rates, options = self.schedule, self.rates, self.schedule.options()
        # At a few digits, a low floor or a power near 1 makes another type print the same.
        if rates.coarse or (schedule.kind in _TOLD_BY_WARMUP and self.rising < 2):
            return False
        if self.flat:
            # A flat rate may yet decay.
            return len(rates) > 2 and rates.reaches_end and self.unrivalled("kind")
        # Each option or free length takes a row to prove, and near its top one curve is like another.
        if len(self.falling) < 3 + len(options) + (not self.on_plan) + 3 * rates.rounded:
            return False
        if (options or not self.on_plan or rates.rounded) and self.falling.min() > 0.8 * schedule.peak:
            return False
        # Until it bottoms out, a short cosine is also the first cycle of one with restarts.
        bottomed = self.updates[-1] >= min(schedule.length, rates.planned or np.inf)
        return (self.on_plan or schedule.kind != "cosine" or bottomed) and self.unrivalled("kind")

    @property
    def starts_at_peak(self) -> bool:
        return bool(self.schedule.warmup == 0 and self.updates[0] == 0 and self.rates.steps[0] <= 1)

    @property
    def warmup_in_rows(self) -> bool:
        # One rising row is enough where the planned length fixes the lag.
        plain = self.on_plan and self.schedule.kind in ("linear", "cosine") and not self.rates.rounded
        held = self.flat and (self.rates.values == self.rates.values[-1]).sum() > 1
        past_it = (len(self.falling) >= 2 or held) and (self.kind or not self.schedule.options())
        return self.starts_at_peak or bool(self.rising >= (1 if plain else 2) and past_it)

    @property
    def warmup_in_bend(self) -> bool:
        """A cosine's bend gives its span, and so where it began."""
        plain = self.schedule.kind == "cosine" and self.on_plan and not self.schedule.options()
        return plain and self.kind and not self.rates.rounded and not self.schedule.warmup % 1

    @property
    def warmup_in_digits(self) -> bool:
        """Whether rounded rows fix the slope and the peak so well that one step more or less would show."""
        if self.rising < 3 or self.match.fit.skips or not (self.on_plan and self.warmup_in_rows):
            return False
        rates, warmup = self.rates, self.schedule.warmup
        after = int(self.updates.searchsorted(warmup))
        corner = rates[after - 1 : after + 1]
        # From a row well below the peak, another type of decay leads back to another peak.
        doubt = (corner.blur / corner.values).sum() + 1 - corner.values[-1] / self.schedule.peak
        return self.schedule.warmup_curve == "linear" and bool(CLEAR * doubt * warmup < 1)

    @property
    def warmup(self) -> bool:
        shown = self.warmup_in_digits if self.rates.coarse else self.warmup_in_rows or self.warmup_in_bend
        return shown and self.unrivalled("warmup") and self.schedule.stride == 1

    @property
    def peak(self) -> bool:
        # A bend or a flat top gives the height; a line could have begun anywhere.
        topped = self.flat or (self.on_plan and self.schedule.kind in ("cosine", "warmup_stable_decay"))
        agreed = all(abs(rival.peak / self.schedule.peak - 1) < PINNED for rival in self.match.rivals)
        pinned = self.alone and agreed and self.match.fit.peak_doubt < PINNED and not self.rates.coarse
        return pinned and (self.warmup_in_rows or (topped and self.kind))

    @property
    def length(self) -> bool:
        shown = self.on_plan or (self.warmup and self.rising > 1)
        return shown and self.kind and self.unrivalled("length") and not self.rates.rounded
