"""Skipping and rolling back under DeepSpeed, whose engine updates the weights within the backward pass."""

import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from runlore.guard.patches import Patches
from runlore.guard.ranks import Ranks
from runlore.guard.snapshots import NoRoom, interval_for, new_folder, size_of


class Gate:
    """Stands before the plain optimiser inside the engine's, which is reached once the norm is known.

    The engine then copies out weights that have not changed, and clears the gradients, as after any update.
    """

    def __init__(self, engine: Any, patches: Patches, ask: Callable[[], None]) -> None:
        """`ask` is called before each update, and may set `is_shut`."""
        self._engine, self._ask = engine, ask
        self.was_reached = self.is_shut = False
        patches.wrap(engine.basic_optimizer, "step", self._step)

    def _step(self, step: Any, *arguments: Any, **options: Any) -> Any:
        # ZeRO steps each group of weights by itself.
        if not self.was_reached:
            self.was_reached = True
            self._ask()
        return None if self.is_shut else step(*arguments, **options)

    @property
    def norm(self) -> Any:
        """The engine passes the gate by where it has seen an overflow itself."""
        if not self.was_reached:
            return math.inf
        engine = self._engine
        return getattr(engine.optimizer, "_global_grad_norm", engine.get_global_grad_norm())

    def reset(self) -> None:
        self.was_reached = self.is_shut = False


class EngineSnapshots:
    """The engine's own checkpoints, which all processes write and read together."""

    def __init__(self, engine: Any, folder: Path, ranks: Ranks) -> None:
        self._engine, self._ranks, self.steps = engine, ranks, list[int]()
        size = size_of(engine.module)
        self.interval = interval_for(size // ranks.count)
        try:
            own: Path | NoRoom | None = new_folder(folder, size, 1) if ranks.is_leader else None
        except NoRoom as lack:
            own = lack
        if isinstance(made := ranks.gathered(own)[0], NoRoom):
            raise made
        self._folder: Path = made
        if not all(ranks.gathered(made.is_dir())):
            self.discard()
            raise NoRoom("not all of its processes can see the output folder")

    def take(self, step: int) -> None:
        self._drop(self.steps[:-1])
        self._engine.save_checkpoint(
            self._folder, str(step), save_latest=False, exclude_frozen_parameters=True
        )
        self.steps.append(step)

    def restore(self, step: int) -> None:
        """At the present learning rate and step count."""
        engine, optimizer = self._engine, self._engine.basic_optimizer
        counts = {name: getattr(engine, name) for name in ("global_steps", "global_samples", "skipped_steps")}
        rates = [
            {n: group[n] for n in {"lr", "initial_lr"} & group.keys()} for group in optimizer.param_groups
        ]
        if not step:
            # Loading adds to the optimiser's state, of which there was none yet.
            optimizer.state.clear()
        engine.load_checkpoint(
            self._folder, str(step), load_module_strict=False, load_lr_scheduler_states=False
        )
        vars(engine).update(counts)
        for group, own in zip(optimizer.param_groups, rates, strict=True):
            group.update(own)
        self._ranks.sums(0)
        self._drop([later for later in self.steps if later > step])

    def discard(self) -> None:
        self.steps = []
        if self._ranks.is_leader:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _drop(self, steps: list[int]) -> None:
        for step in steps:
            self.steps.remove(step)
            if self._ranks.is_leader:
                shutil.rmtree(self._folder / str(step), ignore_errors=True)
