import re

import numpy as np

from runlore.rules._base import GROUPED, Do, Facts, Findings, Unchecked, found, rule
from runlore.rules._spans import steps_covered
from runlore.stats import mean
from runlore.words import count, listing

# Functions that rightly pay nothing: a penalty that is never due, or a hook that only prints.
_PASSIVE = re.compile(r"penal|repetit|overlong|punish|print|debug|(?:^|_)log(?:ging|ger)?(?:_|$)", re.I)


@rule(GROUPED, seen=True)
def reward_component_dead(facts: Facts, *, min_steps: float = 50) -> Findings:
    """One reward function never pays.

    Signature: A component is 0, or one value below that, in every row of `min_steps` steps or more, while
    another one moves.
    Causes:
    - Its pattern is too strict, as when `.` must match a newline.
    - It expects an opening tag that the chat template already supplied.
    - It cannot parse the reference answer, and falls back to a default.
    - Completions are cut off before the part that it scores. If so, most of them reach the cap.
    Fix: Run that function on logged completions (`log_completions`), and fix or drop it.
    Harmless: A component at its maximum, and one named as a penalty or a logging hook, which gets a note.
    """
    parts = facts.components
    if len(parts) < 2:
        raise Unchecked("no rewards/<function> for two or more functions")
    rows = max(parts.values(), key=len)
    if len(rows) < 3 or steps_covered(facts, rows) < min_steps:
        raise Unchecked(f"needs {min_steps:g} steps")
    dead = [name for name, part in parts.items() if not np.ptp(part.values) and part.values[0] <= 0]
    active = [name for name in dead if not _PASSIVE.search(name)]
    if dead and any(np.ptp(part.values) for part in parts.values()):
        named, capped = active or dead, mean(facts.run.signal("clipped_share").finite.values)
        lengths = facts.run.signal("completion_length").finite.values
        if capped != capped and len(lengths):
            capped = mean(lengths) / lengths.max() if mean(lengths) < 0.5 * lengths.max() else capped
        pay = "one amount, of 0 or less," if any(parts[name].values[0] for name in named) else "exactly 0"
        yield found(
            "warning" if active else "note",
            f"{listing(named)} paid {pay} in all {count(len(rows), 'row')}, so "
            f"{'they teach' if len(named) > 1 else 'it teaches'} nothing.",
            *([] if active else [Do("Nothing, if it is a penalty that was never due or only logs.")]),
            holds=[None, None, None, capped > 0.75 if capped == capped else None],
            components=named,
        )
