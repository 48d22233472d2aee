"""A small classifier with batch normalisation and dropout, in a hand-written loop and in Lightning."""

from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runlore.guard import LoopGuard

STEPS, BATCH = 200, 32


def points(rows: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """With so much noise in the labels that the loss levels off well above 0."""
    draw = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 8, generator=draw)
    return x, (x[:, :4] + 0.4 * torch.randn(rows, 4, generator=draw)).argmax(1)


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 4))


@torch.no_grad()
def held_out_loss(model: nn.Module) -> float:
    x, y = points(2000, 1)
    return nn.functional.cross_entropy(model.eval()(x), y).item()


@torch.no_grad()
def jolt(model: nn.Module) -> None:
    """What a step at far too high a rate does, with the same noise in every process."""
    for weights in model.parameters():
        own = weights.to_local() if hasattr(weights, "to_local") else weights
        own += 3 * torch.randn(own.shape, generator=torch.Generator().manual_seed(0))


def loop(
    new_guard: Callable[..., Any] | None,
    *,
    nan_row: int | None = None,
    jolts: Collection[int] = (),
    scaler: Any = None,
    parts: int = 1,
    prepare: Callable[[nn.Module], nn.Module] = lambda model: model,
    share: slice = slice(None),
) -> tuple[nn.Module, Any]:
    """One shuffled pass. `parts` batches are accumulated, and a process takes its `share` of each."""
    model, (x, y) = prepare(new_model()), points(STEPS * BATCH, 0)
    if nan_row is not None:
        x[nan_row] = torch.nan
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
    guard = new_guard and new_guard(model, optimizer)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    for step, batch in enumerate(order.split(BATCH), 1):
        optimizer.zero_grad()
        losses = []
        for rows in batch[share].chunk(parts):
            losses.append(nn.functional.cross_entropy(model(x[rows]), y[rows], reduction="none"))
            scaler.scale(losses[-1].mean() / parts).backward()
        if not guard or guard.check(losses, batch[share]):
            scaler.step(optimizer)
        scaler.update()
        schedule.step()
        if step in jolts:
            jolt(model)
        if guard and guard.stopped:
            break
    return model, guard


def lightning(
    folder: Path, guard: Any, *, nan_row: int | None = None, jolts: Collection[int] = (), **options: Any
) -> tuple[nn.Module, Any]:
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = new_model()

        def training_step(self, batch: Any, _: int) -> torch.Tensor:
            return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch: Any, _: int) -> None:
            self.log("val_loss", self.training_step(batch, 0))

        def on_train_batch_end(self, *_: Any) -> None:
            if self.global_step in jolts:
                jolt(self.model)

        def configure_optimizers(self) -> Any:
            optimizer = torch.optim.AdamW(self.parameters(), 0.02)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def loader(x: torch.Tensor, y: torch.Tensor) -> Any:
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH)

    module, (x, y) = Module(), points(STEPS * BATCH, 0)
    if nan_row is not None:
        x[nan_row] = torch.nan
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        val_check_interval=50,
        default_root_dir=folder,
        callbacks=[guard] if guard else [],
        **quiet | options,
    )
    trainer.fit(module, loader(x, y), loader(*points(256, 1)))
    return module.model, trainer


def replicated(model: nn.Sequential) -> nn.Module:
    return torch.nn.parallel.DistributedDataParallel(model[:1] + model[2:])


def sharded(model: nn.Sequential) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    model, mesh = model[:1] + model[2:], torch.distributed.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def in_one_of_two_processes(folder: Path) -> dict[str, list]:
    """For each kind: the held-out loss guarded, clean and unguarded, and the rows that were named."""
    results, share = {}, slice(torch.distributed.get_rank(), None, 2)
    for prepare, memory in ((replicated, 1 << 30), (sharded, 1 << 30), (sharded, 0)):
        guard = partial(LoopGuard, mode="recover", log=folder / "log", snapshot_memory=memory)
        run = partial(loop, prepare=prepare, share=share)
        model, guard = run(guard, nan_row=7, jolts=[150])
        losses = [held_out_loss(one) for one in (model, run(None)[0], run(None, jolts=[150])[0])]
        results[f"{prepare.__name__} {memory}"] = [*losses, guard.findings[0].evidence["rows"]]
    return results
