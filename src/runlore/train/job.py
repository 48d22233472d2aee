"""What the frame gives a kind, and what the kind gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runlore.train.settings import Say


@dataclass(frozen=True)
class Launch:
    output: Path
    # The checkpoint to go on from.
    checkpoint: Path | None
    say: Say
    # Emptied afterwards. Whatever a kind leaves in it is copied into the output folder before training.
    scratch: Path


@dataclass(frozen=True)
class Job:
    """A trainer that is ready to run, and how to score what it makes."""

    trainer: Any
    # Its evaluation rows hold this as `eval_<metric>`.
    metric: str
    greater_is_better: bool
    # Identifies the data, so that a resume can tell if it changed.
    data_digest: str
    # Other scores to set the result against, by name.
    baselines: dict[str, float] = field(default_factory=dict)
    # Further metrics whose last values belong in the summary.
    also: tuple[str, ...] = ()
    # For a sampled score: the metric that holds its standard deviation, and the number of samples.
    spread: tuple[str, int] | None = None
    # Adds files to the folder of results.
    save_more: Callable[[Path], None] | None = None
