"""timm's training script: summary.csv, and the console."""

from runlore.engines.engine import Engine

TIMM = Engine(
    "timm",
    "timm",
    signs=[r"^eval_top1$", r"Train: # \[ *#/#.*Loss: +\S+ \(.*Time: "],
    package="timm/",
    settings={
        "learning_rate": "`--lr`",
        "warmup_steps": "",
        "num_train_epochs": "`--epochs`",
        "max_grad_norm": "`--clip-grad`",
        "bf16": "`--amp --amp-dtype bfloat16`",
        "per_device_train_batch_size": "`--batch-size`",
        "gradient_accumulation_steps": "`--grad-accum-steps`",
        "dataloader_num_workers": "`--workers`",
        "resume_from_checkpoint": "`--resume`",
    },
    planned_epochs=r"(?:Scheduled |^)epochs: (\d+)",
    ends=r"\*\*\* Best metric",
)
