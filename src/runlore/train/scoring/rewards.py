"""What a policy is paid, when it samples as it did in training."""

from typing import Any

import numpy as np

from runlore.train.kinds.grpo import weights_of
from runlore.train.rl.rewards import load_rewards, paid
from runlore.train.scoring.subject import Subject, mean_of


def score(subject: Subject) -> dict[str, Any]:
    recipe, functions = subject.run.recipe, load_rewards(subject.run.reward)
    weights = weights_of(getattr(recipe, "reward_weights", {}), functions, subject.launch.say)
    batches = list(subject.batches(list(zip(*subject.answers(recipe.temperature), strict=True))))
    table = np.array(
        [[value for batch in batches for value in paid(f, *zip(*batch, strict=True))] for f in functions]
    )
    parts = {function.__name__: float(row.mean()) for function, row in zip(functions, table, strict=True)}
    return mean_of("reward", (np.array(weights) @ table).tolist()) | {
        "greater_is_better": True,
        "rewards": parts,
    }
