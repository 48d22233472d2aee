"""The one place that says how a run turned out, and what should happen to it next."""

from collections.abc import Sequence

from runlore.outcomes import evidence_of_learning
from runlore.recover import Facts
from runlore.report import Finding, Next, Outcome, Report


def judge(facts: Facts, findings: Sequence[Finding]) -> tuple[Outcome, Next]:
    """Health is earned: it takes a signal that shows learning, and no note that puts that in doubt."""
    faults = [finding for finding in findings if finding.reaches("warning")]
    is_cut = facts.progress.status in ("unfinished", "unknown") or any(f.can_resume for f in faults)
    is_cut |= facts.run.state.has_more_stages
    then: Next = "fix" if not all(f.can_resume for f in faults) else "resume" if is_cut else "done"
    if faults:
        return "faulty", then
    is_shown = evidence_of_learning(facts) and not any(finding.casts_doubt for finding in findings)
    return "healthy" if is_shown else "unclear", then


def reason_for_next(report: Report) -> str:
    deciding = [f for f in report.faults if report.next == "resume" or not f.can_resume]
    if finding := next((f for f in deciding if not f.caused_by), next(iter(deciding), None)):
        return f"{finding.rule}: {finding.message.rstrip('.')}. {finding.sequel}"
    if report.run.state.has_more_stages and report.progress.status == "finished":
        return f"The job has a further fold or stage to train. {report.verdict}"
    if report.progress.status == "unknown":
        return f"The log does not say how long the run was meant to be. {report.verdict}"
    return (
        f"The run {'has not reached its end' if report.next == 'resume' else 'has ended'}. {report.verdict}"
    )
