"""Wraps methods of single objects for a while."""

from collections.abc import Callable
from functools import partial
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any]] = []

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` gets the method, and then its arguments."""
        self._replaced.append((owner, name, vars(owner).get(name)))
        setattr(owner, name, partial(around, getattr(owner, name)))

    def undo(self) -> None:
        while self._replaced:
            owner, name, own = self._replaced.pop()
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
