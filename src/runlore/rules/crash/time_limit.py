from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def time_limit(facts: Facts) -> Findings:
    """The scheduler ended the job at its time limit, or preempted it.

    Signature: Slurm's "DUE TO TIME LIMIT" or "DUE TO PREEMPTION", or the same from PBS or LSF, with no error
    before it.
    Causes:
    - The run needs longer than its allocation. Nothing is wrong with it.
    Fix: Submit it again. Have the scheduler signal ahead of the limit, and save then.
    Harmless: Always, unless the last step lies long before the end: then it hung.
    """
    how = "reached its time limit" if shows(facts, "TIME LIMIT|walltime|RUNLIMIT") else "was preempted"
    yield died(facts, how, Do("Submit it again."), can_resume=True)
