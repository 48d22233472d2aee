"""Warnings that look alarming and are not. People paste them to ask exactly that."""

import re

from runlore.run import Crash

# A text to look for, and what to say of it.
_NOTICES = {
    "Setting OMP_NUM_THREADS": "The notice on `OMP_NUM_THREADS` is harmless: the launcher always prints it.",
    "use_reentrant": "The notice on `use_reentrant` is harmless: it announces a new default.",
    "FutureWarning": "A FutureWarning is harmless: it is about a later release.",
    "is incompatible with gradient checkpointing": (
        "The notice that `use_cache` is turned off is harmless: training needs no cache."
    ),
    "destroy_process_group() was not called": (
        "The warning on `destroy_process_group()` is harmless: it comes as the process exits."
    ),
    "The current process just got forked": (
        "The tokenizers' notice on forking is harmless: it only turns off threads."
    ),
    "Unable to register cu": (
        'TensorFlow\'s "Unable to register" lines are harmless: it prints them on import.'
    ),
    "this is not a failure": (
        'The allocator\'s "ran out of memory" is harmless: it chose a slower kernel instead.'
    ),
}
_OVERFLOW = re.compile(r"(?i)gradient overflow|OVERFLOW!")
_NEW_SCALE = re.compile(r"(?i)overflow.{0,200}?(?:reducing|loss scale) to:? (\d+(?:\.\d+)?(?:e-?\d+)?)")
# A scaler that has to go this low is no longer finding its range.
_SMALLEST_SANE_SCALE = 16


def harmless_in(text: str, crash: Crash | None) -> tuple[str, ...]:
    said = [sentence for sign, sentence in _NOTICES.items() if sign in text]
    is_sane = not crash and min(loss_scales(text)[-1:], default=_SMALLEST_SANE_SCALE) >= _SMALLEST_SANE_SCALE
    skips = (
        "The lines on gradient overflow are harmless: mixed precision skips a step now and then to find its "
        "scale."
    )
    return (*[skips] * (is_sane and _OVERFLOW.search(text) is not None), *said)


def loss_scales(text: str) -> tuple[float, ...]:
    """What the last overflows lowered the loss scale to."""
    return tuple(map(float, _NEW_SCALE.findall(text)[-50:]))
