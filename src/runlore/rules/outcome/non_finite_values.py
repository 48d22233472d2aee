from runlore.detect.non_finite import non_finite
from runlore.rules._base import BROKE, EVERY_OBJECTIVE, RECOVER, STUCK, Do, Facts, Findings, found, rule
from runlore.rules._spans import spans_of
from runlore.stats import final_stretch, mean
from runlore.words import count, number


@rule(
    EVERY_OBJECTIVE, needs=["loss|reward|score"], shows=BROKE, explains=[STUCK, "eval-loss-nan"], seen=False
)
def non_finite_values(facts: Facts, *, min_rows: float = 2) -> Findings:
    """The loss or the reward is NaN or infinite, again and again.

    Signature: `min_rows` rows of the reward are not finite, or that many of the loss with finite ones after
    them. Fewer get a note. It is an error if the reward never comes back.
    Causes:
    - A reward function returns None or NaN. If so, it is the reward that is not finite.
    - Some batches have no trained token, or overflow.
    Fix: Find those batches with the guard, and make every reward function return a number.
    Harmless: A NaN `kl` or auxiliary metric beside a finite loss, and a lone NaN `grad_norm` under fp16.
    """
    score = facts.run.signal("score")
    # A score is only an auxiliary metric while any other evaluation gives a number.
    for signal in (
        facts.run.signal("reward"),
        facts.run.signal("loss"),
        *[score] * (not (facts.scores or facts.eval_losses)),
    ):
        broken, is_reward = non_finite(signal), signal.role == "reward"
        onset = final_stretch(broken | ((signal.values == 0) & (not is_reward)))
        # A loss that stays NaN has a rule of its own.
        if signal.role == "loss" and (len(signal) - onset > 1 or not broken[:onset].any()):
            broken[onset:] = False
        if not (rows := int(broken.sum())):
            continue
        is_dead = is_reward and len(signal) - onset >= min(2, len(signal))
        advice = {
            "reward": [Do("Make every reward function return a number for every completion.")],
            "loss": [RECOVER, Do("Decode the batches that it skips.")],
        }.get(signal.role, [Do("Look at the predictions that the metric is given.")])
        yield found(
            "error" if is_dead else "warning" if rows >= min_rows else "note",
            f"{signal.name} is {number(signal.values[broken][0])} in {rows:,} of "
            f"{count(len(signal), 'row')}, first at {facts.at(signal.steps[broken][0])}.",
            *advice,
            spans=spans_of(signal, broken),
            holds=[is_reward, None],
            metric=signal.name,
            share=mean(broken),
        )
        return
