"""Reads a training log, and says what the run was, what went wrong and what to do."""

from importlib import import_module
from typing import TYPE_CHECKING

from runlore.errors import RunloreError

__all__ = ["Report", "Run", "RunloreError", "explain", "load"]

if TYPE_CHECKING:
    from runlore.api import Report, Run, explain, load
else:
    # Imported on first use, so that the command line can start before numpy does.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'runlore' has no attribute {name!r}")
        return getattr(import_module("runlore.api"), name)

    def __dir__() -> list[str]:
        return __all__
