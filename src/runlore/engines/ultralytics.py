"""Ultralytics and YOLOv5: results.csv, and the console."""

from runlore.engines.engine import Engine

ULTRALYTICS = Engine(
    "ultralytics",
    "Ultralytics",
    signs=[r"^(?:train/box[_ ](?:loss|om)|metrics/(?:mAP|accuracy_top1).*|GPU_mem)$"],
    package="ultralytics/",
    roles={
        "total": "loss",
        **dict.fromkeys(["metrics/mAP50-95(B)", "metrics/mAP_0.5:0.95", "metrics/accuracy_top1"], "score"),
        **dict.fromkeys(["mAP50-95", "mAP@.5:.95", "top1_acc"], "score"),
        # The bias group warms down from 0.1. It is the first or the last, by release.
        **dict.fromkeys(["lr/pg1", "x/lr1"], "learning_rate"),
        # It jumps with the size of the images.
        "GPU_mem": "none",
    },
    settings={
        "learning_rate": "`lr0` (with a named `optimizer`: `auto` ignores it)",
        "warmup_steps": "",
        "num_train_epochs": "`epochs`",
        "max_grad_norm": "",
        "bf16": "`amp=False`",
        "per_device_train_batch_size": "`batch`",
        "gradient_accumulation_steps": "",
        "dataloader_num_workers": "`workers`",
        "resume_from_checkpoint": "`resume=True`",
    },
    headers={r"#/# #G \S+ \S+ \S+ # #": "Epoch GPU_mem box_loss second_loss third_loss Instances Size"},
    planned_epochs=r"(?:^| )epochs(?:: |=)(\d+)",
    ends=r"epochs completed in|Stopping training early",
    parts=r"(?:train/|val/)?(?:\w+_loss|\w+_o[mo]|box|obj|cls)",
    running_means=True,
)
