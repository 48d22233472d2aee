"""Train the two runs whose logs ship as examples. Needs torch, transformers and accelerate.

A small byte-level Llama learns the text of Python's own help topics, on a CPU, in a few minutes.
`healthy` sees most of that text twice. `overfit` has a planted fault: a sliver of it, thirty times.
"""

import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

EXAMPLES = Path(__file__).parents[1] / "src" / "runlore" / "examples"
BLOCK = 64
HELD_OUT = 256


def text_blocks() -> list[dict[str, torch.Tensor]]:
    text = " ".join(" ".join(topics.values()).split()).encode()
    blocks = torch.tensor(list(text[: len(text) // BLOCK * BLOCK])).view(-1, BLOCK)
    return [{"input_ids": block, "labels": block} for block in blocks[torch.randperm(len(blocks))]]


def train(name: str, samples: int, epochs: int) -> None:
    set_seed(0)
    blocks = text_blocks()
    config = LlamaConfig(
        vocab_size=256, hidden_size=96, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            learning_rate=3e-3,
            lr_scheduler_type="cosine",
            warmup_steps=30,
            num_train_epochs=epochs,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            logging_steps=5,
            eval_strategy="steps",
            eval_steps=50,
            save_steps=50,
            use_cpu=True,
            report_to="none",
        )
        data = {"train_dataset": blocks[HELD_OUT : HELD_OUT + samples], "eval_dataset": blocks[:HELD_OUT]}
        trainer = Trainer(LlamaForCausalLM(config), args, **data)
        trainer.train()
        trainer.save_state()
        (EXAMPLES / name).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(folder, "trainer_state.json"), EXAMPLES / name)


if __name__ == "__main__":
    train("healthy", samples=5000, epochs=2)
    train("overfit", samples=360, epochs=30)
