"""What runlore knows of a training engine. It only adds knowledge: a log that matches none is still read."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Engine:
    """In `signs` and `lines`, `#` stands for a number. Every pattern is a regular expression."""

    name: str
    # How a sentence names it.
    title: str = ""
    # Sought in a text with a line for each key, `line TEXT` for each kind of printed row, and `file NAME`.
    # All of a tuple must be found. Letter case does not count.
    signs: Sequence[str | tuple[str, ...]] = ()
    # Its folder in a traceback, for a log without such lines.
    package: str = ""
    # Keys whose words do not tell their role. Of several with one role, the first that is logged gets it.
    roles: Mapping[str, str] = field(default_factory=dict)
    # Its name for each of the recipe's settings. Advice leaves out one that it maps to "".
    settings: Mapping[str, str] = field(default_factory=dict)
    # Rewrites of lines that do not name their numbers.
    lines: Mapping[str, str] = field(default_factory=dict)
    # The header of its printed table, for a paste that lacks it, by a pattern for the rows.
    headers: Mapping[str, str] = field(default_factory=dict)
    # Sought in the text around the metrics, and in an args.yaml beside the log. Each captures a number.
    planned_steps: str = ""
    planned_epochs: str = ""
    # What it prints when training ends as intended.
    ends: str = ""
    # The keys to add up where it logs no total loss.
    parts: str = ""
    # A negative loss stands for "none on this rank".
    blanks_losses: bool = False
    # Each line gives the mean of its epoch so far, so only the last one is a row.
    running_means: bool = False
    # The step of an evaluation counts something else, such as batches or epochs.
    evaluations_count_apart: bool = False
    # Each row repeats the last evaluation, as a progress bar does.
    repeats_evaluations: bool = False
    # Steps are rounded to thousands.
    rounded_steps: bool = False

    def shows_in(self, evidence: str) -> bool:
        return any(
            all(
                re.search(part, evidence, re.M | re.I)
                for part in ((sign,) if isinstance(sign, str) else sign)
            )
            for sign in self.signs
        )
