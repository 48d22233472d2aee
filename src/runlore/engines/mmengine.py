"""MMEngine and the older MMCV: the .log, and scalars.json."""

from runlore.engines.engine import Engine

MMENGINE = Engine(
    "mmengine",
    "MMEngine",
    signs=[(r"^data_time$", r"^time$", r"^lr$", r"^(?:memory|iter)$|(?:Epoch|Iter)(?:\(train\))? +\[")],
    package="mmengine/|mmcv/",
    roles={
        **dict.fromkeys(["accuracy/top1", "coco/bbox_mAP", "pascal_voc/mAP", "mIoU", "coco/AP"], "score"),
        # A peak since the last line, which follows the size of the images.
        "memory": "none",
    },
    settings={
        "learning_rate": "`optim_wrapper.optimizer.lr`",
        "warmup_steps": "the `end` of a `LinearLR` in `param_scheduler`",
        "max_steps": "",
        "num_train_epochs": "`train_cfg.max_epochs`",
        "max_grad_norm": "`optim_wrapper.clip_grad`",
        "bf16": '`AmpOptimWrapper` with `dtype="bfloat16"`',
        "per_device_train_batch_size": "`train_dataloader.batch_size`",
        "gradient_accumulation_steps": "`optim_wrapper.accumulative_counts`",
        "dataloader_num_workers": "`train_dataloader.num_workers`",
        "resume_from_checkpoint": "`--resume`",
    },
    planned_epochs=r"\bmax_epochs ?= ?(\d+)",
    evaluations_count_apart=True,
)
