from typing import Any

from runlore.recover.resumes import launch_start
from runlore.rules._base import EVERY_OBJECTIVE, Facts, Findings, Unchecked, found, rule
from runlore.words import number


@rule(EVERY_OBJECTIVE, afterwards=True, trainer_only=True, seen=True)
def summary_misleading(facts: Facts, *, min_ratio: float = 1.1) -> Findings:
    """The closing summary overstates the speed or understates the loss. Only ever a note.

    Signature: `train_steps_per_second` is `min_ratio` times what the steps really run allow, or `train_loss`
    is lower than the logged losses allow.
    Causes:
    - Before transformers 5.19 the summary divides the planned steps, not those run, by this launch's time.
    Fix: Quote the true figures given here.
    Harmless: A `train_loss` above the last loss: it is the mean of the whole run.
    """
    if not facts.run.summaries:
        raise Unchecked("no train_runtime")
    summary, speed, samples = (
        facts.run.summaries[-1],
        facts.progress.steps_per_second,
        facts.progress.samples_per_second,
    )
    claimed, parts, evidence = summary.get("train_steps_per_second", 0), [], dict[str, Any]()
    # Three decimals leave a slow run's speed only roughly known.
    if speed and facts.progress.status != "unfinished" and claimed - 0.0005 > min_ratio * speed:
        parts.append(
            f"The summary's {number(claimed)} steps/s counts steps that this launch never ran. The true "
            "speed is "
            f"{number(speed)} steps/s{f' ({number(samples)} samples/s)' if samples else ''}, "
            f"{number(claimed / speed, 2)} times less."
        )
        evidence |= {"reported_steps_per_second": claimed, "steps_per_second": speed}
    if start := launch_start(facts.run):
        true_mean = summary["train_loss"] * summary["step"] / (summary["step"] - start)
        parts.append(
            f"The summary's train_loss of {number(summary['train_loss'])} is too low: the mean since the "
            f"resume is {number(true_mean)}."
        )
        evidence |= {"reported_train_loss": summary["train_loss"], "train_loss": true_mean}
    if parts:
        yield found("note", " ".join(parts), **evidence)
