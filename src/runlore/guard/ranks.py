"""How the processes of one run agree. Each exchange is one small all-reduce that all of them join."""

import math
from typing import Any

import torch

from runlore.live.referee import Order


class Ranks:
    def __init__(self, args: Any) -> None:
        together = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.count: int = torch.distributed.get_world_size() if together else 1
        self.is_leader: bool = not together or torch.distributed.get_rank() == 0
        self._args = args

    def sums(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.float64, device=self._args.device)
        torch.distributed.all_reduce(shared)
        sums: list[float] = shared.tolist()
        return sums

    def leaders_order(self, order: Order | None, failed: bool) -> Order | None:
        """The order that the leader gives, or None if the guard of any process has failed."""
        if self.count == 1:
            return None if failed else order
        fields = [0.0] * 6
        if order and self.is_leader:
            restore = math.nan if order.restore is None else order.restore
            fields = [restore, order.lower_rate, order.stop, order.calm, order.sound, order.ceiling]
        failures, step, lower, stop, calm, sound, ceiling = self.sums(failed, *fields)
        if failures:
            return None
        return Order(
            None if math.isnan(step) else int(step), bool(lower), bool(stop), bool(calm), bool(sound), ceiling
        )
