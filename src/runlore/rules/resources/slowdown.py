from runlore.recover.progress import step_seconds
from runlore.rules._base import EVERY_OBJECTIVE, Do, Facts, Findings, Unchecked, found, require_rows, rule
from runlore.stats import final_stretch, head, mean, median, running_median, tail
from runlore.words import number


@rule(EVERY_OBJECTIVE, seen=False)
def slowdown(facts: Facts, *, min_ratio: float = 1.5) -> Findings:
    """Steps take longer than they did.

    Signature: Over the last fifth of the log or more, a step takes `min_ratio` times its early median. It is
    a note where completions grew as much, or where `eval_runtime` is the only clock.
    Causes:
    - Longer samples, or memory spilling to the host.
    - Slow data loading, or another job on the machine.
    Fix: Compare with sample lengths first; then try a smaller batch or more `dataloader_num_workers`.
    Harmless: Compilation at the start, and pauses to save or evaluate.
    """
    is_step = bool(len(times := step_seconds(facts.run)))
    if not len(times := times or facts.run["eval_runtime"].finite):
        raise Unchecked("no step_time")
    require_rows(len(times), 15 if is_step else 6, "step_time")
    early = median(times.values[1 : max(4, len(times) // 4)])
    onset = final_stretch(running_median(times.values, max(3, len(times) // 10)) > min_ratio * early)
    # Progress bars count whole seconds, which is too coarse for rows under a few seconds apart.
    is_coarse = "elapsed_time" in facts.run and early * times.interval < 4
    if early <= 0 or is_coarse or len(times) - onset < max(3, len(times) // 5):
        return
    late, lengths = (
        median(tail(times.values[onset:], 0.5)),
        facts.run.signal("completion_length").finite.values,
    )
    is_longer = mean(tail(lengths, 0.2)) > 0.7 * late / early * mean(head(lengths, 0.2))
    yield found(
        "warning" if is_step and not is_longer else "note",
        f"{'A step' if is_step else 'An evaluation'} takes about {number(late)} s at the end, against "
        f"{number(early)} s early in the run." + " Completions grew about as much." * is_longer,
        *([] if is_step else [Do("Nothing, unless training slowed too: the log has no step times.")]),
        spans=[times.span(onset)],
        early_seconds=early,
        late_seconds=late,
    )
