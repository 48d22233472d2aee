"""What a job prints around its rows: the opening banner, its plan, saves, resumes and its end."""

import re
from dataclasses import dataclass, replace

import numpy as np

from runlore.engines import PLAIN, Engine, engine_named
from runlore.readers.guard_record import from_console
from runlore.readers.stated import seed_in
from runlore.readers.text.bars import Bars
from runlore.readers.text.crashes import FATAL, TRACEBACK, crash_in
from runlore.readers.text.harmless import harmless_in, loss_scales
from runlore.readers.text.prose import Prose
from runlore.run import Crash, Given, Run
from runlore.stats import Ints

_BANNER = re.compile(r"\*\*\*\*\* Running training \*\*\*\*\*|Num examples = [\d,]+ \| Num Epochs")
_RESUME = re.compile(
    r"(?:Continuing|Resuming) training from (?:checkpoint with epoch \d+ and )?global step (\d{1,15})"
)
RELAUNCH = re.compile(f"{_BANNER.pattern}|{_RESUME.pattern}")
_SAVE = re.compile(
    r"(?im)\b(?:sav(?:ing|ed)|checkpoint(?:ing)? policy)\b[^\n]{0,80}?"
    r"([\w./\\:~-]{0,300}(?:checkpoint[-_]\d+|\.(?:pt|pth|ckpt|h5|keras|zip))\b"
    r"|(?<=checkpoint at )(?:iteration +\d+|\d+ \w+)|(?<=after )step \d+)"
)
_STAGE = re.compile(r"(?im)^[\W_]{0,40}(stage|phase|fold|trial) ?#?(\d{1,4})\b(?: ?(?:/|of) ?(\d{1,4}))?")
_GOES_ON = re.compile(r"(?i)^\W{0,40}(?:resum|retry|restart|continuing)")
# What buffered standard output can still hold when a job dies.
_MOST_LATE_ROWS = 100
_BANNER_SETTINGS = {
    "dataset_size": r"Num examples",
    "per_device_train_batch_size": r"(?:Instantaneous b|B)atch size per device",
    "effective_batch_size": r"Total (?:train )?batch size(?: \([^()]{0,60}\))?",
    "steps_per_epoch": r"Num update steps per epoch",
    "gradient_accumulation_steps": r"Gradient [Aa]ccumulation steps",
}


@dataclass(frozen=True)
class Stretch:
    """The lines of one launch, those of them that show progress, and how far that got."""

    start: int
    end: int
    rows: Ints
    bars: Ints
    reach: float = 0


def launch_start(prose: Prose, bars: Bars, last_row: int, first_row: int) -> int:
    """Where a new launch's output begins, between the last row of one and the first of the next."""
    between = bars.between(last_row + 1, first_row + 1)
    marks = prose.matching(RELAUNCH, last_row + 1, first_row) or between.lines[between.done == 0].tolist()
    return int(marks[0] if marks else first_row)


def stage_headings(prose: Prose) -> list[int]:
    """The lines that open "Phase 2" and so on, unless they come round again, as the passes of an epoch do."""
    lines = prose.matching(_STAGE)
    numbers = [int(found[2]) for line in lines[:100] for found in _STAGE.finditer(prose.text(line, line + 1))]
    return lines if len(lines) <= 100 and numbers == sorted({*numbers}) else []


def _has_more_stages(prose: Prose, stretch: Stretch, crash: Crash | None) -> bool:
    """Whether the job had begun or planned more training than its last rows belong to."""
    headings = stage_headings(prose) if len(stretch.rows) else []
    if headings:
        first, last = (_STAGE.findall(prose.text(line, line + 1))[0] for line in (headings[0], headings[-1]))
        done, planned = int(last[1]) + (int(first[1]) == 0), int(last[2] or 0)
        if done < planned or (crash and headings[-1] > stretch.rows[-1]):
            return True
    return bool(crash and len(stretch.rows)) and ".backward(" in prose.text(stretch.rows[-1], stretch.end)


def annotated(runs: list[tuple[Run, list[Stretch]]], prose: Prose) -> list[Run]:
    """Each run with what the text around its rows says."""
    deaths: list[tuple[str, float]] = []
    finished = []
    for run, stretches in runs:
        for stretch in stretches:
            crash = crash_in(aftermath := _aftermath(prose, stretch))
            deaths.append((crash.rule if crash else "", stretch.reach))
        texts = [prose.text(stretch.start, stretch.end) for stretch in stretches]
        engine, seed = engine_named(run.source.engine), seed_in(texts[0]) if len(runs) == 1 else None
        ending = prose.text(int(stretch.rows[-3:][0]), stretch.end) if len(stretch.rows) else aftermath
        ends = "|".join(filter(None, [PLAIN.ends, engine.ends]))
        ending = ending.partition(crash.line[:30])[0] if crash and crash.line else ending
        has_ended = bool(run.metrics) and not run.is_trainers and re.search(ends, ending, re.M) is not None
        finished.append(
            replace(
                with_plan(run, engine, prose.text(0, stretch.end)),
                checkpoints=saved_checkpoints(texts),
                saves=tuple(dict.fromkeys(name for text in texts for name in _SAVE.findall(text)[-50:]))[
                    -50:
                ],
                crash=crash and _counted(crash, deaths),
                given={**run.given, **({} if seed is None else {"seed": Given(seed, "the log")})},
                harmless=harmless_in(texts[-1], crash),
                loss_scales=loss_scales(texts[-1]),
                interventions=tuple(item for text in texts for item in from_console(text)),
            )
        )
        has_more = len(finished) == len(runs) and _has_more_stages(prose, stretch, crash)
        state = replace(
            finished[-1].state, has_ended=has_ended or finished[-1].state.has_ended, has_more_stages=has_more
        )
        finished[-1] = replace(finished[-1], state=state)
    return finished


def with_plan(run: Run, engine: Engine, text: str) -> Run:
    """With the length that the engine states in this text, where the rows do not."""
    steps, epochs = (
        int(found[-1][:15]) if pattern and (found := re.findall(pattern, text, re.M)) else 0
        for pattern in (engine.planned_steps, engine.planned_epochs)
    )
    state = run.state
    steps = steps * ((run.has_steps and "steps-inferred" not in run.source.repairs) or engine.rounded_steps)
    return replace(
        run,
        state=replace(
            state,
            max_steps=state.max_steps or steps or None,
            num_train_epochs=state.num_train_epochs or epochs or None,
        ),
    )


def _aftermath(prose: Prose, stretch: Stretch) -> str:
    """An error that training outlived is not what ended it.

    But a bar is redrawn, and output flushed, after one.
    """
    rows, bars = stretch.rows[-2 * _MOST_LATE_ROWS :], stretch.bars[-_MOST_LATE_ROWS:]
    progress = np.union1d(rows, bars)
    # A paste can open with the error, above the bar's last drawing.
    if not len(progress) or (len(progress) == 1 and stretch.reach > 1 and not stretch.start):
        return prose.text(stretch.start, stretch.end)
    start, fatal = int(progress[-1]), set(prose.matching(FATAL, int(progress[0]), int(progress[-1])))
    for line in sorted(fatal.union(prose.matching(TRACEBACK, int(progress[0]), start)), reverse=True)[:200]:
        late_rows = len(np.setdiff1d(rows[rows > line], bars))
        if prose.matching(_GOES_ON, line, progress[progress >= line][0]):
            break
        if (bars > line).sum() <= 2 and late_rows <= min(_MOST_LATE_ROWS, (rows <= line).sum()) * (
            line in fatal
        ):
            start = int(progress[progress <= line][-1])
    return prose.text(start, stretch.end)


def _counted(crash: Crash, deaths: list[tuple[str, float]]) -> Crash:
    """`deaths` has the rule and the reach of each launch in the file, up to this one."""
    reach, times = deaths[-1][1], 0
    for rule, earlier in reversed(deaths):
        if rule != crash.rule or not (reach == earlier or (crash.rule == "time-limit" and reach < earlier)):
            break
        times += 1
    return replace(crash, times=times)


def _banner_value(text: str, label: str) -> int | None:
    openings = [found.start() for found in _BANNER.finditer(text)]
    found = (
        re.search(label + r" = (\d[\d,]{0,14})(?![\d,])", text[openings[-1] :][:2500]) if openings else None
    )
    return (int(found[1].replace(",", "")) or None) if found else None


def banner(text: str) -> dict[str, Given]:
    values = {name: _banner_value(text, label) for name, label in _BANNER_SETTINGS.items()}
    return {name: Given(value, "the opening banner") for name, value in values.items() if value}


def planned_steps(text: str) -> int | None:
    return _banner_value(text, r"Total (?:optimization )?steps")


def planned_epochs(text: str) -> int | None:
    return _banner_value(text, r"Num Epochs")


def resumed_from(text: str) -> int | None:
    found = _RESUME.search(text)
    return int(found[1]) if found else None


def saved_checkpoints(texts: list[str]) -> tuple[int, ...] | None:
    saved: set[int] = set()
    pattern = r"(Saving model checkpoint to|Deleting older checkpoint) \S{0,500}?checkpoint-(\d{1,15})"
    for action, step in (found for text in texts for found in re.findall(pattern, text)):
        (saved.add if action.startswith("Saving") else saved.discard)(int(step))
    return tuple(sorted(saved)) or None
