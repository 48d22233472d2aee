"""Writes episodes as a LeRobot data set of version 3.0."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import av
import numpy as np
import pandas

from runlore.train.world_action.episodes import ACTION, STATE, TASK

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_FIRST = {"chunk_index": 0, "file_index": 0}
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")


class Film:
    """An MP4 file, a frame at a time."""

    def __init__(self, path: Path, fps: float, like: Any, pixels: str = "yuv420p") -> None:
        self._container = av.open(str(path), "w", format="mp4")
        # With a key frame every few, since training and LeRobot both seek.
        self._stream = self._container.add_stream("libx264", round(fps), {"crf": "10", "g": "4"})
        self._stream.height, self._stream.width = like.shape[:2]
        self._stream.pix_fmt = pixels

    def add(self, frame: Any) -> None:
        self._container.mux(self._stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))

    def close(self) -> None:
        self._container.mux(self._stream.encode())
        self._container.close()


def record(folder: Path, episodes: Iterable[Sequence[Mapping[str, Any]]], fps: int, robot: str) -> None:
    """Each step of an episode is an observation with LeRobot's keys, and its action."""
    rows, entries, tasks = list[dict[str, Any]](), list[dict[str, Any]](), dict[str, int]()
    films, shapes, colours = dict[str, Film](), dict[str, Any](), dict[str, list[Any]]()
    with ExitStack() as stack:
        for episode, steps in enumerate(episodes):
            start = len(rows)
            for frame, step in enumerate(steps):
                counts = (frame, episode, len(rows), tasks.setdefault(step[TASK], len(tasks)))
                numbers = {name: np.asarray(step[name], np.float32) for name in (STATE, ACTION)}
                rows.append(
                    numbers
                    | {"timestamp": np.float32(frame / fps)}
                    | dict(zip(_COUNTERS, counts, strict=True))
                )
                for camera in step.keys() - {STATE, ACTION, TASK}:
                    if camera not in films:
                        shapes[camera], path = step[camera].shape, _first(folder, f"videos/{camera}", "mp4")
                        films[camera] = Film(path, fps, step[camera], "yuv444p")
                        stack.callback(films[camera].close)
                    films[camera].add(step[camera])
                    colours.setdefault(camera, []).extend([step[camera][::8, ::8] / 255] * (frame == 0))
            entry = {
                "episode_index": episode,
                "tasks": sorted({s[TASK] for s in steps}),
                "length": len(steps),
            }
            entry |= {"dataset_from_index": start, "dataset_to_index": len(rows)}
            for prefix in ("data", "meta/episodes", *(f"videos/{camera}" for camera in films)):
                entry |= {f"{prefix}/{name}": value for name, value in _FIRST.items()}
            for camera in films:
                entry[f"videos/{camera}/from_timestamp"] = start / fps
                entry[f"videos/{camera}/to_timestamp"] = len(rows) / fps
            entries.append(entry)
    table = pandas.DataFrame(rows)
    table.to_parquet(_first(folder, "data", "parquet"))
    pandas.DataFrame(entries).to_parquet(_first(folder, "meta/episodes", "parquet"))
    pandas.DataFrame({"task_index": tasks.values()}, index=list(tasks)).to_parquet(
        folder / "meta/tasks.parquet"
    )
    stats = {name: _stats(np.stack(table[name]).reshape(len(table), -1)) for name in table}
    stats |= {name: _stats(np.reshape(seen, (-1, 3, 1, 1))) for name, seen in colours.items()}
    features = {
        name: {"dtype": np.asarray(value).dtype.name, "shape": [np.size(value)], "names": None}
        for name, value in rows[0].items()
    } | {
        name: {"dtype": "video", "shape": shapes[name], "names": ["height", "width", "channels"]}
        for name in sorted(films)
    }
    info = {
        "codebase_version": "v3.0",
        "robot_type": robot,
        "fps": fps,
        "total_episodes": len(entries),
        "total_frames": len(rows),
        "total_tasks": len(tasks),
        "splits": {"train": f"0:{len(entries)}"},
        "chunks_size": 1000,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "data_path": f"data/{_FILE}.parquet",
        "video_path": f"videos/{{video_key}}/{_FILE}.mp4",
        "features": features,
    }
    # The info comes last: its presence says that the rest is there.
    for name, content in (("stats", stats), ("info", info)):
        (folder / "meta" / f"{name}.json").write_text(json.dumps(content, indent=2))


def _first(folder: Path, part: str, suffix: str) -> Path:
    path = folder / part / f"{_FILE.format(**_FIRST)}.{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _stats(values: Any) -> dict[str, Any]:
    found = {name: getattr(values, name)(axis=0).tolist() for name in ("min", "max", "mean", "std")}
    return found | {"count": [len(values)]}
