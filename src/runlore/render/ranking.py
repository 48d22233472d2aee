"""A comparison as sentences and a table: for a terminal, for Markdown, and in pieces for the page."""

import math
from collections.abc import Iterator

from runlore.compare import Comparison, Entry
from runlore.compare.fairness import by_ends
from runlore.compare.gate import Reason
from runlore.compare.repeats import Group
from runlore.compare.settings import Link, value_of
from runlore.render.markdown import cell, inline
from runlore.render.parts import value_text
from runlore.render.terminal import Screen
from runlore.report import Finding
from runlore.roles import is_held_out
from runlore.words import count, listing, number, printable, shorten

_SHORT_NAMES = {
    "learning_rate": "lr", "lr_scheduler_type": "schedule", "warmup_steps": "warmup", "max_steps": "steps",
    "effective_batch_size": "batch", "per_device_train_batch_size": "device batch",
    "num_train_epochs": "epochs", "gradient_accumulation_steps": "accumulation",
}  # fmt: skip
MOST_SETTINGS, _WIDEST_LABEL, _ROOM_FOR_FINDINGS = 6, 36, 8
# A comment on a pull request holds 65,536 characters.
_MOST_LINES, _MOST_MARKDOWN_ROWS = 10, 30


def headline(comparison: Comparison) -> str:
    if gate := comparison.regression:
        found = [*dict.fromkeys(map(_in_brief, gate.reasons))]
        doubt = ", but the runs are no fair match" * any(entry.caveats for entry in comparison.ranked)
        return f"Regression: {listing(found)}{doubt}." if found else f"No regression{doubt}."
    if len(comparison.ranked) < 2:
        return "These runs cannot be compared." if comparison.unranked else "There is only one run."
    first = comparison.ranked[0]
    if math.isnan(first.value or 0):
        return f"No run has a finite {comparison.metric}."
    if ender := _other_best_at_end(comparison):
        at = f"{comparison.unit} {comparison.at_step:,}"
        return f"{ender.label} ends best, though {first.label} leads at {at}."
    if first.caveats or comparison.ranked[1].caveats:
        return f"{first.label} is ahead, but the runs are no fair match."
    if all(entry.tied for entry in comparison.ranked):
        return "No run is better than the rest beyond the noise."
    if first.report and first.report.severity == "error":
        return f"{first.label} leads at {comparison.unit} {comparison.at_step:,}, but went wrong."
    if not comparison.between_seeds and comparison.ranked[1].within_noise_of_best is None:
        return f"{first.label} is ahead."
    # Repeats count as one, by their mean.
    tied = {entry.label: entry.value or 0 for entry in comparison.ranked if entry.tied and not entry.group}
    tied |= {group.label: group.mean for group in comparison.groups if group.tied}
    best = (max if comparison.greater_is_better else min)(tied, key=tied.__getitem__, default=first.label)
    seeds = next((f" over {len(g.seeds)} seeds" for g in comparison.groups if g.label == best), "")
    others = f", with {count(len(tied) - 1, 'other')} within its noise" * (len(tied) > 1)
    return f"{best} is best{seeds}{others}."


def _in_brief(reason: Reason) -> str:
    others = {"finding": "a new fault", "slowdown": "it is slower"}
    return others.get(reason.kind) or f"{reason.message.partition(' is ')[0]} is worse"


def _by_ends(comparison: Comparison) -> list[Entry]:
    """The runs that are over, best first, if any went on past the step of the ranking."""
    over = by_ends(comparison.ranked, bool(comparison.greater_is_better))
    goes_on = any(e.report and 0.8 * e.report.run.last_step > (comparison.at_step or 0) for e in over)
    return over if goes_on and len(over) > 1 else []


def _other_best_at_end(comparison: Comparison) -> Entry | None:
    """A finished run that clearly ends better than the leader does."""
    first, ends = comparison.ranked[0], _by_ends(comparison)
    if not ends or first.final_value is None or (first.group and first.group == ends[0].group):
        return None
    noise = comparison.between_seeds.spread if comparison.between_seeds else first.standard_error or 0
    return None if abs(first.final_value - (ends[0].final_value or 0)) <= 3 * noise else ends[0]


def sentences(comparison: Comparison) -> Iterator[str]:
    ranked, metric = comparison.ranked, comparison.metric
    if comparison.regression or len(ranked) < 2 or not metric:
        return
    how = "" if is_held_out(metric) else ", averaged over the last tenth of the way"
    direction = "higher" if comparison.greater_is_better else "lower"
    yield (
        f"{count(len(ranked), 'run')} ranked on {metric} ({direction} is better) at {comparison.unit} "
        f"{comparison.at_step:,}{how}."
    )
    if noise := comparison.between_seeds:
        yield f"Another seed moves a run by about {number(noise.spread, 2)}."
    elif any(entry.standard_error is None and entry.is_finite for entry in ranked):
        yield "There are too few values to tell each gap from noise."
    ends = {entry.label: entry.report.run[metric].span()[1] for entry in ranked if entry.report}
    shortest = min(ends, key=ends.__getitem__)
    if shortest and ends[shortest] == comparison.at_step and ends[shortest] < 0.8 * max(ends.values()):
        repairs = next(e.report.run.source.repairs for e in ranked if e.report and e.label == shortest)
        cut = ", as its file is cut short" * ("truncated" in repairs)
        yield f"That is where {shortest} ends{cut}; `--at-step` ranks the others further on."
    if over := [f"{entry.label} ({number(entry.final_value or 0, 4)})" for entry in _by_ends(comparison)[:3]]:
        yield f"Of the finished runs, each at its own end, the best are {listing(over)}."
    if len(ranked) == 2 and (step := ranked[1].parts_from_best_at) is not None:
        yield f"They part {_parting(comparison, step)}."
    for severity, verb in (("error", "Went wrong"), ("warning", "Needing attention")):
        faulty = [
            f"{e.label} ({listing(_names(e), 2)})"
            for e in ranked
            if e.report and e.report.severity == severity
        ]
        yield from [f"{verb}: {listing(faulty, 4)}."] * bool(faulty)
    if not set(comparison.differing) - {"seed"}:
        has_seeds = comparison.differing or comparison.groups
        yield "No recovered setting differs" + " but the seed" * bool(has_seeds) + "."
        return
    yield f"They differ in {listing(comparison.differing, 8)}."
    yield from map(_link_sentence, comparison.links[:3])
    if not (comparison.links or comparison.suggestion) and len(ranked) > 2:
        yield "No setting goes with the better results beyond chance."


def sections(comparison: Comparison) -> list[tuple[str, list[str]]]:
    """What stands between the opening sentences and the table: headings, each with its lines."""
    gate, ranked, advice = comparison.regression, comparison.ranked, comparison.suggestion
    steps = [f"Try {advice.setting}={value_text(advice.value)}. {advice.why}"] if advice else []
    steps += [f"{entry.label} can no longer win: {entry.cannot_win}." for entry in ranked if entry.cannot_win]
    found = [
        ("Against the baseline", list(_gate_lines(comparison))),
        ("No fair match", [f"{entry.label}: {caveat}." for entry in ranked for caveat in entry.caveats]),
        ("Next", [] if gate else steps),
        ("Repeats", list(map(_group_line, comparison.groups))),
    ]
    return [(heading, _at_most(lines, _MOST_LINES)) for heading, lines in found if lines]


def _at_most(lines: list[str], most: int) -> list[str]:
    return lines if len(lines) <= most else [*lines[: most - 1], f"And {len(lines) - most + 1:,} more."]


def _group_line(group: Group) -> str:
    spread = f", spread {number(group.spread, 2)}" if group.spread is not None else ""
    seeds = listing([str(seed) for seed in sorted(group.seeds)])
    return f"{group.label}: mean {number(group.mean, 4)}{spread} (seeds {seeds})."


def _gate_lines(comparison: Comparison) -> Iterator[str]:
    if not (gate := comparison.regression):
        return
    yield from (reason.message for reason in gate.reasons)
    yield from gate.passed
    if gate.parts_at is not None:
        yield f"The runs part {_parting(comparison, gate.parts_at)}."
    for entry in comparison.ranked:
        if entry.report and 0.8 * (last := entry.report.progress.last_step) > (comparison.at_step or 0):
            yield f"{entry.label} goes on to {comparison.unit} {last:,}, and that stretch is not compared."
            break
    changes = [
        f"{name} from {value_text(old)} to {value_text(new)}" for name, (old, new) in gate.settings.items()
    ]
    yield f"Changed: {listing(changes, 12)}." if changes else "No recovered setting differs."


def _parting(comparison: Comparison, step: int) -> str:
    return f"near {comparison.unit} {step:,}" if step else "from the start"


def _link_sentence(link: Link) -> str:
    if link.best is None:
        return f"A {link.trend} {link.settings[0]} goes with better results."
    pairs = [f"{name}={value_text(value)}" for name, value in zip(link.settings, link.best, strict=True)]
    return f"Runs with {listing(pairs)}{', which changed together,' * (len(pairs) > 1)} rank best on average."


def setting_heading(name: str) -> str:
    return _SHORT_NAMES.get(name, name)


def setting_text(entry: Entry, name: str) -> str:
    value = entry.report and value_of(entry.report, name)
    return "?" if value is None else value_text(value)


def value_and_error(entry: Entry) -> tuple[str, str]:
    """The value, to the digits that its noise leaves."""
    value, error = entry.value or 0.0, entry.standard_error
    if not error or not math.isfinite(value) or not 1e-5 <= error < 100:
        return number(value, 4), number(error, 1) if error else ""
    decimals = max(2, 1 - math.floor(math.log10(error)))
    return f"{value:.{min(decimals, 4)}f}", f"{error:.{min(decimals, 4)}f}"


def parting_text(entry: Entry) -> str:
    step = entry.parts_from_best_at
    return "" if step is None else f"{step:,}" if step else "start"


def telling(entry: Entry) -> list[Finding]:
    """The faults that no other explains, and the errors that follow from them."""
    faults = entry.report.faults if entry.report else []
    return [fault for fault in faults if fault.severity == "error" or not fault.caused_by]


def _names(entry: Entry) -> list[str]:
    return [finding.rule for finding in telling(entry)]


def is_marked_tied(comparison: Comparison, entry: Entry) -> bool:
    return entry.tied and not comparison.regression and sum(other.tied for other in comparison.ranked) > 1


def _table(comparison: Comparison, settings: list[str], signs: str) -> list[list[str]]:
    plus_minus, ties = signs.split()
    rows = [["#", "run", str(comparison.metric), "", "parts at", *map(setting_heading, settings), "findings"]]
    for rank, entry in enumerate(comparison.ranked, 1):
        value, error = value_and_error(entry)
        rows.append([
            f"{ties * is_marked_tied(comparison, entry)}{rank}", entry.label, value,
            error and plus_minus + error, parting_text(entry),
            *(setting_text(entry, name) for name in settings), ", ".join(_names(entry)),
        ])  # fmt: skip
    return rows


def key(comparison: Comparison, signs: str = "\u00b1 \u2248") -> str:
    plus_minus, ties = signs.split()
    by = "the spread between seeds" if comparison.between_seeds else "that scatter"
    return (
        f"{plus_minus} is the standard error from the log's own scatter; another seed may differ by more. "
        * any(entry.standard_error for entry in comparison.ranked)
        + f"{ties} marks the runs that cannot be told from the best, by {by}. "
        * any(is_marked_tied(comparison, entry) for entry in comparison.ranked)
        + '"parts at" is the step from which a run stays apart from the best.'
    )


def comparison_text(comparison: Comparison, screen: Screen) -> str:
    signs = "\u00b1 \u2248" if screen.unicode else "+- ~"
    blocks = [screen.styled(headline(comparison), "bold"), screen.wrap(" ".join(sentences(comparison)))]
    for title, texts in sections(comparison):
        blocks.append(
            screen.section(title, [line for text in texts for line in screen.wrap(text, "  ", "    ")])
        )
    if comparison.ranked:
        blocks += [_aligned(comparison, screen, signs), screen.styled(key(comparison, signs), "dim")]
    for title, readable in (("Not compared", True), ("Unreadable", False)):
        entries = [entry for entry in comparison.unranked if bool(entry.report) == readable]
        lines = [line for entry in entries for line in screen.wrap(_reason(entry), "  ", "    ")]
        blocks.append(screen.section(title, lines))
    return "\n\n".join("\n".join(block) for block in blocks if any(block))


def _reason(entry: Entry) -> str:
    return f"{entry.label}: {entry.why}" + (f" (it has {listing(_names(entry))})" if entry.faults else "")


def _aligned(comparison: Comparison, screen: Screen, signs: str) -> list[str]:
    # Settings give way, last first, until the table fits.
    for shown in range(min(len(comparison.differing), MOST_SETTINGS), -1, -1):
        table = _table(comparison, comparison.differing[:shown], signs)
        rows = [[_shortened(printable(text)) for text in row[:-1]] for row in table]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        if (indent := sum(widths) + 2 * len(widths)) + _ROOM_FOR_FINDINGS <= screen.width:
            break
    lines = []
    for row, whole, entry in zip(rows, table, [None, *comparison.ranked], strict=True):
        cells = [
            text.ljust(width) if place in (1, 3) else text.rjust(width)
            for place, (text, width) in enumerate(zip(row, widths, strict=True))
        ]
        style = "error" if entry and entry.report and entry.report.severity == "error" else "warning"
        if not entry:
            lines.append(screen.paint("  ".join([*cells, whole[-1]]), "dim"))
        elif indent + len(whole[-1]) <= screen.width:
            lines.append("  ".join([*cells, screen.paint(whole[-1], style)]).rstrip())
        else:
            below = screen.styled(whole[-1], style, " " * (widths[0] + 4)) if whole[-1] else []
            lines += ["  ".join(cells).rstrip(), *below]
    return lines


def _shortened(text: str) -> str:
    """Names in a sweep differ at their ends as often as at their starts."""
    half = _WIDEST_LABEL // 2 - 1
    return text if len(text) <= _WIDEST_LABEL else f"{text[:half]}..{text[-half:]}"


def comparison_markdown(comparison: Comparison) -> str:
    signs = "\u00b1 \u2248"
    blocks = [f"**{inline(headline(comparison))}** {inline(' '.join(sentences(comparison)))}".rstrip()]
    for title, texts in sections(comparison):
        blocks += [f"**{title}**", "\n".join(f"- {inline(shorten(text, 600))}" for text in texts)]
    if comparison.ranked:
        head, *rows = _table(comparison, comparison.differing[:MOST_SETTINGS], signs)
        # Beside a gate the worst runs matter as much as the best.
        is_cut = bool(comparison.regression) and len(rows) > _MOST_MARKDOWN_ROWS
        half = _MOST_MARKDOWN_ROWS // 2
        rows = [*rows[:half], ["", f"{len(rows) - 2 * half:,} more"], *rows[-half:]] if is_cut else rows
        lines = [f"| {' | '.join(cell(shorten(text, 200)) for text in row)} |" for row in (head, *rows)]
        blocks += ["\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]]), inline(key(comparison))]
    left_out = [f"{'Not compared' if e.report else 'Unreadable'}, {_reason(e)}" for e in comparison.unranked]
    left_out = _at_most(left_out, _MOST_LINES) if comparison.regression else left_out
    return "\n\n".join(filter(None, [*blocks, "\n".join(f"- {inline(line)}" for line in left_out)]))
