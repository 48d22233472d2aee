"""Checks a set-up, and guards a live run with the rules that explain a finished one.

All of it needs torch. `Guard` and `preflight` need transformers too, so each name is imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from runlore.guard.callback import Guard
    from runlore.guard.checkup import preflight
    from runlore.guard.lightning import LightningGuard
    from runlore.guard.loop import LoopGuard

__all__ = ["Guard", "LightningGuard", "LoopGuard", "preflight"]
_MODULES = {"Guard": "callback", "LightningGuard": "lightning", "LoopGuard": "loop", "preflight": "checkup"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
