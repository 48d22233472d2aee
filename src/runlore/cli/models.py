"""`runlore evaluate` and `runlore act`: what to do with a saved model."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import click

from runlore.cli.shared import show
from runlore.cli.train import TRAINING_MODULES, say
from runlore.errors import RunloreError
from runlore.extras import require

_FOR_ROBOTS = ("environment", "episodes", "blank_cameras", "video")
_file = click.Path(dir_okay=False, path_type=Path)
_folder = click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.command(short_help="Score a saved model on held-out data.")
@_folder
@click.option("--data", multiple=True, metavar="PATH", help="Score on this, not on what the run held out.")
@click.option("--format", type=click.Choice(["json"]), expose_value=False, help="Give errors as JSON too.")
@click.option("--rows", type=click.IntRange(min=1), help="The most rows to score.")
@click.option(
    "--config",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The run's settings, whose reward code is then trusted.  [default: DIR/runlore.yaml, untrusted]",
)
@click.option("--set", "settings", multiple=True, metavar="SECTION.KEY=VALUE", help="Change one setting.")
@click.option("--sheet", type=_file, help="Screens: where the hits and misses are drawn.  [default: in DIR]")
@click.option("--environment", metavar="ID", help="Robots: a Gymnasium id, to score success in closed loop.")
@click.option("--episodes", type=click.IntRange(min=1), help="Robots: how many to try, or the most to read.")
@click.option(
    "--blank-cameras", is_flag=True, help="Robots: show black pictures, to see what the cameras give."
)
@click.option("--video", type=_file, help="Robots: where the real and imagined frames go.  [default: in DIR]")
def evaluate(folder: Path, data: tuple[str, ...], **asked: Any) -> None:
    """Score the model in DIR, and print the result as JSON.

    That is its loss on text or chats, a policy's reward, the share of clicks inside their box on screens,
    or a robot's success.

    \b
    Examples:
      runlore evaluate out
      runlore evaluate out --data screenspot_web.json
      runlore evaluate robot --data other-lerobot-set --episodes 10
    """
    is_robot = _is_world_action(folder)
    own = {name: value for name, value in asked.items() if (name in _FOR_ROBOTS) == is_robot}
    if stray := [name for name, value in asked.items() if value and name not in own]:
        flag = "set" if stray[0] == "settings" else stray[0].replace("_", "-")
        raise RunloreError(f"--{flag} is {'not' if is_robot else 'only'} for a world-action model")
    require("evaluating", "robot" if is_robot else "train", *TRAINING_MODULES)
    from runlore.report import strict_json

    scorer = import_module("runlore.train.world_action.evaluation" if is_robot else "runlore.train.scoring")
    show(json.dumps(strict_json(scorer.evaluate(folder, say, data=data, **own)), indent=2))


@click.command(short_help="Serve a world-action model to a robot's client.")
@_folder
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks a free one."
)
def act(folder: Path, port: int) -> None:
    """Serve the model in DIR on loopback, in openpi's protocol, and print its address.

    Each observation is answered with a chunk of actions. A new connection is a new episode.

    \b
    Example:
      runlore act out --port 8000
    """
    if not _is_world_action(folder):
        raise RunloreError(f"{folder} holds no saved world-action model")
    require("serving a policy", "robot", *TRAINING_MODULES, "msgpack", "websockets")
    from runlore.train.world_action import Policy
    from runlore.train.world_action.server import serve_policy

    serve_policy(Policy.from_pretrained(folder.absolute()).model, port, show)


def _is_world_action(folder: Path) -> bool:
    """Before the slow imports."""
    if (folder / "adapter_config.json").is_file():
        return False
    try:
        return b'"runlore_world_action"' in (folder / "config.json").read_bytes()
    except OSError:
        raise RunloreError(f"{folder} holds no saved model: it has no config.json") from None
