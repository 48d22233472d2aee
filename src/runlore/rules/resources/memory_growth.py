import numpy as np

from runlore.rules._base import EVERY_OBJECTIVE, Facts, Findings, found, require_rows, rule
from runlore.stats import ratio, running_median
from runlore.words import number, percent

_CRASHES = ("gpu-out-of-memory", "host-out-of-memory")


@rule(EVERY_OBJECTIVE, needs=["memory"], explains=[*_CRASHES, "slowdown"], seen=False)
def memory_growth(facts: Facts, *, min_growth: float = 0.25) -> Findings:
    """Memory use keeps climbing.

    Signature: After the first tenth of the log, a memory metric rises in each quarter, by `min_growth` in all
    and by a tenth of that in the last one. If the job then ran out of memory, half as much is enough.
    Causes:
    - Tensors kept with their graph, as in a list of losses. If so, it grows by the same amount each quarter.
    - The allocator fragments under varied lengths.
    Fix: Detach tensors that you keep. Turn on `expandable_segments` in `PYTORCH_CUDA_ALLOC_CONF`, and pack
    examples.
    Harmless: A peak counter that rises and levels off.
    """
    signals = facts.run.roles.get("memory", ())
    require_rows(max((len(signal.finite) for signal in signals), default=0), 6, "memory")
    least = min_growth / (2 if facts.run.crash and facts.run.crash.rule in _CRASHES else 1)
    for signal in signals:
        if len(rows := signal.finite[len(signal.finite) // 10 :]) < 6:
            continue
        levels = running_median(rows.values, len(rows) // 20)[(len(rows) - 1) * np.arange(5) // 4]
        rises, growth = np.diff(levels), ratio(levels[4], levels[0]) - 1
        if levels[0] > 0 and rises.min() > 0 and growth > least and rises[-1] > 0.1 * rises.sum():
            yield found(
                "warning",
                f"{signal.name} climbs from {number(levels[0])} to {number(levels[4])} ({percent(growth)} "
                "more) and is still rising.",
                spans=[rows.span()],
                holds=[bool(rises.max() < 1.3 * rises.min()) or None, None],
                metric=signal.name,
                first=levels[0],
                last=levels[4],
            )
            return
