"""Hugging Face's Trainer, with TRL and their wrappers. The recipe's names are its own."""

from runlore.engines.engine import Engine

TRANSFORMERS = Engine(
    "transformers",
    "the Trainer",
    signs=[
        r"^(?:train/|eval[/_])?(?:(?:train|eval)[/_]runtime|total_flos|mean_token_accuracy|num_input_tokens_seen)$",
        r"^(?:train/|eval[/_])?(?:rewards/\w|objective/|ppo/\w+/|completions/|reward_std$)",
        r"^(?:train/global_step|current_steps|global_step/max_steps)$",
        (
            r"^(?:train/)?learning_rate$",
            r"^(?:train/)?epoch$",
            r"^(?:train/loss|step|eval_loss|grad_norm)$",
            r"\A(?![\s\S]*^(?:line [^{\n]*|val[_/]loss|file metrics\.csv)$)",
        ),
        r"\{(?![^}]*'(?:val|valid|test|train)_(?:loss|acc))[^}]*'(?:eval_)?loss':",
        # The header of its table in a notebook or a model card.
        r"^line \W*(?-i:(?:Step|Epoch)\W+Training Loss|Training Loss\W+Epoch)[^#\n]*$",
    ],
    package="transformers/trainer|trl/",
    roles={"entropy/mean": "entropy"},
    lines={r".*KL divergence is starting to become negative: (-#).*": r"{'objective/kl': \1}"},
)
