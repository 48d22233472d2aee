"""verl: its console, and its file logger's JSON lines."""

from runlore.engines.engine import Engine

VERL = Engine(
    "verl",
    "verl",
    signs=[r"\bstep:# - [\w./@-]+:", r"^actor/pg_loss$", r"^critic/(?:score|rewards)/mean$"],
    package="verl/",
    roles={
        **dict.fromkeys(["critic/score/mean", "critic/rewards/mean"], "reward"),
        **dict.fromkeys(["actor/entropy", "actor/entropy_loss"], "entropy"),
        "actor/lr": "learning_rate",
        "actor/grad_norm": "grad_norm",
        "actor/kl_loss": "kl",
        "response_length/mean": "completion_length",
        "response_length/clip_ratio": "clipped_share",
        "response_length/max": "completions/max_length",
        "timing_s/step": "step_time",
    },
    settings={
        "learning_rate": "`actor_rollout_ref.actor.optim.lr`",
        "warmup_steps": "`actor_rollout_ref.actor.optim.lr_warmup_steps`",
        "max_steps": "`trainer.total_training_steps`",
        "max_grad_norm": "`actor_rollout_ref.actor.grad_clip`",
        "per_device_train_batch_size": "`actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu`",
        "gradient_accumulation_steps": "",
        "max_completion_length": "`data.max_response_length`",
        "beta": "`actor_rollout_ref.actor.kl_loss_coef`",
        "temperature": "`actor_rollout_ref.rollout.temperature`",
        "log_completions": "`trainer.rollout_data_dir`",
        "resume_from_checkpoint": "`trainer.resume_mode`",
    },
    planned_steps=r"Total (?:training )?steps: (\d+)",
    ends=r"Final validation metrics",
)
