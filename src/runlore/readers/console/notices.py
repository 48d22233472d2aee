"""What a job prints around its rows: the opening banner, saves, resumes and the error that ended it."""

import re

from runlore.run import Crash, Given
from runlore.words import shorten

_BANNER = re.compile(r"\*\*\*\*\* Running training \*\*\*\*\*|Num examples = [\d,]+ \| Num Epochs")
_RESUME = re.compile(
    r"(?:Continuing|Resuming) training from (?:checkpoint with epoch \d+ and )?global step (\d{1,15})"
)
# Python reports these and carries on.
_IGNORED_ERROR = re.compile(r"(?m)Exception ignored (?:in|on|while)\b.*(?:\n(?:Traceback| ).*){0,200}\n.*")
_BANNER_SETTINGS = {
    "dataset_size": r"Num examples",
    "per_device_train_batch_size": r"(?:Instantaneous b|B)atch size per device",
    "effective_batch_size": r"Total (?:train )?batch size(?: \([^()]{0,60}\))?",
    "gradient_accumulation_steps": r"Gradient [Aa]ccumulation steps",
}
# Most telling first: an out-of-memory error drags other errors behind it.
_CRASHES = {
    "out-of-memory": r"OutOfMemoryError|(?:CUDA|HIP|MPS backend|CUDA error:) out of memory"
    r"|oom[-_]kill|\bMemoryError",
    "disk-full": r"No space left on device|Disk quota exceeded",
    "time-limit": r"DUE TO TIME LIMIT|DUE TO PREEMPTION",
    "loss-scale": r"loss scale already at minimum",
    "communication": r"NCCL (?:error|timeout)|collective operation timeout|DistBackendError",
    "interrupted": r"\bKeyboardInterrupt\b",
    "exception": r"(?m)^(?:\[\w{1,20}\]: ?)?(?!\S*ChildFailed)[\w.]{0,80}(?:Error|Exception)(?::|$)",
    "killed": r"(?m)\bKilled *$|\bSIGKILL\b|\bSIGTERM\b|Segmentation fault|exitcode ?: -\d+",
}


def relaunches(text: str, start: int, end: int) -> bool:
    return bool(_BANNER.search(text, start, end) or _RESUME.search(text, start, end))


def launch_start(text: str, start: int, end: int) -> int:
    """Where a new launch's output begins, between the last row of one and the first of the next."""
    found = _BANNER.search(text, start, end) or _RESUME.search(text, start, end)
    found = found or re.compile(r" 0/\d+ \[").search(text, start, end)
    return found.start() if found else start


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


def crash(aftermath: str) -> Crash | None:
    text = _IGNORED_ERROR.sub("", aftermath[-200_000:])
    for kind, pattern in _CRASHES.items():
        if found := re.search(pattern, text):
            start = text.rfind("\n", 0, found.start()) + 1
            line = text[max(start, found.start() - 60) : found.start() + 300].partition("\n")[0]
            return Crash(kind, shorten(line.strip(), 140))
    return None
