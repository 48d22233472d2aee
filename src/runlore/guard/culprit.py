"""Traces a Trainer's bad step to rows of the data set, by trying each alone."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from runlore.guard import traces
from runlore.guard.ranks import Ranks
from runlore.guard.samples import is_stream
from runlore.guard.trial import Pass, can_try, try_batch, twin, untouched
from runlore.live.referee import Trace

# A loader draws this far ahead of the step at most.
_MOST_BATCHES = 4096
# Each trace costs about one more step, or several where rows are short. So each kind has an allowance.
_FIRST_TRACES, _STEPS_PER_TRACE, _MOST_ROWS = 5, 1000, 256


class Culprit:
    """Notes the indices that the loader's sampler hands out."""

    def __init__(self, trainer: Any, loader: Any) -> None:
        self._trainer, self._loader, self._traces = trainer, loader, Counter[bool]()
        self._drawn = drawn = deque[tuple[int, Any]](maxlen=_MOST_BATCHES)
        self._sampler = sampler = getattr(loader, "batch_sampler", None)
        if (
            sampler is None
            or is_stream(loader.dataset)
            or not getattr(loader, "in_order", True)
            or not can_try(trainer)
        ):
            self._sampler = None
            return
        kind = type(sampler)

        def noted(own: Any) -> Iterator[Any]:
            drawn.clear()
            for place, rows in enumerate(kind.__iter__(own)):
                drawn.append((place, rows))
                yield rows

        # A loader refuses another sampler, and iteration looks at the class alone.
        sampler.__class__ = type(kind.__name__, (kind,), {"__iter__": noted})

    def release(self) -> None:
        if self._sampler is not None:
            self._sampler.__class__, self._sampler = type(self._sampler).__base__, None

    def trace(self, batches: list[int], ranks: Ranks, usual_loss: float | None) -> Trace | None:
        """`batches` are places in the epoch. Without a usual loss, it looks for what is not finite.

        All processes call it, and try as many rows, since a loss may exchange something among them.
        """
        allowance = _FIRST_TRACES + self._trainer.state.global_step // _STEPS_PER_TRACE
        if self._sampler is None or self._traces[usual_loss is None] >= allowance:
            return None
        self._traces[usual_loss is None] += 1
        rows = [int(row) for place, own in self._drawn if place in batches for row in own]
        counts = ranks.gathered(len(rows))
        if not 0 < min(counts) <= max(counts) <= _MOST_ROWS:
            return None
        passes = self._tried(rows + rows[:1] * (max(counts) - len(rows)))
        passes = {row: one for own in ranks.gathered(passes) for row, one in own.items()}
        if usual_loss is None:
            return traces.of_nan({row: one.broken_at for row, one in passes.items()})
        return traces.of_spike({row: one.loss for row, one in passes.items()}, usual_loss)

    def _tried(self, rows: list[int]) -> dict[int, Pass]:
        dataset, collate, passes = twin(self._loader.dataset), twin(self._loader.collate_fn), {}
        with untouched(self._trainer):
            for row in rows:
                # A row that cannot be tried alone is not blamed, and must not cost the run its guard.
                with suppress(Exception):
                    if isinstance(batch := collate([dataset[row]]), Mapping):
                        passes[row] = try_batch(self._trainer, batch, trace=True)._replace(reached=set())
        return passes
