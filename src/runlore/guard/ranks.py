"""How the processes of one run agree. Each exchange is one small all-reduce that all of them join."""

import math
from dataclasses import astuple
from typing import Any

import torch

from runlore.live.referee import Order


class Ranks:
    def __init__(self, device: Any) -> None:
        together = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.count: int = torch.distributed.get_world_size() if together else 1
        self.is_leader: bool = not together or torch.distributed.get_rank() == 0
        self._device = device

    def sums(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self._device)
        torch.distributed.all_reduce(shared)
        sums: list[float] = shared.tolist()
        return sums

    def means(self, values: torch.Tensor) -> list[float]:
        """With one wait for the device."""
        if self.count > 1:
            torch.distributed.all_reduce(values := values.to(self._device))
        return [value / self.count for value in values.tolist()]

    def gathered(self, value: Any) -> list[Any]:
        """Each process's."""
        values = [value] * self.count
        if self.count > 1:
            torch.distributed.all_gather_object(values, value)
        return values

    def leaders_order(self, order: Order | None, failed: bool) -> Order | None:
        """The order that the leader gives, or None if the guard of any process has failed."""
        if self.count == 1:
            return None if failed else order
        fields = [math.nan if value is None else value for value in astuple(order or Order())]
        failures, *shared = self.sums(failed, *(value if self.is_leader else 0 for value in fields))
        if failures:
            return None
        restore, lower, stop, calm, sound, ceiling, spoilt = shared
        return Order(_step(restore), bool(lower), bool(stop), bool(calm), bool(sound), ceiling, _step(spoilt))


def _step(value: float) -> int | None:
    return None if math.isnan(value) else int(value)
