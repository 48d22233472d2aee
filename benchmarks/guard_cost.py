"""What the guard adds to a step: of LoRA on SmolLM2-135M, and early and late in a very long run.

    python benchmarks/guard_cost.py

The guard's own hooks are timed inside the run, since a difference of two runs would be all noise.
"""

import math
import tempfile
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainingArguments

from runlore.guard import Guard

from lab.benches import QUIET

MODEL, LORA_STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40
LONG_RUN, WINDOW = 101_000, 1000


class Timed(Guard):
    def __init__(self) -> None:
        super().__init__("recover")
        self.seconds: dict[int, float] = {}
        for hook in (name for name in vars(Guard) if name.startswith("on_")):
            setattr(self, hook, self._timed(getattr(self, hook)))

    def _timed(self, hook: Any) -> Any:
        def timed(args: Any, state: Any, *rest: Any, **options: Any) -> None:
            start = time.process_time()
            hook(args, state, *rest, **options)
            self.seconds[state.global_step] = (
                self.seconds.get(state.global_step, 0) + time.process_time() - start
            )

        return timed


def run(model: Any, rows: Any, **arguments: Any) -> tuple[Timed, float]:
    """The guard, and the CPU seconds of the whole run."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(model, TrainingArguments(folder, **QUIET, **arguments), train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(guard := Timed())
        start = time.process_time()
        trainer.train()
    if guard.stopped:
        raise RuntimeError("the guard ended the run")
    return guard, time.process_time() - start


def lora() -> None:
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        LoraConfig(r=8, target_modules="all-linear"),
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (LORA_STEPS * 2, 64)).tolist()]
    guard, total = run(model, rows, max_steps=LORA_STEPS, per_device_train_batch_size=2, learning_rate=2e-4)
    own = sum(guard.seconds.values())
    added, step = 1000 * own / LORA_STEPS, 1000 * (total - own) / LORA_STEPS
    print(f"LoRA: {added:.1f} ms of guard in a step of {step:,.0f} ms ({added / step:.2%})")


class Regression(torch.nn.Linear):
    """So small that a hundred thousand real Trainer steps take minutes."""

    def forward(self, x: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": (super().forward(x)[:, 0] - labels).square().mean()}


def long_run() -> None:
    x = torch.randn(64_000, 16)
    rows = [{"x": row, "labels": y} for row, y in zip(x, x.sum(dim=1) / 2 + torch.randn(len(x)), strict=True)]
    guard, _ = run(
        Regression(16, 1),
        rows,
        max_steps=LONG_RUN,
        per_device_train_batch_size=32,
        learning_rate=3e-3,
        warmup_steps=100,
    )
    early, late = (
        1000
        * math.fsum(guard.seconds[step] for step in range(middle - WINDOW // 2, middle + WINDOW // 2))
        / WINDOW
        for middle in (1000, 100_000)
    )
    print(
        f"Mean of the {WINDOW:,} steps around step 1,000: {early:.2f} ms; around step 100,000: {late:.2f} ms"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    lora()
    long_run()
