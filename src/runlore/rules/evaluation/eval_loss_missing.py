from runlore.recover.selection import evaluation_scores
from runlore.rules._base import EVERY_OBJECTIVE, Facts, Findings, Unchecked, found, rule
from runlore.words import count


@rule(EVERY_OBJECTIVE, trainer_only=True, seen=True)
def eval_loss_missing(facts: Facts) -> Findings:
    """Evaluation runs but measures nothing.

    Signature: Evaluation rows hold a run time and speeds, and no loss or other score.
    Causes:
    - The Trainer finds no label argument, typically behind a PEFT wrapper.
    - The held-out rows carry no labels.
    Fix: Name the labels in `label_names`, and check that held-out rows have them.
    Harmless: Evaluation by generation alone, which logs its own scores.
    """
    timed = [name for name in facts.run.metrics if name.startswith("eval_") and name.endswith("_runtime")]
    if not timed:
        raise Unchecked("no eval_runtime")
    if not evaluation_scores(facts.run):
        rows = len(facts.run[timed[0]])
        yield found(
            "warning", f"{count(rows, 'evaluation')} ran and logged no loss or score.", evaluations=rows
        )
