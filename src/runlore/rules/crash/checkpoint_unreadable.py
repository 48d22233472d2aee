from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died


@crash_rule
def checkpoint_unreadable(facts: Facts) -> Findings:
    """A checkpoint could not be read.

    Signature: "failed finding central directory", "Error while deserializing header", "Ran out of input" or
    an unpickling error.
    Causes:
    - The last job died, or filled the disk, while it saved.
    - A copy was cut short, or the file is a Git LFS pointer.
    Fix: Remove the broken checkpoint, and resume from the one before.
    Harmless: "Weights only load failed", where the file is whole: that is `version-mismatch`.
    """
    advice = (
        "Compare the checkpoints' sizes, and move the broken one away: a resume would pick it every time."
    )
    yield died(facts, "could not read a checkpoint", Do(advice))
