from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def host_out_of_memory(facts: Facts) -> Findings:
    """The machine ran out of RAM, and the job was killed for it.

    Signature: The scheduler's "oom-kill" or "memory limit", a `MemoryError`, or Ray's "node running low on
    memory". A bare "Killed" or signal 9 is taken for it, as a guess.
    Causes:
    - The job asked for too little RAM.
    - Each rank or loader worker holds its own copy of the weights or the data.
    Fix: Ask for more RAM, use fewer loader workers, and load weights in shards.
    Harmless: A signal 9 that the launcher sends to the other ranks after one has failed.
    """
    is_sure = shows(facts, r"(?i)oom|memory|bad_alloc")
    yield died(
        facts,
        "ran out of the host's memory" if is_sure else "was killed, most likely for the host's memory,",
        *[Do("Look for an OOM kill in `dmesg` or `sacct` to be sure.")] * (not is_sure),
        Do("Ask for more RAM (Slurm's `--mem`), lower `dataloader_num_workers`, and stream the data."),
    )
