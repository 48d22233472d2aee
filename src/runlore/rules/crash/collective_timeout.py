from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, has_trained, shows
from runlore.words import listing


@crash_rule
def collective_timeout(facts: Facts) -> Findings:
    """Some ranks waited for another until they gave up.

    Signature: NCCL's watchdog reports a timeout, or the ranks lose contact, and no rank shows another error.
    Causes:
    - The ranks cannot reach each other, or one works alone for long at start-up. If so, no step was made.
    - One rank died, stalled or took another path, as with uneven numbers of batches.
    - A link failed, which can strike at random.
    Fix: Find the rank that is silent, and read its own log. Raise the timeout only for work that is truly
    slow.
    Harmless: A setting that merely has "timeout" in its name.
    """
    ranks = [str(rank) for rank in sorted(facts.run.crash.ranks)] if facts.run.crash else []
    waited = f"Rank{'s' * (len(ranks) > 1)} {listing(ranks, 9)} only waited, so look" if ranks else "Look"
    # Without rows, the count of collectives still shows that it had been running.
    had_run = has_trained(facts) or shows(facts, r"SeqNum=\d{3}")
    yield died(
        facts,
        "lost contact between its ranks",
        Do(f"{waited} for a rank that is silent or has another SeqNum, and run with NCCL_DEBUG=INFO."),
        Do("Raise `ddp_timeout` only for work that is truly slow."),
        holds=(False if had_run else None, None, None),
        can_resume=had_run,
    )
