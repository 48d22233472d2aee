"""A Trainer under FSDP2 or DeepSpeed's ZeRO, in two processes on the CPU."""

import os
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from transformers import AutoModelForCausalLM

from runlore.guard import Guard
from runlore.guard.snapshots import is_sharded

from lab import benches, world

STEPS = 70


def _zero(bench: benches.Bench, stage: int) -> Any:
    import deepspeed

    # Its faster exchange between processes would first have to be compiled.
    deepspeed.ops.__compatible_ops__.clear()
    os.environ |= {"ACCELERATE_USE_CPU": "0", "ACCELERATE_USE_DEEPSPEED": "true"}
    # On the CPU accelerate must be told the backend, or it takes each process for the only one.
    AcceleratorState._reset_state(reset_partial_state=True)
    PartialState(backend="gloo")
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys([*batches, "gradient_clipping"], "auto") | {"zero_optimization": {"stage": stage}}
    config |= {"zero_allow_untested_optimizer": True}
    own = {"accelerator_config": {"use_configured_state": True}, "use_cpu": False, "optim": "adamw_torch"}
    return bench.supervised(deepspeed=config, **own)


def _sharded_at_load(bench: benches.Bench) -> Any:
    from transformers.distributed import DistributedConfig

    folder = bench.folder / f"model-{torch.distributed.get_rank()}"
    model = world.new_model(0)
    folder.mkdir(exist_ok=True)
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    sharding = DistributedConfig(fsdp_size=2)
    return bench.supervised(model=AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharding))


def _sharded_by_accelerate(bench: benches.Bench) -> Any:
    """accelerate turns FSDP on only where there is a GPU, so that switch is set here."""
    trainer = bench.supervised()
    state = trainer.accelerator.state
    state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    trainer.is_fsdp_enabled = True
    return trainer


def trained(folder: Path, engine: str, guarded: bool, faulty: bool) -> dict[str, Any]:
    """`engine` is "fsdp2", "fsdp2 at load", or as in "zero 3". The NaN batch strikes one process."""
    guard = Guard("recover")
    arguments = {"max_steps": STEPS, "warmup_steps": 5, "eval_strategy": "no", "logging_steps": 500}
    arguments |= {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    bench = benches.Bench(folder, folder, 0, arguments, lambda: [guard] * guarded)
    if engine.startswith("zero"):
        trainer = _zero(bench, int(engine.split()[1]))
    else:
        trainer = _sharded_by_accelerate(bench) if engine == "fsdp2" else _sharded_at_load(bench)
    if faulty:
        benches.with_nan(trainer, range(20, 20 + trainer.args.process_index))
        _with_blow_up(trainer, 44)
    trainer.train()
    record = trainer.state.stateful_callbacks.get("runlore.Guard", {"actions": []})
    return {
        "loss": trainer.evaluate()["eval_loss"],
        "actions": [item["action"] for item in record["actions"] if item["action"] != "warning"],
        "is_sharded": trainer.is_deepspeed_enabled or any(map(is_sharded, trainer.model.parameters())),
        "left": [path.name for path in folder.glob("_runlore*")] * (trainer.args.process_index == 0),
    }


def _with_blow_up(trainer: Any, step: int) -> None:
    """The rate is set before the step begins, since DeepSpeed does not wait for the Trainer."""
    train = trainer.training_step

    def jolted(*arguments: Any) -> Any:
        for group in trainer.optimizer.param_groups if trainer.state.global_step + 1 == step else ():
            group["lr"] = 3.0
        return train(*arguments)

    trainer.training_step = jolted


def runs_of(engine: str, folder: Path) -> list[dict[str, Any]]:
    """Clean and unguarded, clean and guarded, and faulty and guarded."""
    return [trained(folder, engine, *run) for run in ((False, False), (True, False), (True, True))]
