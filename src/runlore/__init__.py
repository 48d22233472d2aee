"""Reads a Hugging Face Trainer log, and says what the run was, what went wrong and what to do."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runlore.diagnose import explain
    from runlore.errors import RunloreError
    from runlore.readers import load
    from runlore.report import Report
    from runlore.run import Run

__all__ = ["Report", "Run", "RunloreError", "explain", "load"]

# Imported on first use, so that the command line can start before numpy does.
_HOMES = {
    "Report": "report",
    "Run": "run",
    "RunloreError": "errors",
    "explain": "diagnose",
    "load": "readers",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'runlore' has no attribute {name!r}")
        return getattr(import_module(f"runlore.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
