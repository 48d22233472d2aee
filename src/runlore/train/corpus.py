"""Checks every row before training, holds some out, and turns the rest into a dataset."""

import hashlib
import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from typing import Any, Generic, TypeVar

from accelerate import PartialState
from datasets import Dataset
from datasets.exceptions import DatasetGenerationError

from runlore.errors import RunloreError
from runlore.train.sources import Source

Example = TypeVar("Example")

# A Hub stream cannot be read through first, so its opening rows stand for it.
_STREAM_SAMPLE = 20_000


@dataclass(frozen=True)
class Corpus(Generic[Example]):
    source: Source
    # Turns a row into an example, or None for an empty one. Raises ValueError for a bad one.
    parse: Callable[[Any], Example | None]
    held_out: list[tuple[str, Example]]
    # Of every example, in order.
    digest: str

    def training(self) -> Iterator[tuple[str, Example]]:
        """Every example that is not held out, nor a copy of one that is."""
        held = {_digest(example) for _, example in self.held_out}
        return (pair for pair in _examples(self.source, self.parse) if _digest(pair[1]) not in held)


def read_corpus(
    source: Source, validation: Source | None, parse: Callable[[Any], Example | None], held_out: int
) -> Corpus[Example]:
    """Hold out the examples with the highest hashes: a fair sample, whatever the order or the seed."""
    most = _STREAM_SAMPLE if source.streaming and source.dataset else None
    whole, rows = hashlib.sha256(), 0
    heap: list[tuple[bytes, str, Example]] = []
    chosen: set[bytes] = set()
    for place, example in islice(_examples(source, parse), most):
        rows += 1
        whole.update(key := _digest(example))
        if not validation and held_out and key not in chosen:
            chosen.add(key)
            heapq.heappush(heap, (key, place, example))
            if len(heap) > held_out:
                chosen.remove(heapq.heappop(heap)[0])
    if not rows:
        raise RunloreError("data: there are no rows to train on")
    # A heap that never filled holds every distinct example.
    size = min(held_out, (rows if len(heap) == held_out else len(heap)) // 10)
    held = [(place, example) for _, place, example in heapq.nlargest(size, heap)]
    if validation and not (held := list(_examples(validation, parse))):
        raise RunloreError("data: the validation data has no rows")
    whole.update(b"".join(_digest(example) for _, example in held))
    corpus = Corpus(source, parse, held, whole.hexdigest())
    if validation and next(corpus.training(), None) is None:
        raise RunloreError("data: every training row is in the validation data too")
    return corpus


def _examples(source: Source, parse: Callable[[Any], Example | None]) -> Iterator[tuple[str, Example]]:
    for place, row in source:
        try:
            if not isinstance(row, dict):
                raise ValueError("a row must be an object with named fields")
            example = parse(row)
        except ValueError as error:
            raise RunloreError(f"{place}: {error}") from None
        if example is not None:
            yield place, example


def _digest(example: object) -> bytes:
    return hashlib.blake2b(ascii(example).encode(), digest_size=12).digest()


def cached_dataset(rows: Callable[[], Iterable[dict[str, Any]]], *identity: object) -> Dataset:
    """The rows as an Arrow file in the datasets cache, made once per machine and mapped, not loaded.

    `identity` must hold all that the rows depend on.
    """
    fingerprint = hashlib.sha256(ascii((identity, version("runlore"))).encode()).hexdigest()[:32]
    try:
        with PartialState().local_main_process_first():
            return Dataset.from_generator(rows, fingerprint=fingerprint)
    except DatasetGenerationError as error:
        raise error.__cause__ or error from None
