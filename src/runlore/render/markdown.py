"""A report as Markdown, to paste into a bug report."""

import re
from pathlib import PurePath

from runlore.render import parts
from runlore.report import Finding, Report
from runlore.words import printable

# Code stays code, and so does any word that a forge would turn into a link, a mention or a reference.
_CODE = re.compile(r"`([^`]+)`|([^\s`]{0,200}?(?:://|www\.|@|#\d|[A-Za-z]_[A-Za-z])[^\s`]*(?<![.,;:)]))")
_SPECIAL = re.compile(r"[\\*_\[\]<>|&~#$!]")


def inline(text: str) -> str:
    """Text that renders as it reads, whatever a log put in it."""
    pieces, place = [], 0
    text = printable(text)
    for found in _CODE.finditer(text):
        pieces += [_plain(text[place : found.start()]), f"`{found[1] or found[2]}`"]
        place = found.end()
    return "".join([*pieces, _plain(text[place:])])


def _plain(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", text.replace("`", "'"))


def cell(text: str) -> str:
    return re.sub(r"(?<!\\)\|", r"\\|", inline(text))


def report_markdown(report: Report, *, verbose: bool = False, unicode: bool = True) -> str:
    # The last two parts say which run it is without publishing a home folder.
    name = "/".join(part for part in PurePath(report.run.source.path).parts[-2:] if part != "/")
    blocks = [
        f"### runlore: {inline('standard input' if name == '-' else name)}",
        f"**{inline(report.verdict)}** {inline(' '.join(report.story))}",
    ]
    if chart := parts.charts(report, 80, unicode):
        blocks.append("\n".join(["```text", *map(printable, chart), "```"]))
    if rows := parts.recipe_rows(report, verbose):
        table = [
            f"| `{name}` | {cell(value)} | {certainty} | {cell(why)} |"
            for name, value, certainty, why in rows
        ]
        blocks.append("\n".join(["| Setting | Value | Certainty | Why |", "|---|---|---|---|", *table]))
    blocks += [f"**Disagreement:** {inline(text)}" for text in parts.disagreements(report)]
    if report.findings:
        blocks.append("\n".join(line for finding in report.findings for line in _finding(report, finding)))
    if report.salvage:
        blocks.append(f"**{inline(report.salvage.advice)}**")
    if notes := parts.footnotes(report, verbose):
        blocks.append(inline(" ".join(notes)))
    return "\n\n".join(blocks)


def _finding(report: Report, finding: Finding) -> list[str]:
    if finding.caused_by:
        return [f"  - Effect, `{finding.rule}`: {inline(finding.message)}"]
    place = parts.place(report, finding)
    return [
        f"- **{finding.severity}** `{finding.rule}`{f' ({place})' if place else ''}: "
        f"{inline(finding.message)}",
        *(
            f"  - {'Perhaps' if rank else 'Why'}: {inline(cause)}"
            for rank, cause in enumerate(finding.causes)
        ),
        f"  - **Do:** {inline(finding.advice)}",
    ]
