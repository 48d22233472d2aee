from runlore import outcomes
from runlore.recover.objective import PREFERENCE
from runlore.rules._base import ANY_OUTCOME, EVERY_OBJECTIVE, Do, Facts, Findings, Set, found, rule
from runlore.rules._settings import usual_rates
from runlore.words import number


@rule(
    EVERY_OBJECTIVE,
    needs=["learning_rate"],
    explains=[*ANY_OUTCOME, "initial-loss-too-high", "dpo-saturated"],
    trainer_only=True,
    seen=False,
)
def learning_rate_unusual(facts: Facts, *, min_ratio: float = 60) -> Findings:
    """The learning rate is about a hundred times off the usual for this kind of run.

    Signature: The peak is `min_ratio` times outside the usual range under Adam: 2e-5 to 2e-4 for fine-tuning,
    5e-7 to 5e-5 for preferences, 1e-6 to 1e-5 for reinforcement learning, and from scratch 6e-4 to 5e-3, by
    its length and size. It is a note if the run learned well all the same.
    Causes:
    - Perhaps a typing error, or a rate meant for another optimiser or kind of training.
    Fix: Use a usual `learning_rate`.
    Harmless: SGD, Adafactor and optimisers that tune their own rate; prompt tuning.
    """
    (kind, low, high), rate, optimiser = usual_rates(facts), facts.peak_rate, facts.recipe.get("optim")
    is_high, is_low = rate >= min_ratio * high, 0 < rate <= low / min_ratio and not facts.rates.in_warmup
    signal = facts.reward if facts.is_reinforcement else facts.loss
    if not (is_high or is_low) or (optimiser and "adam" not in optimiser.value) or len(signal) < 2:
        return
    trend, usual = facts.trend(signal), high if is_high else low
    is_worse, is_well = trend.setback.size > 0.2 and trend.setback.score > 4, outcomes.learned_well(facts)
    if is_low and (is_worse or is_well or outcomes.is_too_soon(facts)):
        return
    # A loss of 3 is still poor, however far it fell from a blow-up. Prompt tuning takes rates near 0.02.
    is_low_enough = trend.end.value < min(3, trend.start.value / 3) or outcomes.gain(facts, facts.score) > 0.1
    # A preference loss falls at any rate, while the model's text falls apart.
    is_fine = is_well and facts.objective not in PREFERENCE and (facts.is_reinforcement or is_low_enough)
    is_promising = outcomes.is_too_soon(facts) or bool(outcomes.evidence_of_learning(facts))
    is_fine |= is_high and rate < 0.05 and facts.objective not in PREFERENCE and is_promising and not is_worse
    span = number(low) if low == high else f"{number(low)} to {number(high)}"
    yield found(
        "note" if is_fine else "warning",
        f"The learning rate peaks at {number(rate)}, {number(max(rate / usual, usual / rate), 2)} times "
        f"{'above' if is_high else 'below'} the usual for what looks like {kind} with Adam ({span}).",
        Do("Nothing, if that rate was meant.") if is_fine else Set("learning_rate", usual),
        learning_rate=rate,
        usual=usual,
    )
