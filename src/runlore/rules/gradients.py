"""Faults in the gradient norm."""

from collections.abc import Iterator

from runlore.recover import Facts
from runlore.report import Finding
from runlore.rules._advice import rate_change, scaled_rate
from runlore.rules._base import EVERY_OBJECTIVE, require_rows, rule
from runlore.rules._signals import live_loss, spans_of
from runlore.series import Series
from runlore.stats import mean, median, tail, trailing_median
from runlore.words import listing, number

_BASELINE_ROWS = 25


@rule(
    EVERY_OBJECTIVE,
    needs=["grad_norm"],
    explains=["loss-spike", "divergence", "nan-shown-as-zero-loss"],
    seen=True,
)
def grad_norm_spike(facts: Facts, *, min_ratio: float = 10, min_growth: float = 5) -> Iterator[Finding]:
    """The gradient norm jumps, or keeps growing.

    Signature: A note for rows `min_ratio` times above the median of the rows before them. A warning if the
    median of the last tenth is `min_growth` times that of every earlier quarter while the loss or reward
    gets worse.
    Causes:
    - A rate near the limit of stability. If so, the growth stops at a lower one.
    - Single odd batches, which clipping absorbs. If so, the loss stays calm.
    Fix: Keep `max_grad_norm` on, and lower `learning_rate` if the spikes multiply.
    Harmless: A norm above `max_grad_norm`, since it is logged before clipping; a high level alone; and the
    scatter of a norm near zero.
    """
    norm = facts.run["grad_norm"].finite
    norm = norm if norm.values.all() else norm[norm.values != 0]
    require_rows(len(norm), 5, "grad_norm")
    if growth := _growth(facts, norm, min_growth):
        yield growth
        return
    levels = trailing_median(norm.values, _BASELINE_ROWS)
    spiking = norm.values > min_ratio * levels
    spiking[:3] = False
    if not spiking.any():
        return
    # Once a model fits its data most norms are tiny, and any ordinary one is ten times those.
    spiking &= norm.values > min_ratio / 2 * max(
        median(norm.values), median(norm.values[: max(5, len(norm) // 10)]) / 2
    )
    if not spiking.any() or (len(norm) > 50 and mean(spiking) > 0.1):
        return
    worst = int((norm.values * spiking).argmax())
    steps = [f"{step:,}" for step in norm.steps[spiking][:1000].tolist()]
    yield Finding(
        "note",
        f"grad_norm spikes at {facts.run.unit}{'s' * (len(steps) > 1)} {listing(steps)}, up to "
        f"{number(norm.values[worst])} against a usual {number(levels[worst])}.",
        "Nothing while they are rare: `max_grad_norm` clips them.",
        spans_of(norm, spiking),
        {"spikes": int(spiking.sum()), "peak": norm.values[worst], "usual": levels[worst]},
    )


def _growth(facts: Facts, norm: Series, min_growth: float) -> Finding | None:
    if len(norm) < 40:
        return None
    quarter, late = len(norm) // 4, norm[-(len(norm) // 10) :]
    earlier = max(median(norm.values[part * quarter : (part + 1) * quarter]) for part in range(3))
    if not median(late.values) > min_growth * earlier > 0:
        return None
    quality = (
        -facts.run[facts.reward_name].finite.values if facts.is_reinforcement else live_loss(facts).values
    )
    third = quality[len(quality) // 2 : 3 * len(quality) // 4]
    if not median(tail(quality, 0.1)) > median(third) + 0.05 * abs(median(third)):
        return None
    return Finding(
        "warning",
        f"The usual grad_norm grows from {number(earlier)} to {number(median(late.values))} by "
        f"{facts.at(late.steps[0])}, "
        "and results get worse with it.",
        f"Go on from before the growth with {scaled_rate(facts, 1 / 3)}.",
        (late.span(),),
        {"usual": earlier, "late": median(late.values)},
        changes=rate_change(facts, 1 / 3),
    )
