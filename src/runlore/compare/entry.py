"""One run of a comparison."""

import math
from dataclasses import dataclass

from runlore.report import Report


@dataclass(frozen=True)
class Entry:
    """`value` is NaN for a run that was dead by then."""

    path: str
    label: str
    report: Report | None
    value: float | None = None
    standard_error: float | None = None
    # By the curves alone. None where the noise cannot be told.
    within_noise_of_best: bool | None = None
    within_noise_of_previous: bool | None = None
    parts_from_best_at: int | None = None
    # Why it is not ranked.
    why: str | None = None
    seed: int | None = None
    # The label of the runs that differ from it only in their seed.
    group: str | None = None
    # By the spread between seeds where there are repeats, and else by the curves.
    tied: bool = False
    # What makes its value no fair match for the others'.
    caveats: tuple[str, ...] = ()
    # Why it can no longer win, where its forecast says so.
    cannot_win: str | None = None
    # At its own end, if it is over.
    final_value: float | None = None

    @property
    def faults(self) -> list[str]:
        return [finding.rule for finding in self.report.faults] if self.report else []

    @property
    def is_finite(self) -> bool:
        return self.value is not None and math.isfinite(self.value)
