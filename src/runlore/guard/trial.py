"""Tries batches on a Trainer's model, and leaves no trace of it."""

import copy
import random
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from runlore.guard.buffers import Buffers
from runlore.guard.core import optimisers_obstacle
from runlore.guard.snapshots import is_sharded

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Pass(NamedTuple):
    loss: float
    # The names of the weights that got a gradient.
    reached: set[str]
    # Where a value first was not finite, such as "the output of model.norm".
    broken_at: str | None


def twin(source: Any) -> Any:
    """A collator or data set that does the same, without moving the original's random generators."""
    own = {
        name: twin(value) if name == "data_collator" else copy.deepcopy(value)
        for name, value in getattr(source, "__dict__", {}).items()
        if isinstance(value, _GENERATORS) or name == "data_collator"
    }
    if not own and not hasattr(source, "generator"):
        return source
    vars(source := copy.copy(source)).update(own)
    return source


def can_try(trainer: Any) -> bool:
    """Not where the weights are sharded, or a backward pass would itself update them."""
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled:
        return False
    is_plain = not any(is_sharded(w) or w._post_accumulate_grad_hooks for w in trainer.model.parameters())
    return is_plain and not optimisers_obstacle(trainer.optimizer)


@contextmanager
def untouched(trainer: Any) -> Iterator[None]:
    """Puts back the random states, the model's buffers and modes, and the Trainer's counters and metrics."""
    model, device = trainer.model, trainer.args.device
    states, buffers = (random.getstate(), np.random.get_state()), Buffers(model)
    modes, before = {module: module.training for module in model.modules()}, dict(vars(trainer))
    # A loss of the user's own may note or log something at each call.
    own = {name: copy.copy(value) for name, value in before.items() if type(value) in (list, dict, deque)}
    own |= {name: copy.deepcopy(before[name]) for name in ("_metrics", "_stored_metrics") if name in before}
    own |= {"state": copy.copy(trainer.state), "log": lambda *_, **__: None}
    own["state"].log_history = []
    vars(trainer).update(own)
    is_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if is_cpu else [device], device_type="cuda" if is_cpu else device.type):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        buffers.put_back()
        for module, is_training in modes.items():
            module.training = is_training
        vars(trainer).clear()
        vars(trainer).update(before)


def try_batch(trainer: Any, batch: Mapping[str, Any], *, trace: bool = False) -> Pass:
    """One forward and backward pass, inside `untouched`. With `trace`, it looks for what is not finite."""
    model, reached, broken = trainer.model, set[str](), list[str]()

    def see_gradient(name: str, weights: torch.Tensor) -> None:
        reached.add(name)
        if trace and not broken and not _is_finite(weights.grad):
            broken.append(f"the gradient of {name}")
        # Dropped at once, so that the pass needs no memory for them.
        weights.grad = None

    def see_output(name: str, output: Any) -> None:
        if not broken and not _is_finite(output[0] if isinstance(output, tuple) and output else output):
            broken.append(f"the output of {name}")

    with ExitStack() as undo:
        for name, weights in model.named_parameters():
            if weights.requires_grad:
                undo.callback(setattr, weights, "grad", weights.grad)
                undo.enter_context(weights.register_post_accumulate_grad_hook(partial(see_gradient, name)))
                weights.grad = None
        model.train()
        for name, module in model.named_modules():
            if getattr(module, "track_running_stats", False):
                # So that one row is a valid batch, and no other process is waited for.
                module.eval()
            if trace and name:
                undo.enter_context(
                    module.register_forward_hook(lambda _, __, out, name=name: see_output(name, out))
                )
        trainer.current_gradient_accumulation_steps = 1
        with torch.enable_grad(), trainer.accelerator.autocast(), trainer.compute_loss_context_manager():
            loss = trainer.compute_loss(model, trainer._prepare_inputs(dict(batch))).mean()
        if loss.requires_grad:
            loss.backward()
    return Pass(loss.item(), reached, next(iter(broken), None))


def _is_finite(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and not value.is_sparse
    return not is_dense or bool(value.isfinite().all())
