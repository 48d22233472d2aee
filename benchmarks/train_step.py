"""The cost of a step of `runlore train`, beside a bare Trainer or TRL script that does the same work.

    python benchmarks/train_step.py

The two take turns on a tiny preset, whose steps are so cheap that any overhead shows. The figure is each
side's fastest `train_runtime`, which leaves out loading and tokenising.
"""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from typing import Any

from runlore.cli import main
from runlore.train.builtin import digit_lists, python_help
from runlore.train.settings.presets import TINY

STEPS, ROUNDS = 100, 7


def with_runlore(kind: str, folder: Path) -> float:
    settings = [
        f"recipe.max_steps={STEPS}",
        f"recipe.save_steps={STEPS}",
        "recipe.logging_steps=10",
        "data.held_out=0",
    ]
    flags = [part for setting in [*settings, "trainer.use_cpu=true"] for part in ("--set", setting)]
    main(
        ["train", kind, "--preset", "tiny", "--output-dir", str(folder), "--overwrite", *flags],
        standalone_mode=False,
    )
    return float(json.loads((folder / "trainer_state.json").read_text())["log_history"][-1]["train_runtime"])


def bare(kind: str, folder: Path) -> float:
    """With the tokenizer and architecture that runlore left in `folder`."""
    from datasets import Dataset
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
    from trl import SFTConfig, SFTTrainer

    tokenizer, recipe = AutoTokenizer.from_pretrained(folder), dict(TINY[kind]["recipe"])
    model, length = (
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)),
        recipe.pop("max_length"),
    )
    arguments: dict[str, Any] = recipe | {"max_steps": STEPS, "save_steps": STEPS, "logging_steps": 10}
    arguments |= {"output_dir": folder / "bare", "lr_scheduler_type": "cosine", "optim": "adamw_torch"}
    arguments |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
    if kind == "pretrain":
        ids = [
            token for row in python_help() for token in tokenizer.encode(row["text"] + tokenizer.eos_token)
        ]
        blocks = [ids[start : start + length] for start in range(0, len(ids) - length, length)]
        data = Dataset.from_dict({"input_ids": blocks, "labels": blocks})
        trainer = Trainer(
            model, TrainingArguments(**arguments), train_dataset=data, processing_class=tokenizer
        )
    else:
        chats = [
            {
                "prompt": [{"role": "user", "content": row["instruction"]}],
                "completion": [{"role": "assistant", "content": row["output"]}],
            }
            for row in digit_lists()
        ]
        data = Dataset.from_list(chats[: STEPS * recipe["per_device_train_batch_size"]])
        trainer = SFTTrainer(
            model, SFTConfig(**arguments, max_length=length), train_dataset=data, processing_class=tokenizer
        )
    return float(trainer.train().metrics["train_runtime"])


if __name__ == "__main__":
    print("| Kind | runlore | Bare script | Ratio |\n|---|---|---|---|")
    for kind in ("pretrain", "sft"):
        quiet = io.StringIO()
        with (
            tempfile.TemporaryDirectory() as name,
            contextlib.redirect_stdout(quiet),
            contextlib.redirect_stderr(quiet),
        ):
            rounds = [(with_runlore(kind, Path(name)), bare(kind, Path(name))) for _ in range(ROUNDS)]
        ours, theirs = (1000 * min(side) / STEPS for side in zip(*rounds, strict=True))
        print(f"| `{kind}` | {ours:.1f} ms | {theirs:.1f} ms | {ours / theirs:.2f} |")
