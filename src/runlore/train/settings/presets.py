"""Each kind's tiny preset: a new model on data that needs no download, in a few minutes on two cores."""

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
}
