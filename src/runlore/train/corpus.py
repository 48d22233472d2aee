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
from runlore.train.settings import Say
from runlore.train.sources import Source
from runlore.words import count

Example = TypeVar("Example")

# A Hub stream cannot be read through first, so its opening rows stand for it.
_STREAM_SAMPLE = 20_000


@dataclass(frozen=True)
class Corpus(Generic[Example]):
    source: Source
    # Turns a row and its place into an example, or None for an empty one. Raises ValueError for a bad one.
    parse: Callable[[Any, str], Example | None]
    held_out: list[tuple[str, Example]]
    # Of every example, in order.
    digest: str

    def training(self) -> Iterator[tuple[str, Example]]:
        """Every example that is not held out, nor a copy of one that is."""
        held = {_digest(example) for _, example in self.held_out}
        return (pair for pair in _examples(self.source, self.parse) if _digest(pair[1]) not in held)


def read_corpus(
    source: Source,
    validation: Source | None,
    parse: Callable[[Any, str], Example | None],
    held_out: int,
    say: Say,
) -> Corpus[Example]:
    """Hold out the examples with the highest hashes: a fair sample, whatever the order or the seed."""
    most = _STREAM_SAMPLE if source.streaming and source.dataset else None
    held = list(_examples(validation, parse)) if validation else []
    if validation and not held:
        raise RunloreError("data: the validation data has no rows")
    whole, rows, empty = hashlib.sha256(), 0, list[str]()
    heap: list[tuple[bytes, str, Example]] = []
    # How many rows each example that may be held out has.
    copies = {_digest(example): 0 for _, example in held}
    for place, example in islice(_examples(source, parse, empty.append), most):
        rows += 1
        whole.update(key := _digest(example))
        if key in copies:
            copies[key] += 1
        elif not validation and held_out:
            copies[key] = 1
            heapq.heappush(heap, (key, place, example))
            if len(heap) > held_out:
                del copies[heapq.heappop(heap)[0]]
    if not rows:
        raise RunloreError("data: there are no rows to train on")
    # A heap that never filled holds every distinct example.
    size = min(held_out, (rows if len(heap) == held_out else len(heap)) // 10)
    held += [(place, example) for _, place, example in heapq.nlargest(size, heap)]
    keys = [_digest(example) for _, example in held]
    whole.update(b"".join(keys))
    dropped = sum(copies[key] for key in set(keys)) - size
    if dropped == rows:
        raise RunloreError("data: every training row is in the validation data too")
    if dropped:
        why = "are in the validation data too" if validation else "are copies of held-out ones"
        say(f"{dropped:,} of {'the first ' * (rows == most)}{rows:,} training rows {why}, and are left out.")
    if empty:
        say(f"Left out as empty: {count(len(empty), 'row')}, such as {empty[0]}.")
    return Corpus(source, parse, held, whole.hexdigest())


def _examples(
    source: Source, parse: Callable[[Any, str], Example | None], on_empty: Callable[[str], object] = len
) -> Iterator[tuple[str, Example]]:
    for place, row in source:
        try:
            if not isinstance(row, dict):
                raise ValueError("a row must be an object with named fields")
            example = parse(row, place)
        except ValueError as error:
            raise RunloreError(f"{place}: {error}") from None
        if example is None:
            on_empty(place)
        else:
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
