"""LeRobot's console."""

from runlore.engines.engine import Engine

LEROBOT = Engine(
    "lerobot",
    "LeRobot",
    signs=[(r"^smpl$", r"^grdn$")],
    package="lerobot/",
    roles={"grdn": "grad_norm", "epch": "epoch"},
    settings={
        "learning_rate": "`--policy.optimizer_lr`",
        "warmup_steps": "`--policy.scheduler_warmup_steps`",
        "max_steps": "`--steps`",
        "schedule_steps": "`--policy.scheduler_decay_steps`",
        "max_grad_norm": "`--policy.optimizer_grad_clip_norm`",
        "bf16": "`--policy.use_amp=false`",
        "per_device_train_batch_size": "`--batch_size`",
        "gradient_accumulation_steps": "",
        "dataloader_num_workers": "`--num_workers`",
        "resume_from_checkpoint": "`--resume=true`",
    },
    planned_steps=r"cfg\.steps=(\d+)",
    ends=r"End of training",
    rounded_steps=True,
)
