from runlore.detect.step import closing_jump
from runlore.roles import Role
from runlore.rules._base import (
    RECOVER,
    REINFORCEMENT,
    STUCK,
    WORSE,
    Facts,
    Findings,
    Scale,
    found,
    require_rows,
    rule,
)
from runlore.rules._settings import had_withstood, stronger_penalty
from runlore.rules._spans import step_before_bad_update
from runlore.stats import median
from runlore.words import number


@rule(
    REINFORCEMENT,
    needs=["reward"],
    shows=WORSE,
    explains=[WORSE, STUCK],
    abrupt=True,
    live_rows=20,
    mended_by_rollback=True,
    seen=False,
)
def reward_collapse(facts: Facts, *, min_loss: float = 0.5, min_score: float = 6) -> Findings:
    """The reward fell and stayed down.

    Signature: The reward ends having given back `min_loss` of its gain, or below its start, by `min_score`
    errors and a tenth of its size.
    Causes:
    - An unstable update, often with no KL penalty. If so, `kl` or `grad_norm` jumps at the fall.
    - The policy degenerated, or a length bias in the loss. If so, entropy or length doubles or halves.
    Fix: Go back to the checkpoint at the peak, lower `learning_rate`, and strengthen the KL penalty.
    Harmless: A dip within the noise, and prompts that get harder by design.
    """
    reward = facts.reward
    require_rows(len(reward), 5, reward.name)
    trend = facts.trend(reward)
    for fall in sorted(
        filter(None, (closing_jump(trend, 0.15, 3), trend.setback)), key=lambda fall: fall.onset
    ):
        if (
            fall.size > max(min_loss * fall.gain, 0.1)
            and fall.score > min_score
            and fall.onset < len(reward) - 1
        ):
            break
    else:
        return
    onset = int(reward.steps[fall.onset])

    def jumps(role: Role, factor: float) -> bool:
        rows = facts.run.signal(role).finite
        usual, later = (
            median(rows.between(0, onset - 1).values[-20:]),
            rows.between(onset - reward.interval).values[:5],
        )
        return bool(usual > 0 and ((later > factor * usual) | (later < usual / factor)).any())

    surged, changed = (
        jumps("kl", 5) or jumps("grad_norm", 10),
        jumps("completion_length", 2) or jumps("entropy", 2),
    )
    is_sudden = trend.curve.heights[fall.onset : fall.onset + 2].max() > fall.best.height + 0.7 * fall.size
    # Halving a rate that was not to blame only slows the run. The guard halves it if the fall recurs.
    is_accident = is_sudden and (surged or changed) and had_withstood(facts, onset)
    yield found(
        "error",
        f"{reward.name} is about {number(fall.best.value)} near "
        f"{facts.at(reward.steps[(fall.best.first + fall.best.end - 1) // 2])}, falls from "
        f"{facts.at(onset)} on and ends near {number(trend.ending(fall))}.",
        *[Scale("learning_rate", 1 / 2)] * (not is_accident),
        RECOVER if is_sudden else stronger_penalty(facts),
        spans=[reward.span(fall.onset)],
        holds=[surged or None, changed or None],
        good_until=step_before_bad_update(facts, reward, fall.onset),
        start=trend.start.value,
        peak=fall.best.value,
        final=trend.ending(fall),
    )
