"""The guard of a Lightning Trainer, from either of its two packages."""

import math
import os
from collections.abc import Iterable, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from runlore.errors import RunloreError
from runlore.guard.core import checked_settings, say
from runlore.guard.loop import LOG_FOLDER, LoopGuard, new_log
from runlore.guard.patches import Patches
from runlore.live.referee import Mode
from runlore.report import Finding
from runlore.roles import is_held_out

# Each package accepts only its own base class.
_CALLBACKS = tuple(
    import_module(name).Callback
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
)
_Base: Any = object if TYPE_CHECKING else type("Callback", _CALLBACKS, {})


class LightningGuard(_Base):
    """`Trainer(callbacks=[LightningGuard("recover")])`. The arguments are as for `LoopGuard`."""

    def __init__(
        self,
        mode: Mode = "warn",
        *,
        log: str | os.PathLike[str] | None = None,
        max_tries: int = 3,
        snapshot_memory: int = 2 << 30,
        ignore: Iterable[str] = (),
        options: Mapping[str, Mapping[str, float]] | None = None,
    ) -> None:
        if not _CALLBACKS:
            raise RunloreError("LightningGuard needs the package lightning or pytorch_lightning")
        self._settings, self._log = checked_settings(mode, max_tries, snapshot_memory, ignore, options), log
        self._guard: LoopGuard | None = None
        self._losses: list[torch.Tensor] = []
        self._patches = Patches()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._guard.findings if self._guard else ()

    @property
    def stopped(self) -> bool:
        return self._guard is not None and self._guard.stopped

    @property
    def log_file(self) -> Path | None:
        """In the main process."""
        return self._guard.log_file if self._guard else None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._guard, self._losses, strategy = None, [], type(trainer.strategy).__name__
        if len(trainer.optimizers) != 1 or "DeepSpeed" in strategy or "FSDP" in strategy:
            why = f"under {strategy}" if len(trainer.optimizers) == 1 else "without exactly one optimiser"
            say(f"runlore guard cannot guard a run {why}. Training goes on without it.")
            return
        steps, folder = trainer.estimated_stepping_batches, Path(trainer.default_root_dir, LOG_FOLDER)
        self._guard = LoopGuard(
            module,
            trainer.optimizers[0],
            scaler=getattr(trainer.precision_plugin, "scaler", None),
            max_steps=int(steps) if 0 < steps < math.inf else None,
            step=trainer.global_step,
            # Other processes write no log, but may keep their snapshots beside it.
            log=self._log or (new_log(folder) if trainer.is_global_zero else folder / "unused"),
            **vars(self._settings),
        )
        for saver in trainer.checkpoint_callbacks:
            if hasattr(saver, "_should_skip_saving_checkpoint"):
                self._patches.wrap(saver, "_should_skip_saving_checkpoint", self._skips_save)

    def _skips_save(self, would_skip: Any, *arguments: Any) -> bool:
        """A checkpoint of ruined weights would take the place of the last good one."""
        return bool(would_skip(*arguments) or (self._guard and not self._guard.is_sound))

    def teardown(self, *_: Any, **__: Any) -> None:
        self._patches.undo()

    def on_before_backward(self, trainer: Any, module: Any, loss: torch.Tensor) -> None:
        if self._guard:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self._losses.append(loss.detach() / (scaler.scale(torch.ones_like(loss)) if scaler else 1))

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if self._guard and self._losses:
            # Each is already divided by the number of batches that are accumulated.
            loss, self._losses = torch.stack(self._losses).sum(), []
            if not self._guard.check(loss):
                optimizer.zero_grad(set_to_none=True)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        trainer.should_stop |= self.stopped

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        if self._guard and trainer.state.fn == "fit" and not trainer.sanity_checking:
            metrics = trainer.callback_metrics.items()
            if scores := {name: value for name, value in metrics if is_held_out(name) and value.numel() == 1}:
                self._guard.evaluated(**scores)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._guard:
            self._guard.close()
