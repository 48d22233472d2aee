"""Faults of time and memory."""

import re
from collections.abc import Iterator
from itertools import pairwise

from runlore.recover import Facts
from runlore.recover.progress import step_seconds
from runlore.report import Finding
from runlore.rules._base import EVERY_OBJECTIVE, Unchecked, require_rows, rule
from runlore.rules._signals import shift
from runlore.stats import final_stretch, median, ratio, running_median, tail
from runlore.words import number, percent

_MEMORY = re.compile(r"memory|vram|(?:^|[_/])mem(?:$|[_/(])", re.I)


@rule(EVERY_OBJECTIVE, explains=["run-ended-early", "slowdown"], seen=False)
def memory_growth(facts: Facts, *, min_growth: float = 0.25) -> Iterator[Finding]:
    """Memory use keeps climbing.

    Signature: After the first tenth of the log, a memory metric rises in each quarter, by `min_growth` in all
    and by a tenth of that in the last one. If the job then ran out of memory, half as much is enough.
    Causes:
    - The allocator fragments under varied lengths. If so, reserved memory grows while allocated memory does
      not.
    - Tensors kept with their graph, as in a list of losses. If so, it grows by the same amount each step.
    Fix: Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, and pack examples or lower `max_length`.
    Harmless: A peak counter that rises and levels off.
    """
    names = [name for name in facts.run.metrics if _MEMORY.search(name) and "loss" not in name]
    if not names:
        raise Unchecked("no memory(GiB)")
    least = min_growth / (2 if facts.run.crash and facts.run.crash.kind == "out-of-memory" else 1)
    require_rows(max(len(facts.run[name].finite) for name in names), 6, names[0])
    for name in names[:20]:
        series = facts.run[name].finite
        series = series[len(series) // 10 :]
        if len(series) < 6:
            continue
        smooth = running_median(series.values, len(series) // 20)
        levels = [float(smooth[(len(smooth) - 1) * part // 4]) for part in range(5)]
        growth = ratio(levels[4], levels[0]) - 1
        rising = all(after > before > 0 for before, after in pairwise(levels))
        if rising and growth > least and levels[4] - levels[3] > 0.1 * (levels[4] - levels[0]):
            yield Finding(
                "warning",
                f"{name} climbs from {number(levels[0])} to {number(levels[4])} ({percent(growth)} more) "
                "and is still rising.",
                spans=(series.span(),),
                evidence={"metric": name, "first": levels[0], "last": levels[4]},
            )
            return


@rule(EVERY_OBJECTIVE, seen=False)
def slowdown(facts: Facts, *, min_ratio: float = 1.5) -> Iterator[Finding]:
    """Steps take longer than they did.

    Signature: Over the last fifth of the log or more, a step takes `min_ratio` times its early median. It is
    a note where completions grew as much, or where `eval_runtime` is the only clock.
    Causes:
    - Longer samples or completions. If so, tokens per step grew too.
    - Memory spilling to the host, often from the first evaluation on.
    - Slow data loading, or another job on the machine. If so, the GPU is idle part of the time.
    Fix: Compare with sample lengths first; then try a smaller batch or more `dataloader_num_workers`.
    Harmless: Compilation at the start, and pauses to save or evaluate.
    """
    times, what = step_seconds(facts.run), "A step"
    if not len(times):
        times, what = facts.run["eval_runtime"].finite, "An evaluation"
    if not len(times):
        raise Unchecked("no step_time")
    require_rows(len(times), 15 if what == "A step" else 6, "step_time")
    early = median(times.values[1 : max(4, len(times) // 4)])
    onset = final_stretch(running_median(times.values, max(3, len(times) // 10)) > min_ratio * early)
    # Progress bars count whole seconds, which is too coarse for rows under a few seconds apart.
    coarse = "elapsed_time" in facts.run and early * times.interval < 4
    if early <= 0 or coarse or len(times) - onset < max(3, len(times) // 5):
        return
    late = median(tail(times.values[onset:], 0.5))
    lengths = shift(facts.run["completions/mean_length"].finite.values)
    longer = lengths.late > 0.7 * late / early * lengths.early
    yield Finding(
        "note" if longer or what != "A step" else "warning",
        f"{what} takes {number(late)} s from {facts.at(times.steps[onset])} on, "
        f"against {number(early)} s early in the run."
        + (" Completions grew about as much." if longer else ""),
        spans=(times.span(onset),),
        evidence={"early_seconds": early, "late_seconds": late},
    )
