"""A watched run, as a line for each event or as a screen that is redrawn."""

from collections.abc import Collection

from runlore.render import parts
from runlore.render.terminal import Screen
from runlore.report import Finding, Report
from runlore.words import duration, number, percent, printable


def progress_line(report: Report, seconds_left: float | None) -> str:
    progress, run = report.progress, report.run
    place = f"{run.unit} {progress.last_step:,}"
    if progress.planned_steps:
        place += f" of {progress.planned_steps:,} ({percent(progress.last_step / progress.planned_steps)})"
    names = dict.fromkeys(
        [report.main_metric or "loss", run.signal("eval_loss").name, run.signal("learning_rate").name]
    )
    values = [f"{name} {number(run[name].values[-1])}" for name in names if name in run]
    return printable(
        ", ".join([place, *values, *([f"{duration(seconds_left)} left"] if seconds_left else [])])
    )


def finding_line(finding: Finding) -> str:
    return printable(f"{finding.severity} {finding.rule}: {finding.message} {finding.sequel}")


def dashboard(
    title: str, report: Report | None, status: str, findings: Collection[Finding], screen: Screen, height: int
) -> str:
    lines = [*screen.styled(title, "dim"), *screen.styled(status, "bold")]
    if report and report.progress.planned_steps:
        done, to_do = ("\u2588", "\u2591") if screen.unicode else ("#", "-")
        filled = round(min(1, report.progress.last_step / report.progress.planned_steps) * (screen.width - 2))
        lines.append(done * filled + screen.paint(to_do * (screen.width - 2 - filled), "dim"))
    if report and (chart := parts.charts(report, screen.width, screen.unicode)):
        lines += ["", *map(printable, chart)]
    lines += [""] if findings or not report else ["", screen.paint("No finding so far.", "good")]
    # The gravest come first, since the screen may end before the list does.
    for finding in sorted(findings, key=lambda f: (not f.reaches("error"), not f.reaches("warning"))):
        lines.append(
            f"{screen.paint(finding.severity, finding.severity)}  {screen.paint(finding.rule, 'bold')}"
        )
        lines += screen.wrap(finding.message, "  ")
        lines += (
            screen.wrap(finding.advice, "  Do: ")
            if finding.reaches("warning") and not finding.caused_by
            else []
        )
    return "\n".join(lines[: max(height - 1, 3)])
