"""Rows of training data from files, the Hub or a preset, each with the place it came from."""

import csv
import glob
import gzip
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from runlore.errors import RunloreError
from runlore.train.builtin import BUILTIN
from runlore.train.settings.schema import Data
from runlore.words import first_line, listing

Placed = tuple[str, Any]

PICTURE_FIELDS = ("image", "img_filename", "file_name")
# A text file with no blank line is still read a piece at a time.
_MOST_PARAGRAPH_LINES = 50
_SUFFIXES = (".jsonl", ".json", ".txt", ".md", ".csv", ".tsv", ".parquet")


@dataclass(frozen=True)
class Source:
    """Can be iterated again and again, and is small enough to hand to a worker."""

    files: tuple[Path, ...] = ()
    # Name, subset and split.
    dataset: tuple[str, str | None, str] | None = None
    builtin: str | None = None
    streaming: bool = False
    text_field: str = "text"

    def __iter__(self) -> Iterator[Placed]:
        if self.builtin:
            yield from _numbered(self.builtin, BUILTIN[self.builtin]())
        if self.dataset:
            yield from _numbered(self.dataset[0], _hub_rows(*self.dataset, self.streaming))
        for path in self.files:
            try:
                yield from ((place, _anchored(row, path)) for place, row in _file_rows(path, self.text_field))
            except UnicodeError:
                raise RunloreError(f"{path}: it is not UTF-8 text") from None
            except (OSError, EOFError, csv.Error) as error:
                raise RunloreError(f"{path}: {first_line(error)}") from None


def sources(data: Data, text_field: str = "text") -> tuple[Source, Source | None]:
    """The training rows, and the validation rows if any were named."""
    if data.builtin and data.builtin not in BUILTIN:
        raise RunloreError(f"data.builtin: should be {listing(list(BUILTIN), last='or')}")
    hub = (data.dataset, data.subset, data.split) if data.dataset else None
    training = Source(data_files(data.train, "data.train"), hub, data.builtin, text_field=text_field)
    if data.dataset and data.validation_split:
        return training, Source(dataset=(data.dataset, data.subset, data.validation_split))
    return training, Source(
        data_files(data.validation, "data.validation"), text_field=text_field
    ) if data.validation else None


def data_files(names: Sequence[str], field: str, suffixes: Sequence[str] = _SUFFIXES) -> tuple[Path, ...]:
    files = []
    for name in names:
        path = Path(name).expanduser()
        if path.is_dir():
            found = sorted(file for file in path.rglob("*") if file.is_file() and _suffix(file) in suffixes)
        else:
            found = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
        if not found:
            raise RunloreError(f"{field}: no data file at {name}. A Hub dataset goes in data.dataset")
        if odd := [file for file in found if _suffix(file) not in suffixes]:
            raise RunloreError(f"{odd[0]}: a data file's name must end in {listing(suffixes, 9, 'or')}")
        files += found
    return tuple(files)


def _anchored(row: Any, path: Path) -> Any:
    """A row names its pictures relative to the file that it is in, or to a folder of pictures beside that."""
    if not isinstance(row, dict):
        return row
    for key in ("images", "image"):
        if isinstance(row.get(key), list):
            row = {**row, key: [_found(name, path) if isinstance(name, str) else name for name in row[key]]}
    for key in ("messages", "prompt"):
        if isinstance(row.get(key), list):
            row = {**row, key: [_with_anchored_parts(turn, path) for turn in row[key]]}
    if field := next((name for name in PICTURE_FIELDS if row.get(name) and isinstance(row[name], str)), None):
        found = _found(row[field], path)
        # Another kind of data may have a file name that is no picture's.
        row = {**row, field: found} if field != "file_name" or os.path.isfile(found) else row  # noqa: PTH113
    return row


def _with_anchored_parts(turn: Any, path: Path) -> Any:
    if not (isinstance(turn, dict) and isinstance(turn.get("content"), list)):
        return turn
    return {**turn, "content": [_anchored(part, path) for part in turn["content"]]}


def _found(name: str, beside: Path) -> str:
    """Unlike `Path.is_file`, `isfile` takes a name that is too long for one."""
    places = [folder / name for folder in (beside.parent, *_folders_in(beside.parent))]
    return str(next((place for place in places if os.path.isfile(place)), places[0]))  # noqa: PTH113


@lru_cache(1)
def _folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir())


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _numbered(name: str, rows: Any) -> Iterator[Placed]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _hub_rows(name: str, subset: str | None, split: str, streaming: bool) -> Any:
    from datasets import load_dataset

    try:
        return load_dataset(name, subset, split=split, streaming=streaming)
    except (
        Exception
    ) as error:  # The Hub, the network and the dataset's own files each have errors of their own.
        raise RunloreError(f"data.dataset: cannot load {name}: {first_line(error)}") from None


def _open_text(path: Path) -> IO[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        wide = file.read(2) in (b"\xff\xfe", b"\xfe\xff")
    text: IO[str] = opener(path, "rt", encoding="utf-16" if wide else "utf-8-sig")
    return text


def _file_rows(path: Path, text_field: str) -> Iterator[Placed]:
    suffix = _suffix(path)
    if suffix == ".parquet":
        yield from _numbered(str(path), _parquet_rows(path))
        return
    with _open_text(path) as file:
        if suffix in (".txt", ".md"):
            yield from ((f"{path}, line {number}", {text_field: text}) for number, text in _paragraphs(file))
        elif suffix in (".csv", ".tsv"):
            yield from _table_rows(path, file)
        elif file.read(4096).lstrip().startswith("[") and suffix == ".json":
            file.seek(0)
            yield from _numbered(str(path), _json(file.read(), path, 1))
        else:
            file.seek(0)
            lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
            yield from (
                (f"{path}, line {number}", _json(line.rstrip(), path, number)) for number, line in lines
            )


def _json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RunloreError(
            f"{path}, line {first_line_number + error.lineno - 1}: not JSON ({error.msg})"
        ) from None
    except (ValueError, RecursionError):
        raise RunloreError(f"{path}, line {first_line_number}: its JSON is too long or too deep") from None


def _paragraphs(file: IO[str]) -> Iterator[tuple[int, str]]:
    for has_text, lines in groupby(enumerate(file, 1), lambda numbered: bool(numbered[1].strip())):
        for _, piece in (
            groupby(enumerate(lines), lambda counted: counted[0] // _MOST_PARAGRAPH_LINES) if has_text else ()
        ):
            numbers, texts = zip(*(numbered for _, numbered in piece), strict=True)
            yield numbers[0], "".join(texts).rstrip("\n")


def _table_rows(path: Path, file: IO[str]) -> Iterator[Placed]:
    header, quoted = file.readline(), _suffix(path) == ".csv"
    file.seek(0)
    csv.field_size_limit(1 << 30)
    delimiter = max(",\t;" if quoted else "\t", key=header.count)
    reader = csv.reader(
        file,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        # Otherwise a leading space is part of the text, as a completion's often is.
        skipinitialspace=f"{delimiter} " in header,
        strict=True,
    )
    names = [name.strip() for name in next(reader, [])]
    for cells in (cells for cells in reader if "".join(cells).strip()):
        place = f"{path}, line {reader.line_num}"
        if len(cells) != len(names):
            raise RunloreError(f"{place}: it has {len(cells)} cells, and the header has {len(names)}")
        yield place, dict(zip(names, cells, strict=True))


def _parquet_rows(path: Path) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    try:
        for batch in parquet.ParquetFile(path).iter_batches(1000):
            yield from batch.to_pylist()
    except ArrowException as error:
        raise RunloreError(f"{path}: {first_line(error)}") from None
