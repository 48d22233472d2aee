import numpy as np

from runlore.detect.spike import far_above
from runlore.rules._base import EVERY_OBJECTIVE, WORSE, Do, Facts, Findings, Scale, found, require_rows, rule
from runlore.rules._spans import spans_of
from runlore.stats import head, mean, median
from runlore.words import listing, number


@rule(
    EVERY_OBJECTIVE,
    needs=["grad_norm"],
    shows=WORSE,
    explains=["loss-spike", "divergence", "nan-shown-as-zero-loss"],
    seen=True,
)
def grad_norm_spike(facts: Facts, *, min_ratio: float = 10, min_growth: float = 5) -> Findings:
    """The gradient norm jumps, or keeps growing.

    Signature: A note for rows `min_ratio` times above the median of the rows before them. A warning if the
    median of the last tenth is `min_growth` times that of every earlier quarter while the loss or reward gets
    worse, or 20 times that whatever they do.
    Causes:
    - A learning rate near the limit of stability.
    - Data that gets harder or noisier.
    Fix: Keep `max_grad_norm` on, and lower `learning_rate` if the spikes multiply.
    Harmless: A norm above `max_grad_norm`, since it is logged before clipping; a high level alone; and the
    scatter of a norm near zero.
    """
    norm = facts.run.signal("grad_norm").finite
    norm = norm if norm.values.all() else norm[norm.values != 0]
    require_rows(len(norm), 8, "grad_norm")
    quality, late = facts.reward if facts.is_reinforcement else facts.loss, norm[-max(1, len(norm) // 10) :]
    quarters = list(map(median, np.array_split(norm.values, 4)))
    fall = facts.trend(quality).setback if len(quality) else None
    hurts = bool(fall and fall.size > 0.05 and fall.score > 2)
    earlier = max(quarters[:3] if hurts else quarters[:2])
    if len(norm) >= 40 and median(late.values) > min_growth * (1 if hurts else 20) * earlier > 0:
        late = late[int((late.values > min_growth * earlier).argmax()) :]
        message = (
            f"The usual grad_norm grows from {number(earlier)} to {number(median(late.values))} by "
            f"{facts.at(late.steps[0])}{f', and {quality.name} gets worse with it' * hurts}."
        )
        yield found(
            "warning",
            message,
            Scale("learning_rate", 1 / 3),
            spans=[late.span()],
            usual=earlier,
            late=median(late.values),
        )
        return
    spiking, levels = far_above(norm.values, min_ratio, 25)
    # Once a model fits its data most norms are tiny, and any ordinary one is ten times those.
    spiking &= norm.values > min_ratio / 2 * max(median(norm.values), median(head(norm.values, 0.1, 5)) / 2)
    # Nor is it a spike where the norm often swings nearly as high.
    spiking &= norm.values > max(norm.values[:3].max(), 3 * np.quantile(norm.values, 0.8))
    if not spiking.any() or (len(norm) > 50 and mean(spiking) > 0.1):
        return
    worst, spans = int((norm.values * spiking).argmax()), spans_of(norm, spiking)
    steps = [f"{first:,}" for first, _ in spans]
    yield found(
        "note",
        f"grad_norm spikes at {facts.run.unit}{'s' * (len(steps) > 1)} {listing(steps)}, up to "
        f"{number(norm.values[worst])} against about {number(levels[worst])} in the rows before.",
        Do("Nothing, for the norm alone: what matters is whether the loss or reward suffers."),
        spans=spans,
        spikes=int(spiking.sum()),
        peak=norm.values[worst],
        usual=levels[worst],
    )
