"""The summary of a scan, for a terminal."""

from runlore.render.terminal import Screen
from runlore.scan.rows import Row
from runlore.scan.summary import Summary
from runlore.words import count, duration, listing, percent, printable

_GROUPS = {
    "healthy": "with no fault",
    "warning": "needing attention",
    "error": "gone wrong",
    "unreadable": "unreadable",
}
_MOST_FAULTS, _BAR = 8, 24


def summary_text(summary: Summary, table: str, screen: Screen) -> str:
    groups = [f"{summary.runs[name]:,} {label}" for name, label in _GROUPS.items() if summary.runs[name]]
    unchanged = f"; {summary.unchanged:,} had not changed" if summary.unchanged else ""
    worst = [line for row in summary.worst for line in _run(row, _harm(row), screen)]
    unreadable = [line for row in summary.unreadable for line in _run(row, row["error"], screen)]
    blocks = [
        screen.styled(f"{count(summary.runs.total(), 'run')}: {listing(groups)}.", "bold"),
        screen.wrap(_compute_lost(summary)) if summary.wasted_steps else [],
        screen.section("Commonest faults", _faults(summary, screen)),
        screen.section("Worst runs", worst),
        screen.section("Unreadable", unreadable),
        screen.styled(f"Read {count(summary.read, 'folder')}{unchanged}. Every run is in {table}.", "dim"),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _compute_lost(summary: Summary) -> str:
    share = percent(summary.wasted_steps / max(summary.steps, 1))
    text = f"{count(summary.wasted_steps, 'step')} ({share} of all) came after a fault that spoilt them"
    if not summary.wasted_seconds:
        return f"{text}."
    rest = f", without {count(summary.untimed, 'run')} whose logs have no clock" if summary.untimed else ""
    return f"{text}: {duration(summary.wasted_seconds)} of training{rest}."


def _faults(summary: Summary, screen: Screen) -> list[str]:
    faults = sorted(summary.faults.items(), key=lambda item: (-item[1], item[0]))[:_MOST_FAULTS]
    width, block = max((len(name) for name, _ in faults), default=0), "\u2588" if screen.unicode else "#"
    room = max(1, min(_BAR, screen.width - width - 14))
    return [
        f"  {name:{width}}  {runs:>{len(f'{faults[0][1]:,}')},}  "
        + screen.paint(block * max(1, room * runs // faults[0][1]), "dim")
        for name, runs in faults
    ]


def _harm(row: Row) -> str:
    wasted = (
        f": {row['wasted_steps']:,} of {count(row['last_step'], 'step')} wasted"
        if row["wasted_steps"]
        else ""
    )
    return listing(row["causes"]) + wasted


def _run(row: Row, text: str, screen: Screen) -> list[str]:
    # A path is never wrapped, so that it can be copied.
    name = f" ({row['name']})" if row.get("name") else ""
    # A folder can hold many logs of other formats.
    path = row["log"] if row.get("log") and row.get("format") != "trainer_state" else row["path"]
    return [f"  {printable(path + name)}", *screen.wrap(text, "    ")]
