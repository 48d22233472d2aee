"""What each guard adds to a step of a model of 100M weights, and early and late in a very long run.

    python benchmarks/guard_cost.py [--precision bf16] [--long]

It uses a GPU if there is one. The guard's own hooks are timed inside the run, since a difference of two runs
would be all noise. A wait is a read of a tensor's value, for which a GPU must first finish its work.
"""

import argparse
import math
import tempfile
import time
from collections import Counter
from functools import wraps
from pathlib import Path
from statistics import mean
from typing import Any

import pytorch_lightning as pl
import torch
from torch.overrides import TorchFunctionMode
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments

from runlore.guard import Guard, LightningGuard, LoopGuard
from runlore.guard.snapshots import Snapshots

from lab.benches import QUIET

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, BATCH, LENGTH = (60, 16, 1024) if DEVICE == "cuda" else (7, 4, 256)
LONG_RUN, WINDOW = 101_000, 1000
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "numpy", "cpu"}


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Meter(TorchFunctionMode):
    """The seconds and waits of a guard's hooks, by the step."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.starts, self.seconds, self.waits = list[float](), Counter[int](), Counter[int]()
        model.register_forward_pre_hook(self._count_step)
        self.is_inside = False

    def _count_step(self, *_: Any) -> None:
        self.starts += [now()] * (not self.is_inside)

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        self.waits[len(self.starts)] += getattr(function, "__name__", "") in READS
        return function(*arguments, **options or {})

    def timed(self, guard: Any) -> Any:
        for name in vars(type(guard)):
            if name.startswith("on_") or name == "check":
                setattr(guard, name, self._timed(getattr(guard, name)))
        return guard

    def _timed(self, hook: Any) -> Any:
        @wraps(hook)
        def timed(*arguments: Any, **options: Any) -> Any:
            start, self.is_inside = now(), True
            # Counting slows each call of torch, so it is done in one step that is not timed.
            if len(self.starts) == 1:
                with self:
                    result = hook(*arguments, **options)
            else:
                result = hook(*arguments, **options)
            self.seconds[len(self.starts)] += now() - start
            self.is_inside = False
            return result

        return timed


def new_model() -> Any:
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "vocab_size": 10_000}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=12, use_cache=False, **sizes)).to(DEVICE)


def in_trainer(model: Any, meter: Meter, rows: Any, folder: str, **arguments: Any) -> None:
    trainer = Trainer(model, TrainingArguments(folder, **QUIET | arguments), train_dataset=rows)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(guard := meter.timed(Guard("recover")))
    trainer.train()
    if guard.stopped:
        raise RuntimeError("the guard ended the run")


def trainer(model: Any, meter: Meter, batches: Any, folder: str, precision: str) -> None:
    rows = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1)]
    arguments = {"use_cpu": DEVICE == "cpu", "bf16": precision == "bf16", "fp16": precision == "fp16"}
    in_trainer(model, meter, rows, folder, max_steps=STEPS, per_device_train_batch_size=BATCH, **arguments)


def loop(model: Any, meter: Meter, batches: Any, folder: str, precision: str) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=precision == "fp16")
    guard = meter.timed(LoopGuard(model, optimizer, "recover", scaler=scaler, log=Path(folder, "log")))
    for ids in batches.to(DEVICE):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, TYPES[precision], enabled=precision != "fp32"):
            loss = model(ids, labels=ids).loss
        scaler.scale(loss).backward()
        if guard.check(loss):
            scaler.step(optimizer)
        scaler.update()
    guard.close()


def lightning(model: Any, meter: Meter, batches: Any, folder: str, precision: str) -> None:
    class Module(pl.LightningModule):
        def training_step(self, ids: Any, _: int) -> Any:
            return self.model(ids, labels=ids).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    (module := Module()).model = model
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    pl.Trainer(
        devices=1,
        max_epochs=1,
        precision={"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[precision],
        default_root_dir=folder,
        callbacks=[meter.timed(LightningGuard("recover"))],
        **dict.fromkeys(quiet, False),
    ).fit(module, torch.utils.data.DataLoader(batches, None))


def snapshot_share(folder: str) -> float:
    """Seconds a step. Snapshots are too far apart to fall within so short a run."""
    optimizer = torch.optim.AdamW((model := new_model()).parameters())
    for weights in model.parameters():
        weights.grad = torch.randn_like(weights)
    optimizer.step()
    snapshots, start = Snapshots(model, optimizer, 2 << 30, Path(folder), 1), now()
    snapshots.take(1)
    size, seconds = sum(weights.numel() for weights in model.parameters()), now() - start
    print(f"{size:,} weights. A snapshot takes {seconds:.2f} s, every {snapshots.interval} steps.")
    return seconds / snapshots.interval


def shares(folder: str, precision: str) -> None:
    snapshots, batches = snapshot_share(folder), torch.randint(1000, (STEPS, BATCH, LENGTH))
    print("| Guard | A step, ms | Its hooks, ms | Share, with snapshots | Waits |\n|---|---|---|---|---|")
    for name, run in {"Guard": trainer, "LoopGuard": loop, "LightningGuard": lightning}.items():
        run(model := new_model(), meter := Meter(model), batches, folder, precision)
        own = mean(meter.seconds[step] for step in range(2, STEPS))
        step = (meter.starts[-1] - meter.starts[1]) / (STEPS - 2) - own
        share = (own + snapshots) / step
        print(f"| `{name}` | {1000 * step:,.0f} | {1000 * own:.1f} | {share:.2%} | {meter.waits[1]} |")


class Regression(torch.nn.Linear):
    """So small that a hundred thousand real Trainer steps take minutes."""

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


def long_run(folder: str) -> None:
    x, model = torch.randn(64_000, 16), Regression(16, 1)
    rows = [{"x": row, "labels": y} for row, y in zip(x, x.sum(dim=1) / 2 + torch.randn(len(x)), strict=True)]
    recipe = {"max_steps": LONG_RUN, "per_device_train_batch_size": 32, "learning_rate": 3e-3}
    in_trainer(model, meter := Meter(model), rows, folder, warmup_steps=100, **recipe)
    for middle in (1000, 100_000):
        seconds = math.fsum(meter.seconds[step] for step in range(middle - WINDOW // 2, middle + WINDOW // 2))
        print(f"Mean of the {WINDOW:,} steps around step {middle:,}: {1000 * seconds / WINDOW:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", choices=TYPES, default="fp32")
    parser.add_argument("--long", action="store_true", help="run a tiny model for 101,000 steps instead")
    asked = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        long_run(scratch) if asked.long else shares(scratch, asked.precision)
