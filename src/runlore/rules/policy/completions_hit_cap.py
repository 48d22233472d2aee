from runlore.report import Severity
from runlore.rules._base import (
    GROUPED,
    STUCK,
    WORSE,
    Do,
    Facts,
    Findings,
    Scale,
    Set,
    found,
    require_rows,
    rule,
)
from runlore.series import Series
from runlore.stats import final_stretch, head, mean, running_median, tail, true_spans
from runlore.words import percent


@rule(
    GROUPED,
    needs=["clipped_share|completion_length"],
    shows=WORSE,
    explains=[STUCK],
    abrupt=True,
    live_rows=5,
    seen=True,
)
def completions_hit_cap(facts: Facts, *, min_share: float = 0.5) -> Findings:
    """Most completions are cut off before they end.

    Signature: Over the later half of three rows or more, `completions/clipped_ratio` is above `min_share`;
    above 0.9, one row is enough. In older logs, the mean length sits within 2% of a round cap, or 8% of one
    that it reaches more than once. A greatest length that it comes back to five times is a cap too.
    Causes:
    - The cap is too small for the task, or the turn's end token is not the EOS. If so, it is so from the
      start.
    - The policy rambles or has degenerated. If so, the share grows over the run.
    Fix: Read some completions, and check that the chat template's end token is the tokenizer's EOS.
    Harmless: A share under about 0.2. `clip_ratio/*` is another quantity.
    """
    clipped, cap = facts.run.signal("clipped_share").finite, facts.setting("max_completion_length")
    if not (is_logged := bool(len(clipped))):
        lengths = facts.run.signal("completion_length").finite
        require_rows(len(lengths), 5, "completions/mean_length")
        times = (lengths.values == (cap := float(lengths.values.max()))).sum()
        # A policy can also settle on one length, but then it stays there.
        is_ceiling = not cap % 1 and len(true_spans(lengths.values == cap)) >= 5
        if cap < 32 or (cap % 32 and cap % 50 and not is_ceiling):
            return
        # A round mean that comes once may be chance.
        near = 0.92 if times > 1 else 0.98
        clipped = Series(lengths.steps, (lengths.values >= near * cap).astype(float))
    if not (share := mean(tail(clipped.values, 0.5))) > min_share:
        return
    onset = final_stretch(running_median(clipped.values, max(3, len(clipped) // 10)) > min_share)
    onset = onset if onset < len(clipped) else int((clipped.values > min_share).argmax())
    # A dip on the way does not change that the untrained policy was cut off too.
    onset *= not (len(clipped) > 9 and mean(head(clipped.values, 0.15)) > min_share)
    severity: Severity = ("note", "warning", "error")[(share > 0.9) + (len(clipped) > 2)]
    longer = Set("max_completion_length", round(2 * cap)) if cap else Scale("max_completion_length", 2)
    yield found(
        severity,
        f"{f'{percent(share)} of' if is_logged else 'By their mean length, many'} completions are cut "
        f"off{f' at {cap:,.0f} tokens' if cap else ''} "
        f"in the later half of the log, so whatever they would end with goes unseen.",
        *[longer] * (not onset),
        Do(completions_hit_cap.page.fix),
        spans=[clipped.span(onset)],
        holds=[not onset, bool(onset)] if facts.from_start else [],
        share=share,
        cap=cap,
    )
