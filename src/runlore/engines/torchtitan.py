"""torchtitan's console."""

from runlore.engines.engine import Engine

TORCHTITAN = Engine(
    "torchtitan",
    "torchtitan",
    signs=[r"step: +# +loss: +\S+ .*memory: +#GiB"],
    package="torchtitan/",
    settings={
        "learning_rate": "`--optimizer.lr`",
        "warmup_steps": "`--lr_scheduler.warmup_steps`",
        "max_steps": "`--training.steps`",
        "max_grad_norm": "`--training.max_norm`",
        "bf16": "`--training.mixed_precision_param bfloat16`",
        "per_device_train_batch_size": "`--training.local_batch_size`",
        "gradient_accumulation_steps": "",
        "gradient_checkpointing": "`--activation_checkpoint.mode`",
        "save_total_limit": "`--checkpoint.keep_latest_k`",
        "resume_from_checkpoint": "`--checkpoint.load_step`",
    },
    planned_steps=r"total steps (\d+)",
    ends=r"Training completed",
    blanks_losses=True,
)
