"""A report, or a rule's page, as text for a terminal."""

import re
import textwrap
from dataclasses import dataclass

from runlore.render import parts
from runlore.report import UNKNOWN_CAUSE, Finding, Report
from runlore.rules import Rule
from runlore.words import printable

_CODES = {"bold": "1", "dim": "2", "error": "1;31", "warning": "1;33", "note": "1;36", "good": "1;32"}
_WIDEST_VALUE = 14


@dataclass(frozen=True)
class Screen:
    width: int = 80
    colour: bool = False
    unicode: bool = True

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if self.colour and text else text

    def wrap(self, text: str, first: str = "", rest: str | None = None) -> list[str]:
        """All text passes through here, so no control character from a log reaches the terminal."""
        rest = " " * len(first) if rest is None else rest
        lines = textwrap.wrap(
            printable(text), self.width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
        )
        return lines or [first.rstrip()]

    def styled(self, text: str, style: str, first: str = "") -> list[str]:
        return [self.paint(line, style) for line in self.wrap(text, first)]

    def section(self, title: str, lines: list[str]) -> list[str]:
        return [self.paint(title, "bold"), *lines] if lines else []


def report_text(report: Report, screen: Screen, *, verbose: bool = False) -> str:
    path = "standard input" if report.run.source.path == "-" else report.run.source.path
    blocks = [
        [screen.paint(printable(path), "dim"), *screen.styled(report.verdict, report.tone)],
        screen.wrap(" ".join(sentence for sentence in report.story if sentence not in report.normal)),
        [printable(line) for line in parts.charts(report, screen.width, screen.unicode)],
        _recipe(report, screen, verbose),
        _findings(report, screen),
        screen.section(
            "Looks wrong, is normal", [line for text in report.normal for line in screen.wrap(text, "  - ")]
        ),
        [line for note in parts.footnotes(report, verbose) for line in screen.styled(note, "dim")],
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _recipe(report: Report, screen: Screen, verbose: bool) -> list[str]:
    rows = parts.recipe_rows(report, verbose)
    if not rows:
        return []
    names = max(len(name) for name, *_ in rows)
    values = max(len(value) if len(value) <= _WIDEST_VALUE else 1 for _, value, *_ in rows)
    lines = [screen.paint("Recipe", "bold")]
    for name, value, certainty, why in rows:
        label = f"  {name:{names}}  "
        if len(value) > _WIDEST_VALUE:
            lines += (
                screen.wrap(value, label)
                if len(label) < screen.width - 20
                else screen.wrap(f"{name}  {value}", "  ")
            )
            label, value = " " * len(label), ""
        lead = f"{label}{printable(value):{values}}  {certainty:8}"
        room = screen.width - len(lead) - 1
        if len(why) <= room:
            lines.append(f"{lead} {screen.paint(printable(why), 'dim')}")
        elif room >= 24:
            first, *rest = screen.wrap(why, " " * (len(lead) + 1))
            lines += [
                f"{lead} {screen.paint(first.lstrip(), 'dim')}",
                *(screen.paint(line, "dim") for line in rest),
            ]
        else:
            lines += [lead.rstrip(), *screen.styled(why, "dim", "      ")]
    return lines + [
        line for text in parts.disagreements(report) for line in screen.styled(text, "warning", "  ! ")
    ]


def _findings(report: Report, screen: Screen) -> list[str]:
    lines = [screen.paint("Findings", "bold")] if report.findings else []
    for finding in report.findings:
        if finding.caused_by:
            lines += screen.wrap(f"{finding.rule}: {finding.message}", "    Effect: ")
        else:
            lines += _finding(report, finding, screen)
    return lines + (["", *screen.styled(report.salvage.advice, "bold", "  ")] if report.salvage else [])


def _finding(report: Report, finding: Finding, screen: Screen) -> list[str]:
    title = f"  {screen.paint(finding.severity, finding.severity)}  {screen.paint(finding.rule, 'bold')}"
    lines = [
        f"{title}  {screen.paint(parts.place(report, finding), 'dim')}".rstrip(),
        *screen.wrap(finding.message, "    "),
    ]
    for place, cause in enumerate(finding.causes):
        lines += screen.wrap(
            cause + " It may be:" * (cause == UNKNOWN_CAUSE and len(finding.causes) > 1),
            "         - " if place else "    Why: ",
        )
    return lines + screen.wrap(finding.advice, "    Do:  ")


def rule_list(rules: list[Rule], screen: Screen) -> str:
    width = max(len(rule.name) for rule in rules)
    lines = [line for rule in rules for line in screen.wrap(rule.page.summary, f"{rule.name:{width}}  ")]
    return re.sub(r"(?m)^\S+", lambda name: screen.paint(name[0], "bold"), "\n".join(lines))


def rule_text(title: str, sections: list[tuple[str, list[str]]], screen: Screen) -> str:
    lines = [screen.paint(title, "bold")]
    for heading, items in sections:
        lines += ["", screen.paint(heading, "bold")] if heading else []
        lines += [
            line
            for item in items
            for line in screen.wrap(item, "  - " if len(items) > 1 else "  " * bool(heading))
        ]
    return "\n".join(lines)
