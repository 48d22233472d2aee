"""Reads LeRobot data sets of versions 2 and 3, an episode at a time."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
from PIL import Image
from pyarrow import parquet

from runlore.errors import RunloreError
from runlore.extras import require
from runlore.train.settings.kinds import Episodes
from runlore.train.world_action.episodes import ACTION, STATE, Take
from runlore.words import first_line, listing

_INFO = "meta/info.json"
_HUB_NAME = re.compile(r"(hf://datasets/)?(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>.+))?")


def folder_of(name: str, *, is_remote: bool = False) -> Path | None:
    """Of the data set with this path or name on the Hub. None, if it is neither."""
    path, remote = Path(name).expanduser(), _HUB_NAME.fullmatch(name)
    if (path / _INFO).is_file():
        return path
    if path.is_dir() and not any(path.rglob("*.npz")):
        inner = next(path.rglob(_INFO), None)
        hint = f" There is one in {inner.parents[1]}." if inner else ""
        raise RunloreError(f"{path} holds neither a LeRobot data set's {_INFO} nor .npz episodes.{hint}")
    if not remote or not (
        is_remote or remote[1] or not (Path(remote["owner"]).exists() or path.suffix == ".npz")
    ):
        return None
    from huggingface_hub import snapshot_download

    try:
        wanted = {"allow_patterns": ["meta/*", "data/*", "videos/*"], "revision": remote["revision"]}
        return Path(snapshot_download(remote["name"], repo_type="dataset", **wanted))
    except Exception as error:  # The Hub and the network have errors of their own.
        raise RunloreError(
            f"{name} is no folder here, nor a data set on the Hub: {first_line(error)}"
        ) from None


def data_sets(data: Episodes, names: Sequence[str]) -> list["DataSet"]:
    """None, if the names are of .npz episodes."""
    folders = [folder_of(name, is_remote=name == data.dataset) for name in names]
    if any(folders) and not all(folders):
        raise RunloreError(f"{names[folders.index(None)]} is no LeRobot data set, as the other data is")
    return [DataSet(folder, data.cameras) for folder in folders if folder]


@dataclass(frozen=True)
class _Entry:
    """What the metadata says of an episode."""

    index: int
    length: int
    rows: Path
    # Each camera's file, and the seconds in it at which the episode starts and ends.
    videos: Mapping[str, tuple[Path, float, float]]


class DataSet(Sequence[Take]):
    def __init__(self, folder: Path, cameras: Sequence[str] = ()) -> None:
        require("a LeRobot data set", "robot", "av")
        self.folder = folder
        self._table: tuple[Path, Any] | None = None
        with _named(f"{folder}: its metadata"):
            self._info = info = json.loads((folder / _INFO).read_bytes())
            version, features = str(info["codebase_version"]), info["features"]
            if not version.startswith(("v2.", "v3.")):
                raise ValueError(f"it is of version {version}, and runlore reads v2.0, v2.1 and v3.0")
            if ACTION not in features:
                raise ValueError(f"it has no feature {ACTION}, only {listing(list(features), 12)}")
            pictures = [name for name, one in features.items() if one["dtype"] in ("video", "image")]
            colour = [name for name in pictures if not _is_depth(name, features[name])]
            self.cameras, self.fps = list(cameras) or colour, float(info["fps"])
            if unknown := [name for name in self.cameras if name not in pictures]:
                raise ValueError(f"it has no camera {unknown[0]}, only {listing(pictures, 9)}")
            if not self.cameras:
                raise ValueError("it has no camera")
            self.left_out = [name for name in features if name.startswith("observation.") or name in pictures]
            self.left_out = [name for name in self.left_out if name not in (STATE, *self.cameras)]
            self.shapes = {name: _height_and_width(features[name]) for name in self.cameras}
            self._filmed = [name for name in self.cameras if features[name]["dtype"] == "video"]
            self._tasks, self._entries = self._read_v2() if version < "v3" else self._read_v3()
            if not self._entries:
                raise ValueError("it lists no episode")

    @property
    def frame_count(self) -> int:
        return sum(entry.length for entry in self._entries)

    @property
    def file_sizes(self) -> list[int]:
        """They stand for the pictures in telling whether the data has changed."""
        paths = (path for e in self._entries for path in (e.rows, *(video[0] for video in e.videos.values())))
        return [path.stat().st_size for path in dict.fromkeys(paths)]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, place: Any) -> Any:
        entry = self._entries[place]
        name = f"{self.folder}, episode {entry.index}"
        with _named(name):
            rows = self._rows(entry)
            if len(rows) != entry.length or not entry.length:
                raise ValueError(f"it has {len(rows):,} rows, and the metadata says {entry.length:,}")
            states = _numbers(rows, STATE) if STATE in rows.column_names else np.zeros((len(rows), 0), "f")
            indices = rows["task_index"].to_pylist()
            if unknown := {*indices} - self._tasks.keys():
                raise ValueError(f"its task_index {unknown.pop()} is not among the tasks")
            if missing := [path for path, _, _ in entry.videos.values() if not path.is_file()]:
                raise ValueError(f"its video {missing[0].relative_to(self.folder)} is missing")
            tasks = [self._tasks[index] for index in indices]
            return Take(name, states, _numbers(rows, ACTION), tasks, partial(self._frames, name, entry, rows))

    def _rows(self, entry: _Entry) -> Any:
        """In version 3 many episodes share a file, so the last one read is kept."""
        if not self._table or self._table[0] != entry.rows:
            if not entry.rows.is_file():
                raise ValueError(f"its file {entry.rows.relative_to(self.folder)} is missing")
            file, wanted = parquet.ParquetFile(entry.rows), {STATE, ACTION, "episode_index", "task_index"}
            columns = [name for name in file.schema_arrow.names if name in {*wanted, *self.cameras}]
            self._table = entry.rows, file.read(columns, use_threads=False)
        table = self._table[1]
        return table.filter(pyarrow.compute.equal(table["episode_index"], entry.index))

    def _frames(self, name: str, entry: _Entry, rows: Any, camera: str) -> Iterator[Any]:
        with _named(f"{name}, {camera}"):
            if camera not in entry.videos:
                yield from (_picture(cell.as_py()) for cell in rows[camera])
                return
            count = 0
            for count, frame in enumerate(_decoded(*entry.videos[camera], self.fps), 1):
                if count <= entry.length:
                    yield frame.to_ndarray(format="rgb24")
            if count != entry.length:
                raise ValueError(f"its video has {count:,} frames, and the metadata says {entry.length:,}")

    def _path(self, template: str, **fields: Any) -> Path:
        pattern = self._info[template]
        # A format field could otherwise reach into Python's objects, or ask for a gigabyte of padding.
        if not re.fullmatch(r"([^{}]|{\w+(:0\dd)?})*", pattern):
            raise ValueError(f"its {template} is no plain template")
        if (path := Path(pattern.format(**fields))).is_absolute() or ".." in path.parts:
            raise ValueError(f"its {template} leads out of the data set")
        return self.folder / path

    def _read_v2(self) -> tuple[dict[int, str], list[_Entry]]:
        def lines(name: str) -> Iterator[Any]:
            return map(
                json.loads, filter(bytes.strip, (self.folder / "meta" / name).read_bytes().splitlines())
            )

        entries = []
        for row in lines("episodes.jsonl"):
            index = row["episode_index"]
            path = partial(self._path, episode_index=index, episode_chunk=index // self._info["chunks_size"])
            videos = {name: (path("video_path", video_key=name), 0.0, np.inf) for name in self._filmed}
            entries.append(_Entry(index, int(row["length"]), path("data_path"), videos))
        return {row["task_index"]: str(row["task"]) for row in lines("tasks.jsonl")}, entries

    def _read_v3(self) -> tuple[dict[int, str], list[_Entry]]:
        def path(template: str, row: Any, prefix: str, **more: str) -> Path:
            return self._path(
                template, **{n: row[f"{prefix}/{n}"] for n in ("chunk_index", "file_index")}, **more
            )

        entries = []
        for file in map(parquet.ParquetFile, sorted(self.folder.glob("meta/episodes/*/*.parquet"))):
            columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
            for row in file.read(columns).to_pylist():
                videos = {
                    name: (
                        path("video_path", row, f"videos/{name}", video_key=name),
                        row[f"videos/{name}/from_timestamp"],
                        row[f"videos/{name}/to_timestamp"],
                    )
                    for name in self._filmed
                }
                entries.append(
                    _Entry(row["episode_index"], row["length"], path("data_path", row, "data"), videos)
                )
        tasks = parquet.ParquetFile(self.folder / "meta/tasks.parquet").read().to_pydict()
        # The text is the index of a data frame, which has had several names.
        texts = tasks.get("task") or tasks["__index_level_0__"]
        return dict(zip(tasks["task_index"], map(str, texts), strict=True)), entries


@contextmanager
def _named(place: str) -> Iterator[None]:
    import av

    try:
        yield
    except LookupError as error:
        raise RunloreError(f"{place}: it lacks {first_line(error)}") from None
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        ZeroDivisionError,
        pyarrow.ArrowException,
        av.FFmpegError,
    ) as error:
        raise RunloreError(f"{place}: {first_line(error)}") from None


def _is_depth(name: str, feature: Any) -> bool:
    about = feature.get("info") or feature.get("video_info") or {}
    return "depth" in name or any(value is True for key, value in about.items() if "is_depth_map" in key)


def _height_and_width(feature: Any) -> tuple[int, int]:
    shape = feature["shape"]
    height, width = shape[1:] if shape[0] in (1, 3) and shape[2] > 4 else shape[:2]
    return int(height), int(width)


def _numbers(rows: Any, name: str) -> Any:
    try:
        values = np.array(rows[name].to_pylist(), np.float32).reshape(len(rows), -1)
    except ValueError:
        raise ValueError(f"its {name} must be as many numbers in every row") from None
    if not (is_finite := np.isfinite(values).all(axis=1)).all():
        raise ValueError(f"its {name} is not finite in frame {is_finite.argmin():,}")
    return values


def _picture(cell: Any) -> Any:
    if not cell or not cell.get("bytes"):
        raise ValueError("a row holds no image")
    picture = Image.open(io.BytesIO(cell["bytes"]), formats=("PNG", "JPEG", "WEBP"))
    if picture.mode.startswith(("I", "F")):
        raise ValueError("its pictures have over 8 bits, as depth maps do; name the others in data.cameras")
    return np.array(picture.convert("RGB"))


def _decoded(path: Path, start: float, end: float, fps: float) -> Iterator[Any]:
    import av

    # As a file object and as MP4, so that it cannot be a playlist that names other files or hosts.
    with path.open("rb") as file, av.open(file, format="mp4") as container:
        stream, slack = container.streams.video[0], 0.5 / fps
        if start:
            container.seek(int((start + slack / 2) / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            if frame.time > end - slack:
                break
            if frame.time > start - slack:
                yield frame
