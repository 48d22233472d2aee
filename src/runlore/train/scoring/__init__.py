"""`runlore evaluate` for the kinds that train a language model."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from runlore.errors import RunloreError
from runlore.train import output
from runlore.train.arguments import on_cpu
from runlore.train.job import Launch
from runlore.train.rl.layouts import is_screen
from runlore.train.rl.screens import Screen
from runlore.train.scoring import clicks, likelihood, rewards
from runlore.train.scoring.subject import Subject
from runlore.train.settings import Request, Say, resolve
from runlore.train.settings.layers import read_layer
from runlore.train.sources import Source, data_files, sources

_CHAT_FIELDS = {"messages", "conversations", "instruction", "prompt"}


def evaluate(
    folder: Path,
    say: Say,
    *,
    data: Sequence[str],
    config: Path | None,
    settings: Sequence[str],
    rows: int | None,
    sheet: Path | None,
) -> dict[str, Any]:
    if sheet and not sheet.parent.is_dir():
        raise RunloreError(f"--sheet: there is no folder {sheet.parent}")
    if any(folder.glob("*model*.bin")) and not any(folder.glob("*.safetensors")):
        raise RunloreError(f"the weights in {folder} are pickled, and runlore reads only safetensors")
    run = _settings(folder, data, config, settings, say)
    PartialState(cpu=on_cpu(run))
    torch.manual_seed(run.recipe.seed)
    with redirect_stdout(sys.stderr), torch.no_grad():
        examples = _examples(run, data, rows, say)
        if len(examples) == rows:
            say(f"Only the first {rows:,} rows are scored.")
        subject = Subject(run, Launch(folder, None, say, folder), examples)
        if isinstance(examples[0][1], Screen):
            # The run's own sheet is not replaced by one of something else.
            result = clicks.score(subject, sheet or folder / f"{'other-' * bool(data)}clicks.png")
        else:
            scorers = {"pretrain": likelihood.of_text, "sft": likelihood.of_answers}
            result = scorers.get(run.kind, rewards.score)(subject)
    return {"schema_version": 1, **result}


def _settings(folder: Path, data: Sequence[str], config: Path | None, asked: Sequence[str], say: Say) -> Any:
    path = config or output.run_folder(folder) / output.CONFIG_FILE
    if not (config or path.is_file()):
        if not data:
            raise RunloreError(f"{folder} has no {output.CONFIG_FILE} that names its data; pass --data")
        return resolve(Request(_kind_of(data), model=str(folder.absolute()), data=data, settings=asked), say)
    kind = read_layer(path).get("kind")
    if kind not in ("pretrain", "sft", "ppo", "grpo"):
        raise RunloreError(f"{path}: its kind should be pretrain, sft, ppo or grpo, to score this model")
    # How the run's own boxes were written says nothing of other data.
    fresh = ["data.box_format=null"] if data and kind in ("sft", "grpo") and not config else []
    run: Any = resolve(Request(kind, config=path, settings=[*fresh, *asked]), say)
    if not config and run.code() and not any(setting.startswith("reward.functions=") for setting in asked):
        # Nothing that a run's folder names is ever imported unasked.
        raise RunloreError(f"the run uses the code {run.code()[0]}; if you trust it, add --config {path}")
    saved = {"name": str(folder.absolute()), "tokenizer": None, "from_scratch": False, "lora": None}
    return run.model_copy(update={"model": run.model.model_copy(update=saved)})


def _kind_of(data: Sequence[str]) -> str:
    """For a stranger's model, the kind of training that takes such rows."""
    row = next(iter(Source(data_files(data, "--data"))), ("", None))[1]
    if is_screen(row):
        return "grpo"
    return "sft" if isinstance(row, dict) and row.keys() & _CHAT_FIELDS else "pretrain"


def _examples(run: Any, data: Sequence[str], most: int | None, say: Say) -> list[tuple[str, Any]]:
    kind, text_field = (
        import_module(f"runlore.train.kinds.{run.kind}"),
        getattr(run.data, "text_field", "text"),
    )
    if data:
        whole = run.model_copy(update={"data": run.data.model_copy(update={"held_out": 0})})
        source = Source(data_files(data, "--data"), text_field=text_field)
        return list(islice(kind.read(whole, source, None, say).training(), most))
    if not (held_out := kind.read(run, *sources(run.data, text_field), say).held_out):
        raise RunloreError("the run held no rows out; pass --data")
    return list(held_out[:most])
