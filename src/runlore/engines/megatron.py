"""Megatron-LM and its kin: Megatron-DeepSpeed, GPT-NeoX and NeMo."""

from runlore.engines.engine import Engine

MEGATRON = Engine(
    "megatron",
    "Megatron or its kin",
    signs=[r"^(?:lm[ _]loss|reduced_train_loss|elapsed time per iteration \(m?s\))$"],
    package="megatron/|nemo/",
    roles={
        **dict.fromkeys(["lm loss", "lm_loss", "reduced_train_loss"], "loss"),
        **dict.fromkeys(["validation lm loss", "validation lm_loss"], "eval_loss"),
    },
    settings={
        "learning_rate": "`--lr`",
        "warmup_steps": "`--lr-warmup-iters`",
        "max_steps": "`--train-iters`",
        "schedule_steps": "`--lr-decay-iters`",
        "max_grad_norm": "`--clip-grad`",
        "bf16": "`--bf16`",
        "per_device_train_batch_size": "`--micro-batch-size`",
        "gradient_accumulation_steps": "",
        "gradient_checkpointing": "`--recompute-activations`",
        "ddp_timeout": "`--distributed-timeout-minutes`",
        "resume_from_checkpoint": "`--load`",
    },
    lines={
        # It leaves out a loss that is NaN, or whose steps were all skipped.
        r"^(?!.*loss\w*: )(.*iteration +#/.*)(\| loss scale: .*nan iterations)": r"\1| lm loss: nan \2",
        r"validation (?:loss|results) at .*(?:test (?:set|data)|end of training for test).*": "",
    },
    planned_steps=r"train_iters \.+ (\d+)",
    repeats_evaluations=True,
    ends=r"\[after training is done\]|at the end of training",
)
