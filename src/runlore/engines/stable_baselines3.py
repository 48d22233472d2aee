"""Stable-Baselines3: progress.csv, monitor.csv, and the console, which leaves off each key's section."""

from runlore.engines.engine import Engine

STABLE_BASELINES3 = Engine(
    "stable-baselines3",
    "Stable-Baselines3",
    signs=[
        r"^(?:time/)?total[_ ]timesteps$",
        r"^(?:rollout/)?ep_rew_mean$",
        r"^(?:train/)?policy_gradient_loss$",
        (r"^r$", r"^l$", r"^t$"),
    ],
    package="stable_baselines3/",
    roles={
        **dict.fromkeys(["rollout/ep_rew_mean", "ep_rew_mean", "ep_reward_mean", "eprewmean", "r"], "reward"),
        **dict.fromkeys(["time/total_timesteps", "total_timesteps"], "step"),
        **dict.fromkeys(["eval/mean_reward", "mean_reward"], "score"),
        # It can be negative, or rise as the agent improves.
        **dict.fromkeys(["train/loss", "loss"], "none"),
    },
    settings={
        "learning_rate": "`learning_rate`",
        "warmup_steps": "",
        "max_steps": "`total_timesteps`",
        "max_grad_norm": "`max_grad_norm`",
        "bf16": "",
        "per_device_train_batch_size": "`batch_size`",
        "gradient_accumulation_steps": "",
        "beta": "",
        "resume_from_checkpoint": "`load()` and `learn(reset_num_timesteps=False)`",
    },
)
