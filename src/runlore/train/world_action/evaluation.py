"""Scores a saved world-action model: in a simulator, or on recorded episodes."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runlore.errors import RunloreError
from runlore.extras import require
from runlore.files import replacing
from runlore.stats import share_interval
from runlore.train import output
from runlore.train.settings import Say, stored
from runlore.train.settings.kinds import Episodes, WorldActionRun
from runlore.train.world_action import sources
from runlore.train.world_action.acting import Policy
from runlore.train.world_action.episodes import ONLY_CAMERA, STATE, TASK, Take, as_images, as_pixels, as_take
from runlore.train.world_action.simulation import trials, unseen_seeds

VIDEO_FILE = "imagined.mp4"
FILMED_EPISODES = 4
_FILM_FPS, _FILM_WIDTH = 4, 640


def evaluate(
    folder: Path,
    say: Say,
    *,
    data: Sequence[str],
    environment: str | None,
    episodes: int | None,
    blank_cameras: bool,
    video: Path | None,
) -> dict[str, Any]:
    if video and not video.parent.is_dir():
        raise RunloreError(f"--video: there is no folder {video.parent}")
    require("evaluating a world-action model", "robot", "av")
    policy, settings = Policy.from_pretrained(folder.absolute()), _settings(folder)
    own = settings.data if settings else None
    if own and not (environment or data):
        if settings and settings.code():
            # Nothing that a run's folder names is ever imported unasked.
            raise RunloreError(
                f"the run uses the code {own.environment}; if you trust it, pass --environment"
            )
        environment = own.environment
    if not (data or own or environment):
        raise RunloreError(
            f"{folder} has no {output.CONFIG_FILE} that names its data; pass --data or --environment"
        )
    torch.manual_seed(0)
    result: dict[str, Any] = {}
    try:
        if takes := _takes(folder, own, data, policy.model.config):
            # The run's own video is not replaced by one of something else.
            video = video or folder / f"{'blank-' * blank_cameras}{'other-' * bool(data)}{VIDEO_FILE}"
            result = errors_on(islice(takes, episodes), policy.model, video, blank_cameras)
    except RunloreError as error:
        if data or not environment:
            raise
        say(f"The held-out episodes are left out: {error}")
    if environment:
        count = episodes or (own or Episodes(builtin="reach")).test_episodes
        result |= {"held_out_episodes": result.pop("count", 0)}
        result |= _success(environment, count, policy, blank_cameras, own)
    first = {name: result[name] for name in ("metric", "value", "count")}
    return {"schema_version": 1, **first, **result}


def _settings(folder: Path) -> WorldActionRun | None:
    path = output.run_folder(folder) / output.CONFIG_FILE
    config = stored(path, "world-action") if path.is_file() else None
    return config if isinstance(config, WorldActionRun) else None


def _takes(folder: Path, own: Episodes | None, names: Sequence[str], config: Any) -> Iterable[Take] | None:
    """All of the data that is named, or else what the run held out."""
    data = Episodes(train=list(names), held_out=0, cameras=list(config.cameras or ())) if names else own
    if data is None:
        return None
    if bool(sets := sources.named_sets(data, output.run_folder(folder))) != bool(config.cameras):
        raise RunloreError(f"this model takes {'a LeRobot data set' if config.cameras else '.npz episodes'}")
    if sets:
        if (fps := sets[0].fps) != config.fps:
            raise RunloreError(
                f"the model learnt at {config.fps:g} frames a second, and the data has {fps:g}"
            )
        if not names and config.data_frames not in (0, sum(one.frame_count for one in sets)):
            raise RunloreError(
                "its data has changed, so what it held out is unknown; name others with --data"
            )
        chosen = sources.parted(data, sets)[not names]
        takes, count = iter(chosen), len(chosen)
    else:
        recording, *parts = sources.npz_episodes(data)
        count = len(places := parts[not names])
        takes = (as_take(f"episode {place}", recording.loaders[place]()) for place in places)
    if not count:
        raise RunloreError("the run held no episodes out; name others with --data")
    return takes


def _success(
    environment: str, count: int, policy: Policy, is_blind: bool, own: Episodes | None
) -> dict[str, Any]:
    def see(seen: Any) -> Any:
        if own and not policy.model.config.cameras:
            seen = (
                {ONLY_CAMERA: seen[own.frame_key], STATE: seen[own.state_key]}
                if own.frame_key in seen
                else seen
            )
        return ChainMap(_blank(policy.model.config), seen) if is_blind else seen

    done = list(trials(environment, unseen_seeds(count), policy, see))
    won, by_task = sum(trial.won for trial in done), dict[str, list[bool]]()
    for trial in done:
        by_task.setdefault(trial.task, []).append(trial.won)
    low, high = share_interval(won, count)
    return {
        "metric": "success_rate",
        "value": won / count,
        "count": count,
        "low": low,
        "high": high,
        "by_task": {
            task: {"value": sum(own) / len(own), "count": len(own)} for task, own in by_task.items() if task
        },
        "seconds_per_action": sum(trial.seconds for trial in done) / sum(trial.steps for trial in done),
    }


def _blank(config: Any) -> dict[str, Any]:
    return {camera: np.zeros((*size, 3), np.uint8) for camera, size in config.views.items()}


def errors_on(takes: Iterable[Take], model: Any, video: Path, is_blind: bool = False) -> dict[str, Any]:
    """At each chunk's start the model sees what was recorded, and its plan is set against what followed.

    Actions are in units of their spread in training, so that always giving the mean scores about 1.
    """
    from runlore.train.world_action.recorder import Film

    sums, counts, film, episodes = dict[str, float](), dict[str, int](), None, 0
    with ExitStack() as stack:
        for episodes, take in enumerate(takes, 1):
            for errors, picture in _compared(take, model, is_blind):
                for name, values in errors.items():
                    sums[name] = sums.get(name, 0) + float(np.square(values, dtype=float).sum())
                    counts[name] = counts.get(name, 0) + values.size
                if picture is not None and episodes <= FILMED_EPISODES:
                    zoom = 2 * max(1, _FILM_WIDTH // (2 * picture.shape[1]))
                    picture = picture.repeat(zoom, 0).repeat(zoom, 1)
                    if not film:
                        film = Film(stack.enter_context(replacing(video)), _FILM_FPS, picture)
                        stack.callback(film.close)
                    film.add(picture)
    means = {name: total / counts[name] for name, total in sums.items()}
    head = {"metric": "action_mse", "value": means["action_mse"], "count": episodes}
    return head | means | {"video": str(video) if film else None}


def _compared(take: Take, model: Any, is_blind: bool) -> Iterator[tuple[dict[str, Any], Any]]:
    """Errors, and pictures with a row for each camera: the real frame, and to its right the imagined."""
    config, policy = model.config, Policy(model, refuses_strange_tasks=False)
    apart, last = config.actions_per_block // config.frames_per_block, dict[str, Any]()
    imagined = dict[str, Any]()
    if take.actions.shape[1] != len(config.action_mean):
        raise RunloreError(f"{take.name}: its actions have another size than the model's")
    for step, frames in enumerate(zip(*map(take.frames, config.views), strict=True)):
        seen = dict(zip(config.views, frames, strict=True))
        ahead = (step - 1) % config.actions_per_block // apart
        if step % apart == 0 and config.video_loss_weight:
            real = {
                name: as_pixels(as_images(seen[name][None], size))[0] for name, size in config.views.items()
            }
            if imagined:
                rows = [np.hstack([real[name], imagined[name][ahead]]) for name in real]
                width = max(row.shape[1] for row in rows)
                picture = np.vstack(
                    [np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0))) for row in rows]
                )
                guesses = {
                    "frame_mse": {n: own[ahead] for n, own in imagined.items()},
                    "repeated_frame_mse": last,
                }
                yield {key: _difference(guess, real) for key, guess in guesses.items()}, picture
        observation = {
            **(_blank(config) if is_blind else seen),
            STATE: take.states[step],
            TASK: take.tasks[step],
        }
        try:
            action = policy.act(observation)
        except RunloreError as error:
            raise RunloreError(f"{take.name}: {error}") from None
        if step % config.actions_per_block == 0 and config.video_loss_weight:
            imagined, last = policy.imagined(), real
        yield {"action_mse": (action - take.actions[step]) / config.action_spread}, None


def _difference(guess: dict[str, Any], real: dict[str, Any]) -> Any:
    return np.concatenate([(guess[name] / 255 - real[name] / 255).ravel() for name in real])
