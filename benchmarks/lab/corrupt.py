"""A regression in which one row of a shuffled data set is corrupt."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, Trainer, TrainingArguments

from runlore.guard import Guard

from lab.benches import QUIET

ROW = 321


class Regression(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 16), torch.nn.Linear(16, 1)

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (self.second(self.first(x).tanh())[:, 0] - labels).square().mean()}


def trainer_of(
    folder: Path, guard: Guard | None, column: str = "x", value: float = torch.nan, **changes: Any
) -> Trainer:
    torch.manual_seed(0)
    rows = [{"x": x, "labels": x.sum() + torch.randn(())} for x in torch.randn(640, 4)]
    rows[ROW][column] = torch.full_like(rows[ROW][column], value)
    values = {"num_train_epochs": 2, "learning_rate": 0.01, "per_device_train_batch_size": 8}
    values |= {"ddp_backend": "gloo"} if int(os.environ.get("WORLD_SIZE", 1)) > 1 else {}
    trainer = Trainer(
        Regression(), TrainingArguments(str(folder), **QUIET | values | changes), train_dataset=rows
    )
    trainer.remove_callback(PrinterCallback)
    if guard:
        trainer.add_callback(guard)
    return trainer


def named_rows(folder: Path) -> list:
    trainer_of(folder, guard := Guard("recover")).train()
    return [finding.evidence.get("rows") for finding in guard.findings]
