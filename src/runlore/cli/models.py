"""`runlore evaluate` and `runlore act`: what to do with a saved model."""

import json
from pathlib import Path
from typing import Any

import click

from runlore.cli.shared import show
from runlore.cli.train import TRAINING_MODULES, say
from runlore.errors import RunloreError
from runlore.extras import require

_folder = click.argument(
    "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
)


@click.command(short_help="Score a saved world-action model.")
@_folder
@click.option("--data", multiple=True, metavar="PATH", help="Score on these episodes, not the run's own.")
@click.option("--environment", metavar="ID", help="A Gymnasium id, to score success in closed loop.")
@click.option("--episodes", type=click.IntRange(min=1), help="How many to try, or the most to read.")
@click.option("--blank-cameras", is_flag=True, help="Show it black pictures, to see what it gets from them.")
@click.option(
    "--video",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where the real and imagined frames go.  [default: in DIR]",
)
def evaluate(folder: Path, **asked: Any) -> None:
    """Score the world-action model in DIR, and print the result as JSON.

    With a simulator that is its success in closed loop; else its error on the episodes that the run held out.

    \b
    Examples:
      runlore evaluate out
      runlore evaluate out --data other-lerobot-set --episodes 10
    """
    _check_folder(folder)
    require("evaluating", "robot", *TRAINING_MODULES)
    from runlore.report import strict_json
    from runlore.train.world_action import evaluation

    show(json.dumps(strict_json(evaluation.evaluate(folder, say, **asked)), indent=2))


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
    _check_folder(folder)
    require("serving a policy", "robot", *TRAINING_MODULES, "msgpack", "websockets")
    from runlore.train.world_action import Policy
    from runlore.train.world_action.server import serve_policy

    serve_policy(Policy.from_pretrained(folder.absolute()).model, port, show)


def _check_folder(folder: Path) -> None:
    """Before the slow imports."""
    if not (folder / "config.json").is_file():
        raise RunloreError(f"{folder} holds no saved world-action model: it has no config.json")
