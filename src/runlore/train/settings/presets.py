"""New models on data that needs no download. Each kind's tiny one takes a few minutes on two cores."""

from typing import Any

_TINY_MODEL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}

TINY: dict[str, dict[str, Any]] = {
    "pretrain": {
        "model": {**_TINY_MODEL, "vocab_size": 1024},
        "data": {"builtin": "python-help", "held_out": 200},
        "recipe": {
            "learning_rate": 2e-3,
            "warmup_steps": 40,
            "max_steps": 600,
            "per_device_train_batch_size": 16,
            "max_length": 64,
            "weight_decay": 0.1,
        },
    },
    "sft": {
        "model": {**_TINY_MODEL, "vocab_size": 320},
        "data": {"builtin": "digit-lists", "held_out": 300, "score": "exact_match"},
        "recipe": {
            "learning_rate": 2e-3,
            "warmup_steps": 50,
            "max_steps": 800,
            "per_device_train_batch_size": 32,
            "max_length": 64,
        },
    },
    "ppo": {
        "model": {**_TINY_MODEL, "vocab_size": 420},
        "data": {"builtin": "reviews", "held_out": 400},
        "reward": {"functions": ["runlore.train.rl.reviews:praise"]},
        "recipe": {
            "warm_start_steps": 120,
            "learning_rate": 1e-4,
            "warmup_steps": 10,
            "max_steps": 200,
            "per_device_train_batch_size": 32,
            "max_completion_length": 16,
            "kl_coef": 0.3,
        },
    },
    "grpo": {
        "model": {**_TINY_MODEL, "hidden_size": 64, "vocab_size": 480},
        "data": {"builtin": "screens", "held_out": 640},
        "recipe": {
            "warm_start_steps": 700,
            "learning_rate": 3e-4,
            "warmup_steps": 10,
            "max_steps": 60,
            "per_device_train_batch_size": 64,
            "max_completion_length": 32,
            "eval_steps": 30,
        },
    },
    "world-action": {
        "model": {"image_size": 16, "patch_size": 4, "hidden_size": 96, "num_hidden_layers": 3},
        "data": {"builtin": "reach", "environment": "runlore/Reach-v0", "test_episodes": 100},
        "recipe": {
            "learning_rate": 2e-3,
            "warmup_steps": 60,
            "max_steps": 1200,
            "per_device_train_batch_size": 32,
            "eval_steps": 300,
        },
    },
}

_METAWORLD = {
    "model": {
        "image_size": 64,
        "patch_size": 16,
        "latent_size": 40,
        "hidden_size": 96,
        "num_hidden_layers": 3,
        "blocks": 1,
        "sampling_steps": 4,
    },
    "data": {"builtin": "metaworld", "environment": "runlore/MetaWorld-v0", "test_episodes": 80},
    "recipe": {"learning_rate": 2e-3, "max_steps": 6000, "per_device_train_batch_size": 32},
}
_SCREENS = {
    "model": {**_TINY_MODEL, "hidden_size": 64},
    "data": {"builtin": "drawn-screens", "held_out": 1000},
    "recipe": {
        "warm_start_steps": 1500,
        "warm_start_learning_rate": 2e-3,
        "learning_rate": 1e-4,
        "warmup_steps": 10,
        "max_steps": 150,
        "per_device_train_batch_size": 128,
        "max_completion_length": 8,
        "max_length": 256,
        "eval_steps": 50,
    },
}
PRESETS = {"tiny": TINY, "screens": {"grpo": _SCREENS}, "metaworld": {"world-action": _METAWORLD}}
