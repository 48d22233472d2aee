from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def data_loader(facts: Facts) -> Findings:
    """The data loader failed.

    Signature: An error caught in a loader's worker, a worker that died, or a traceback that ends in the
    loader.
    Causes:
    - Too little shared memory, as in a container. If so, the log has a bus error or names shm.
    - The storage failed for a moment. If so, the error is a network's or an I/O error.
    - A sample is corrupt or missing, or the data set's own code has a bug.
    Fix: Load without workers to see the sample, and repair or drop it.
    Harmless: Workers that are terminated after another error has ended the job.
    """
    is_memory = shows(facts, r"Bus error|SIGBUS|\bshm\b|</torch_")
    is_passing = shows(
        facts, r"Stale file handle|Input/output error|Connection\w*Error|ReadTimeout|Transport endpoint"
    )
    advice = (
        "Give it more shared memory (Docker's `--shm-size` or `--ipc=host`), or lower "
        "`dataloader_num_workers`."
        if is_memory
        else "Check that the storage is back."
        if is_passing
        else "Set `dataloader_num_workers` to 0 to see the sample that fails, and repair or drop it."
    )
    holds = (
        is_memory,
        is_passing,
        not (is_memory or is_passing) and (bool(facts.run.crash and facts.run.crash.line) or None),
    )
    yield died(
        facts, "failed in its data loader", Do(advice), holds=holds, can_resume=is_passing and not is_memory
    )
