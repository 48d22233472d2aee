"""OpenRLHF's console. Its options were renamed, and these are the present ones."""

from runlore.engines.engine import Engine

OPENRLHF = Engine(
    "openrlhf",
    "OpenRLHF",
    signs=[r"^(?:act_lr|actor_lr|gpt_loss)$"],
    package="openrlhf/",
    roles={
        "gpt_loss": "loss",
        **dict.fromkeys(["actor_lr", "act_lr"], "learning_rate"),
        **dict.fromkeys(["response_length", "gen_len", "glen"], "completion_length"),
        "rm": "reward",
        **dict.fromkeys(["act_loss", "cri_loss", "critic_loss", "return", "ret"], "none"),
    },
    settings={
        "learning_rate": "`--actor.adam.lr`",
        "warmup_steps": "",
        "max_grad_norm": "`--actor.max_norm`",
        "bf16": "`--ds.param_dtype bf16`",
        "per_device_train_batch_size": "`--train.micro_batch_size`",
        "gradient_accumulation_steps": "",
        "resume_from_checkpoint": "`--ckpt.load_enable`",
    },
)
