from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died


@crash_rule
def hardware_fault(facts: Facts) -> Findings:
    """A GPU or its node failed.

    Signature: An uncorrectable ECC or NVLink error, an Xid, a GPU that fell off the bus, or a node failure.
    Causes:
    - A faulty GPU or node. The line of Python that shows it is arbitrary.
    Fix: Exclude that node, and tell its administrator.
    Harmless: "Illegal memory access" is no sign of it: that is more often a bug in a kernel or an index.
    """
    advice = Do("Run it on another node (Slurm's `--exclude`), and tell the administrator of this one.")
    yield died(facts, "met a hardware fault", advice, can_resume=True)
