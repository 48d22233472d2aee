"""A world-action model learnt from recorded episodes, and tried in closed loop."""

from collections.abc import Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import TrainingArguments

from runlore.errors import RunloreError
from runlore.train.arguments import on_cpu, training_arguments
from runlore.train.job import Job, Launch
from runlore.train.settings.kinds import Episodes, WorldActionRun
from runlore.train.world_action import instructions, metaworld, sources
from runlore.train.world_action.acting import load_model
from runlore.train.world_action.autoencoder import features_of
from runlore.train.world_action.episodes import STATE, Scales, Windows
from runlore.train.world_action.evaluation import FILMED_EPISODES, VIDEO_FILE, errors_on
from runlore.train.world_action.latents import LatentWindows, images_of
from runlore.train.world_action.lerobot import DataSet
from runlore.train.world_action.model import FORMAT_VERSION, WorldActionConfig, WorldActionModel
from runlore.train.world_action.simulation import opened, successes, unseen_seeds
from runlore.train.world_action.sizing import seen_at
from runlore.train.world_action.sources import Takes
from runlore.train.world_action.trainers import IMAGINED_WINDOWS, LatentTrainer, PixelTrainer
from runlore.words import count, listing, percent

_OF_LATENTS = {"autoencoder", "text_encoder", "latent_size"}
# The autoencoder is fitted to about so many frames of each of so many episodes.
_FITTED_EPISODES, _FITTED_FRAMES = 100, 16


def build(config: WorldActionRun, launch: Launch) -> Job:
    folder = launch.output
    if config.data.builtin == "metaworld" and not launch.checkpoint:
        from runlore.train.world_action.recorder import record

        folder, tries = launch.scratch, config.data.recorded_episodes
        with opened(metaworld.ENVIRONMENT) as world:
            world.reset(seed=0)
        episodes = tqdm(metaworld.expert_episodes(tries), "Recording the experts", tries, disable=None)
        record(folder / sources.RECORDED, episodes, metaworld.FPS, "sawyer")
    sets = sources.named_sets(config.data, folder)
    return _on_latents(config, launch, sets) if sets else _on_pixels(config, launch)


def _trainer(
    kind: Any, config: WorldActionRun, launch: Launch, model: Any, windows: Any, held: Any, score: str
) -> Any:
    if not held:
        later = " `runlore evaluate` can still run the environment." * bool(config.data.environment)
        launch.say(f"There are too few episodes to hold any out, so there is no evaluation.{later}")
    model.freeze_what_is_unused()
    scores = ("loss", score, *["success_rate"] * bool(config.data.environment)) if held else ()
    args = training_arguments(
        TrainingArguments, config, launch, rows=len(windows), scores=scores, prediction_loss_only=True
    )
    datasets = {"train_dataset": windows, "eval_dataset": held or None}
    return kind(recipe=config.recipe, data=config.data, model=model, args=args, **datasets)


def _on_latents(config: WorldActionRun, launch: Launch, sets: list[DataSet]) -> Job:
    training, held_out = sources.parted(config.data, sets)
    scales, tasks = Scales(), dict[str, None]()
    for takes in (training, held_out):
        for take in takes:
            widths = {"states": take.states.shape[1], "actions": take.actions.shape[1]}
            if scales.widths and widths != scales.widths:
                raise RunloreError(f"{take.name}: its states or actions have another size than the first's")
            if takes is training:
                scales.add(take.states, take.actions)
                tasks |= dict.fromkeys(take.tasks)
    launch.say(
        f"{count(len(training), 'episode')} to train on and {len(held_out):,} held out, of "
        f"{count(len(tasks), 'task')}."
        + f" Left out: {listing(sets[0].left_out, 9)}."
        * bool(sets[0].left_out)
    )
    model = _latent_model(config, launch, sets[0], training, scales.to_dict(), list(tasks))
    if not model.config.state_mean:
        launch.say(f"The data has no {STATE}, so the model goes by its cameras alone.")
    model.config.fps, model.config.data_frames = sets[0].fps, sum(one.frame_count for one in sets)
    windows, held = (
        LatentWindows(tqdm(takes, "Encoding episodes", leave=False, disable=None), model)
        for takes in (training, held_out)
    )
    trainer = _trainer(LatentTrainer, config, launch, model, windows, held, "action_mse")
    launch.say(_described(model, trainer.args))
    filmed, environment = Takes((held_out or training).places[:FILMED_EPISODES]), config.data.environment
    return Job(
        trainer,
        "success_rate" if environment else "action_mse",
        bool(environment),
        windows.digest + held.digest + sha256(repr([one.file_sizes for one in sets]).encode()).hexdigest(),
        also=("action_mse",) * bool(environment),
        save_more=partial(_film, model, filmed) if model.config.video_loss_weight else None,
    )


def _film(model: Any, takes: Takes, folder: Path) -> None:
    errors_on(takes, model, folder / VIDEO_FILE)


def _latent_model(
    config: WorldActionRun, launch: Launch, data_set: DataSet, training: Takes, scales: Any, tasks: list[str]
) -> Any:
    settings, device = config.model, "cpu" if on_cpu(config) else torch.accelerator.current_accelerator()
    # A checkpoint has the autoencoder that its weights were trained on.
    if saved := str(launch.checkpoint.absolute()) if launch.checkpoint else settings.name:
        model = _saved_model(saved, scales)
        if {*(model.config.cameras or ())} != {*data_set.cameras}:
            its = listing(list(model.config.cameras or ["one of .npz episodes"]), 9)
            raise RunloreError(f"model.name: its cameras are {its}, not {listing(data_set.cameras, 9)}")
        if unknown := [w for w in instructions.vocabulary(tasks) if w not in (model.config.words or [w])]:
            launch.say(f"The model has never seen the words {listing(unknown, 9)}, and passes over them.")
        if model.config.fps != data_set.fps:
            launch.say(f"The model learnt at {model.config.fps:g} frames a second, not {data_set.fps:g}.")
        model.config.update(settings.model_dump(include={"video_loss_weight", "sampling_steps"}))
        return model.to(device)
    channels, cell = features_of(settings.autoencoder, settings.patch_size)
    encoder, sizes = settings.text_encoder, (settings.image_size, settings.patch_size)
    own = {
        "cameras": {name: seen_at(shape, *sizes) for name, shape in data_set.shapes.items()},
        "latent_size": min(settings.latent_size, channels * cell**2),
        "words": [] if encoder else instructions.vocabulary(tasks),
        "text_size": len(instructions.meaning(encoder, tasks[0])) if encoder else 0,
    }
    model = WorldActionModel(
        WorldActionConfig(
            **settings.model_dump(exclude={"name"}) | own | scales,
            format_version=FORMAT_VERSION,
            channels=channels,
            cell_size=cell,
        )
    ).to(device)
    some = Takes(training.places[:: -(-len(training) // _FITTED_EPISODES)])
    kept = model.autoencoder.fit(
        images
        for take in some
        for images in images_of(take, model.config, -(-len(take.actions) // _FITTED_FRAMES))
    )
    launch.say(f"The autoencoder keeps {percent(kept)} of what varies in a frame.")
    return model


def _described(model: Any, args: Any) -> str:
    config = model.config
    cameras = listing([f"{name} at {height}x{width}" for name, (height, width) in config.views.items()], 9)
    length = f"{args.max_steps:,} steps" if args.max_steps > 0 else f"{args.num_train_epochs:g} epochs"
    return (
        f"It sees {cameras}, as {config.places} tokens of {config.latent_size} numbers, and gives "
        f"{config.actions_per_block} actions at a time. {count(config.num_hidden_layers, 'layer')} of width "
        f"{config.hidden_size} ({model.num_parameters():,} weights) train for {length} of "
        f"{args.per_device_train_batch_size}, at a learning rate of {args.learning_rate:g}."
    )


def _on_pixels(config: WorldActionRun, launch: Launch) -> Job:
    data, settings = config.data, config.model
    if settings.autoencoder or settings.text_encoder or data.cameras:
        raise RunloreError("model.autoencoder, model.text_encoder and data.cameras are for LeRobot data sets")
    recording, training, held_out = sources.npz_episodes(data)
    if not settings.name:
        sizes = settings.model_dump(exclude={"name", *_OF_LATENTS})
        model = WorldActionModel(WorldActionConfig(**sizes, **recording.scales))
    elif (model := _saved_model(settings.name, recording.scales)).config.cameras:
        raise RunloreError("model.name: it is a model of LeRobot data, and these are .npz episodes")
    windows, held = (Windows(recording, episodes, model.config) for episodes in (training, held_out))
    is_simulated = bool(data.environment and held_out)
    baselines = {"random_success_rate": _random_success_rate(data, model.config)} if is_simulated else {}
    trainer = _trainer(PixelTrainer, config, launch, model, windows, held, "frame_mse")
    if not held_out:
        return Job(trainer, "loss", False, recording.digest)
    with torch.random.fork_rng(devices=[]):
        first, real, _ = trainer.imagined_frames(IMAGINED_WINDOWS)
    baselines["repeated_frame_mse"] = float(((first - real) ** 2).mean())
    return Job(
        trainer,
        "success_rate" if is_simulated else "loss",
        is_simulated,
        recording.digest,
        baselines,
        also=("frame_mse",),
        save_more=trainer.save_picture,
    )


def _saved_model(name: str, scales: Mapping[str, list[float]]) -> Any:
    model = load_model(name, "model.name")
    if any(len(values) != len(getattr(model.config, key)) for key, values in scales.items()):
        raise RunloreError("model.name: its states or actions have another size than the episodes'")
    return model


def _random_success_rate(data: Episodes, config: Any) -> float:
    """Also shows, before training, that the environment fits the episodes."""
    assert data.environment is not None
    keys = data.frame_key, data.state_key
    with opened(data.environment) as world:
        seen, actions = world.reset(seed=0)[0], world.action_space.shape
    if not isinstance(seen, dict) or not seen.keys() >= set(keys):
        raise RunloreError(
            f"data.environment: its observation must be a dict with {data.frame_key!r} and {data.state_key!r}"
        )
    if (seen[data.state_key].shape, actions) != ((len(config.state_mean),), (len(config.action_mean),)):
        raise RunloreError("data.environment: its states or actions have another size than the episodes'")
    won = successes(data.environment, unseen_seeds(data.test_episodes), keys, None)
    return sum(won) / len(won)
