"""Runs `runlore train` at the smallest size that is still real."""

import json
from pathlib import Path

from click.testing import CliRunner

from runlore.cli import main

SMALL = {
    "model.hidden_size": 16,
    "model.num_hidden_layers": 1,
    "model.num_attention_heads": 2,
    "model.vocab_size": 300,
    "recipe.max_steps": 12,
    "recipe.warmup_steps": 3,
    "recipe.learning_rate": 0.01,
    "recipe.per_device_train_batch_size": 4,
    "recipe.max_length": 48,
    "trainer.use_cpu": True,
}
RECIPE = {name: value for name, value in SMALL.items() if not name.startswith("model.")}
POLICY = RECIPE | {"recipe.per_device_train_batch_size": 16, "recipe.max_completion_length": 4}
WORLD = {
    name: value for name, value in SMALL.items() if name not in ("model.vocab_size", "recipe.max_length")
} | {
    "model.image_size": 8,
    "model.patch_size": 4,
    "data.environment": "runlore/Reach-v0",
    "data.test_episodes": 3,
}
TEXT = "\n\n".join(f"Line {n} of the text says that {n} and {n} make {2 * n}." for n in range(120))
CHATS = [{"instruction": f"Double {n}", "output": str(2 * n)} for n in range(60)]


def flags(settings):
    return [part for name, value in settings.items() for part in ("--set", f"{name}={json.dumps(value)}")]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def train(kind, folder, *arguments, settings=None, status=0):
    command = ["train", kind, "--output-dir", str(folder), *flags(settings or {}), *map(str, arguments)]
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def evaluate(folder, *arguments, status=0):
    """What it prints, or its error."""
    result = CliRunner().invoke(main, ["evaluate", str(folder), *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return said(result) if status else json.loads(result.stdout)


def said(result):
    return " ".join(result.stderr.split())


def held_out(folder):
    return json.loads((folder / "heldout.json").read_text())


def rows(folder, key="loss"):
    history = json.loads(Path(folder, "trainer_state.json").read_text())["log_history"]
    return {row["step"]: row[key] for row in history if key in row}
