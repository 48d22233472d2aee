"""Draws batches as training will, and reads the examples in them."""

import copy
import hashlib
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

import numpy as np
import torch

from runlore.guard.trial import twin
from runlore.rules.setup._setup import UNTRAINED, Example

_BATCHES, _FEWEST_ROWS, _MOST_ROWS = 8, 64, 256
# What is compared of the evaluation and the training set.
_EVALUATION_ROWS, _TRAINING_ROWS, _MOST_VALUES = 128, 5000, 1_000_000


def is_in_order(loader: Any) -> bool:
    sampler = loader.batch_sampler
    sampler = getattr(getattr(sampler, "batch_sampler", sampler), "sampler", None)
    return is_stream(loader.dataset) or isinstance(sampler, torch.utils.data.SequentialSampler)


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__getitem__")


def _rows(dataset: Any, count: int, in_order: bool = False) -> Iterator[tuple[int, Any]]:
    """With their places. Nothing, of a stream that can be read only once."""
    if not is_stream(dataset):
        size, dataset = len(dataset), twin(dataset)
        places = (
            range(min(count, size)) if in_order else random.Random(0).sample(range(size), min(count, size))
        )
        return ((place, dataset[place]) for place in places)
    try:
        own = (
            copy.copy(dataset) if type(dataset).__module__.startswith("datasets.") else copy.deepcopy(dataset)
        )
    except Exception:
        return iter(())
    return enumerate(islice(own, count))


def sampled_rows(loader: Any, stream: Any, batch_size: int) -> list[Any]:
    """`stream` is the data set before the loader shared it out among the processes."""
    count = min(max(_BATCHES * batch_size, _FEWEST_ROWS), _MOST_ROWS)
    dataset = stream if is_stream(loader.dataset) else loader.dataset
    return [row for _, row in _rows(dataset, count, is_in_order(loader))]


def examples_in(batch: Any, kind: str, pad: int | None, ends: Collection[int]) -> Iterator[Example]:
    tokens, labels = batch.get("input_ids"), batch.get("labels")
    if labels is None and "completion_mask" in batch and tokens is not None:
        labels = tokens.masked_fill(batch["completion_mask"] == 0, UNTRAINED)
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    if kind == "seq2seq":
        tokens, mask = labels, None
    if not (_is_rows_of_ids(tokens) and _is_rows_of_ids(labels)) or tokens.shape != labels.shape:
        return
    has_mask = isinstance(mask, torch.Tensor) and mask.shape == tokens.shape
    is_packed = not has_mask and _is_rows_of_ids(positions) and positions.shape == tokens.shape
    for row, (ids, own) in enumerate(zip(tokens.cpu().numpy(), labels.cpu().numpy(), strict=True)):
        if has_mask:
            real = mask[row].cpu().numpy() != 0
        else:
            real = np.logical_or.accumulate(((ids != pad) & (ids != UNTRAINED))[::-1])[::-1]
        if pad in ends and (last := np.flatnonzero(real)[-1:] + 1) < len(ids):
            # The first pad token after a row is its end token, if it is trained.
            real[last] |= (own[last] == pad) | (not has_mask and ids[last] == pad)
        real &= ids != UNTRAINED
        padding = int((own[~real] != UNTRAINED).sum())
        starts = np.flatnonzero(positions[row].cpu().numpy()[real] == 0).tolist() if is_packed else []
        for start, end in pairwise([*sorted({0, *starts}), int(real.sum())]):
            if end - start > 1 or not is_packed:
                yield Example(
                    ids[real][start:end].tolist(), own[real][start:end].tolist(), 0 if start else padding
                )


def _is_rows_of_ids(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and not value.is_floating_point()


def shared_rows(training: Any, evaluation: Any) -> tuple[int, Sequence[int]]:
    """How many evaluation rows were compared, and the places of those that are training rows."""
    sets = evaluation.values() if isinstance(evaluation, Mapping) else [evaluation] * (evaluation is not None)
    own = [pair for one in sets if not isinstance(one, str) for pair in _digests(one, _EVALUATION_ROWS)]
    trained = {digest for _, digest in _digests(training, _TRAINING_ROWS)} if own else set()
    return len(own) * bool(trained), sorted(place for place, digest in own if digest in trained)


def _digests(dataset: Any, count: int) -> Iterator[tuple[int, bytes]]:
    left = _MOST_VALUES
    for place, row in _rows(dataset, count):
        if not isinstance(row, Mapping) or left < 0:
            return
        if "seq_lengths" in row and "input_ids" in row:
            ends, tokens = np.cumsum([0, *row["seq_lengths"]]), np.asarray(row["input_ids"])
            left -= len(tokens)
            yield from ((place, hashlib.blake2b(tokens[a:b].tobytes()).digest()) for a, b in pairwise(ends))
            continue
        # Other columns, such as an id, differ between the copies of one example.
        names = [name for name in row if name.endswith(("_ids", "_values", "_features")) or name == "labels"]
        digest = hashlib.blake2b()
        for name in sorted(names if {*names} - {"labels"} else row):
            value = (
                row[name].detach().cpu().float().numpy() if isinstance(row[name], torch.Tensor) else row[name]
            )
            data = value.tobytes() if hasattr(value, "tobytes") else repr(value).encode()
            digest.update(data)
            left -= len(data) // 5
        yield place, digest.digest()
