"""PyTorch Lightning: its CSVLogger's table, and its progress bars."""

from runlore.engines.engine import Engine

LIGHTNING = Engine(
    "lightning",
    "Lightning",
    signs=[
        r"^(?:v_num|hp_metric|trainer/global_step|lr-(?-i:[A-Z])\w+(?:/pg\d+)?)$",
        r"^\w+[_/]loss_(?:step|epoch)$",
        (r"^epoch$", r"^step$", r"^file metrics\.csv$"),
    ],
    package=r"(?:pytorch_)?lightning/",
    settings={
        "learning_rate": "the optimiser's `lr`",
        "warmup_steps": "the warmup in `configure_optimizers`",
        "max_steps": "`max_steps`",
        "num_train_epochs": "`max_epochs`",
        "max_grad_norm": "`gradient_clip_val`",
        "bf16": '`precision="bf16-mixed"`',
        "per_device_train_batch_size": "the loader's `batch_size`",
        "gradient_accumulation_steps": "`accumulate_grad_batches`",
        "save_total_limit": "`save_top_k`",
        "resume_from_checkpoint": "`trainer.fit(ckpt_path=...)`",
    },
    ends=r"`Trainer\.fit` stopped|Signaling Trainer to stop",
    evaluations_count_apart=True,
)
