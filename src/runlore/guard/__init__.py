"""Guards a live run with the rules that explain a finished one. Needs torch and transformers."""

from runlore.guard.callback import Guard

__all__ = ["Guard"]
