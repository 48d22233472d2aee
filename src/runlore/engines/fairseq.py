"""fairseq's console, in its simple and JSON formats."""

from runlore.engines.engine import Engine

FAIRSEQ = Engine(
    "fairseq",
    "fairseq",
    signs=[(r"^(?:train_|val )?(?:gnorm|wpb|nll_loss)$", r"num_updates")],
    package="fairseq",
    roles={
        **dict.fromkeys(["num_updates", "train_num_updates", "valid_num_updates"], "step"),
        # A fractional epoch.
        "update": "none",
    },
    settings={
        "learning_rate": "`--lr`",
        "warmup_steps": "`--warmup-updates`",
        "max_steps": "`--max-update`",
        "num_train_epochs": "`--max-epoch`",
        "max_grad_norm": "`--clip-norm`",
        "bf16": "`--bf16`",
        "per_device_train_batch_size": "`--max-tokens` or `--batch-size`",
        "gradient_accumulation_steps": "`--update-freq`",
        "dataloader_num_workers": "`--num-workers`",
        "save_total_limit": "`--keep-last-epochs`",
        "resume_from_checkpoint": "`--restore-file`",
    },
    planned_steps=r"\bmax_update'?(?:: |=)(\d+)",
    ends=r"done training in",
)
