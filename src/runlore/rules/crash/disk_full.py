from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def disk_full(facts: Facts) -> Findings:
    """A write failed for lack of disk space or quota.

    Signature: "No space left on device" or "Disk quota exceeded"; or torch.save's "file write failed", which
    does not name the disk.
    Causes:
    - Checkpoints piled up, each several times the size of the weights.
    - A quota binds, or a cache lies on a smaller volume.
    Fix: Free some space, keep fewer checkpoints, and delete the half-written one.
    Harmless: The same words about shared memory in a loader's worker, which is `data-loader`.
    """
    is_sure = shows(facts, r"(?i)space|quota|StorageFull")
    yield died(
        facts,
        "ran out of disk" if is_sure else "could not write a file, most likely for lack of disk,",
        Do("Free some space, and keep fewer checkpoints with `save_total_limit`."),
        Do("Delete any half-written checkpoint, or the restart will fail on it."),
    )
