from runlore.rules._base import Do, Facts, Findings
from runlore.rules.crash._died import crash_rule, died, shows


@crash_rule
def version_mismatch(facts: Facts) -> Findings:
    """The code was written for another release of a library.

    Signature: An unexpected keyword argument, a name that cannot be imported, an undefined symbol, or a build
    without kernels for this GPU.
    Causes:
    - A subclass or wrapper was written for another release.
    - The release has a regression, or the call is an ordinary bug in the project's own code.
    Fix: Install the versions that the project pins.
    Harmless: A warning that something will change in a later release.
    """
    is_call = shows(facts, "unexpected keyword argument")
    advice = "Install the versions that the project pins" + ", or adapt the call or the override" * is_call
    yield died(facts, "failed on what looks like a mismatch of versions", Do(f"{advice}."))
