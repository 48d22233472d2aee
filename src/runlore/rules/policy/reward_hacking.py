from runlore import outcomes
from runlore.rules._base import GROUPED, Facts, Findings, found, require_rows, rule
from runlore.stats import head, mean, tail
from runlore.words import number


@rule(
    GROUPED,
    needs=["reward", "completion_length"],
    explains=["grpo-zero-reward-variance", "entropy-collapse", "reward-flat"],
    seen=False,
)
def reward_hacking(facts: Facts, *, min_fall: float = 0.33) -> Findings:
    """The policy may be earning its reward the cheap way. A log can only raise the suspicion.

    Signature: Completions shrink by a quarter and a format component rises, while a task component falls by
    `min_fall`. Or the reward rises while completions shrink to a tenth and under 10 tokens.
    Causes:
    - The format component pays more reliably than the task does. If so, it rises while the task's falls.
    - A lenient matcher accepts empty answers, or several at once.
    Fix: Read completions. Pay for format only when the answer is right, or give it less weight.
    Harmless: Format saturating while accuracy holds, and shorter answers with better accuracy.
    """
    require_rows(len(facts.reward), 6, "reward")
    lengths = facts.run.signal("completion_length").finite.values
    early, late = mean(head(lengths, 0.15)), mean(tail(lengths, 0.15))
    if not late < 0.75 * early or facts.trend(facts.reward).change > 0.1:
        return
    cheap = [
        name
        for name, part in facts.components.items()
        if name not in facts.tasks and outcomes.improves(facts, part)
    ]
    falls = {name: facts.trend(part).setback for name, part in facts.tasks.items()}
    lost = [
        name
        for name, fall in falls.items()
        if fall.score > 4 and 0 <= fall.end.value < (1 - min_fall) * fall.best.value
    ]
    shrunk = f"completions shrink from {number(early)} to {number(late)} tokens"
    if cheap and lost:
        message = (
            f"{cheap[0]} rises while {lost[0]} falls from {number(falls[lost[0]].best.value)} to "
            f"{number(falls[lost[0]].end.value)}, and {shrunk}."
        )
    elif late < min(10, 0.1 * early) and outcomes.improves(facts, facts.reward):
        message = f"The reward rises while {shrunk}. Can so short an answer be right?"
    else:
        return
    yield found(
        "warning",
        message,
        holds=[bool(cheap and lost), None],
        falling=lost,
        early_length=early,
        late_length=late,
    )
