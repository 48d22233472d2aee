"""What each logged metric is for, told from its key. Code above the readers asks for roles, not keys."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from runlore.series import Series

Role = Literal[
    "loss", "eval_loss", "score", "reward", "learning_rate", "grad_norm", "kl", "entropy", "step_time",
    "memory", "accuracy", "token_accuracy",
    # Of preference pairs.
    "chosen_reward", "rejected_reward", "margin", "chosen_logp", "rejected_logp",
    # Of sampled completions.
    "reward_std", "zero_std_share", "completion_length", "clipped_share", "sampler_ratio", "sampler_gap",
]  # fmt: skip

# A row that holds one of these was logged by a training step.
TRAINING_ROLES: tuple[Role, ...] = ("loss", "learning_rate", "reward", "kl", "grad_norm", "chosen_reward")

# The name of a held-out score whose own name tells nothing. Higher is better.
ANY_SCORE = "eval_task_score"
# Ends the name of a metric that is to have no role, whatever its words.
UNUSED = " (unused)"
# Keys whose words do not tell their role, the most telling first.
_KNOWN_KEYS: dict[Role, tuple[str, ...]] = {
    "score": (ANY_SCORE,),
    "reward": ("reward", "objective/scores", "env/reward_mean", "objective/rlhf_reward"),
    "kl": ("kl", "objective/kl"),
    "entropy": ("entropy", "policy/entropy_avg"),
    "accuracy": ("rewards/accuracies",),
    "chosen_reward": ("rewards/chosen",),
    "rejected_reward": ("rewards/rejected",),
    "margin": ("rewards/margins", "margin"),
    "chosen_logp": ("logps/chosen",),
    "rejected_logp": ("logps/rejected",),
    "reward_std": ("reward_std",),
    "zero_std_share": ("frac_reward_zero_std",),
    "completion_length": ("completions/mean_length",),
    "clipped_share": ("completions/clipped_ratio",),
    "sampler_ratio": ("sampling/importance_sampling_ratio/mean",),
    "sampler_gap": ("sampling/sampling_logp_difference/mean",),
}
_KNOWN = {key: (role, rank) for role, keys in _KNOWN_KEYS.items() for rank, key in enumerate(keys)}
# What is left of a training key's words without the fillers.
_PHRASES: dict[str, Role] = {
    "loss": "loss", "reward": "reward", "lr": "learning_rate", "learning rate": "learning_rate",
    "grad norm": "grad_norm", "gradient norm": "grad_norm", "gnorm": "grad_norm", "kl": "kl",
    "entropy": "entropy", "accuracy": "accuracy", "acc": "accuracy", "token accuracy": "token_accuracy",
    "token acc": "token_accuracy", "gradnorm": "grad_norm", "cost": "loss",
    **dict.fromkeys(["return", "rew", "episode reward", "episode return", "episodic return"], "reward"),
    **dict.fromkeys(["ep reward", "ep return", "ep ret", "ep rew", "episodic reward"], "reward"),
}  # fmt: skip
TRAINING_WORDS = {"train", "training", "trn", "tr"}
_FILLERS = {
    *TRAINING_WORDS, "step", "epoch", "batch", "minibatch", "iter", "mean", "avg", "ave", "average", "total",
    "avr", "tot", "running", "current", "cur", "smoothed", "set", "charts", "metrics",
}  # fmt: skip
HELD_OUT_WORDS = {
    "eval", "evaluation", "evaluate", "evaluating", "val", "vali", "valid", "validation", "validate",
    "validating", "dev", "test", "testing", "heldout", "holdout", "va", "vld", "tst",
}  # fmt: skip
# A key with one of these describes a measurement, or a term that need not fall.
_ASIDES = {
    "std", "min", "max", "best", "runtime", "second", "time", "num", "count", "support", "thresh",
    "threshold", "scale", "weight", "coef", "len", "length", "ppo", "policy", "value", "pg", "vf", "aux",
}  # fmt: skip
# Scores that run from 0 to 1 or to 100, and others. Each with its direction, the more telling first.
_SHARES = {
    **dict.fromkeys(["f1", "accuracy", "accuracies", "acc", "success", "exact", "em", "iou", "miou"], 1),
    **dict.fromkeys(["dice", "map", "auc", "auroc", "matthews", "mcc", "r2", "pearson", "pearsonr"], 1),
    **dict.fromkeys(["spearman", "spearmanr", "kappa", "bleu", "sacrebleu", "chrf", "meteor", "rouge"], 1),
    **dict.fromkeys(["rougel", "rougelsum", "qwk", "auprc"], 1),
    **dict.fromkeys(["ndcg", "mrr", "top", "prec"], 1),
    **dict.fromkeys(["wer", "cer", "eer", "per", "ter", "der", "error", "err"], -1),
    **dict.fromkeys(["recall", "precision"], 1),
}
_SCORES = _SHARES | {"reward": 1, "psnr": 1, "ssim": 1, "mse": -1, "rmse": -1, "mae": -1, "fid": -1}
_RANKS = {word: rank for rank, word in enumerate(_SCORES)}
# These also name classes and counts, as in `f1_PER` and `acc_per_class`.
_WEAK = {"per", "ter", "der", "error", "err", "top"}
ACCURACIES = ("accuracy", "acc", "top", "prec")
_STAND_INS = ("mse", "rmse", "mae", "nll", "ce", "bce", "epe", "ppl", "perplexity", "error", "objective")
_KINDS_OF_ACCURACY = ("sparse", "categorical", "binary")
_DIRECTIONS = _SCORES | {"loss": -1, "cost": -1, "perplexity": -1, "ppl": -1}
_TRAINING_DIRECTIONS = {"loss": -1, "reward": 1, "accuracy": 1, "token_accuracy": 1}
_USUAL_KEYS: dict[str, str] = {role: keys[0] for role, keys in _KNOWN_KEYS.items()}
_USUAL_KEYS |= {"score": "eval_accuracy", "token_accuracy": "mean_token_accuracy", "memory": "memory(GiB)"}
_WORD = re.compile(
    r"(?:train|valid|val|test|eval)(?=loss|acc)|[a-z]+(?=loss\b)|[A-Z]?[a-z]+\d*|[A-Z]+\d*(?![a-z])"
)


@dataclass(frozen=True, eq=False)
class Signal(Series):
    """A series with the key that it was logged under and what it is for."""

    name: str
    role: Role

    @property
    def direction(self) -> int:
        """1 where higher is better and -1 where lower is. A direction of 0 is drawn, never judged."""
        return (direction_of(self.name) or 1) if self.is_held_out else _TRAINING_DIRECTIONS.get(self.role, 0)

    @property
    def is_held_out(self) -> bool:
        return self.role in ("eval_loss", "score")

    @property
    def measure(self) -> str:
        """The word that says what is measured, such as "f1"."""
        return _measure(self.name)

    @property
    def full_scale(self) -> float | None:
        """1 or 100 for a score that is a share or a percentage."""
        is_score = self.role in ("score", "accuracy", "token_accuracy")
        if not is_score or self.measure not in _SHARES or {"squared", "absolute"} & {*words(self.name)}:
            return None
        # An error rate can pass 1, where a share of right answers cannot.
        if self.direction < 0:
            return 100 if 2 * (self.finite.values > 1.5).sum() > len(self.finite) else 1
        return 100 if 2 * (self.finite.values > 1.001).sum() >= max(len(self.finite), 1) else 1

    def only(self, series: Series) -> "Signal":
        """The same signal, with these rows."""
        return Signal(series.steps, series.values, self.name, self.role)


@lru_cache(maxsize=4096)
def words(key: str) -> tuple[str, ...]:
    """Split at marks, spaces and capitals, in lower case."""
    key = re.sub(r"(?<![A-Za-z])v(?=loss|acc)", "val_", key[:200].replace("IoU", "Iou").replace("mAP", "Map"))
    found = (word.lower() for word in _WORD.findall(key))
    plain = (word if word in ("f1", "r2") else word.rstrip("0123456789") for word in found)
    return tuple({"losses": "loss", "accu": "acc"}.get(word, word) for word in plain)


def usual_key(role: str) -> str:
    """What the Trainer and TRL log this role as."""
    return _USUAL_KEYS.get(role, role)


def is_held_out(key: str) -> bool:
    return not HELD_OUT_WORDS.isdisjoint(words(key))


def direction_of(key: str) -> int:
    """1 if by its name higher is better, -1 if lower is, and 0 if the name does not tell."""
    return _DIRECTIONS.get(_measure(key), 0)


def _measure(key: str) -> str:
    own = words(key)
    found = [word for word in own if word in _DIRECTIONS and (word != "per" or word == own[-1])]
    # The reward of one side of a pair, or of one function, has no better direction.
    found = [word for word in found if word != "reward" or _core(key) == ["reward"]]
    # `dice_loss` is a loss.
    found = ["loss"] * (own[-1:] == ("loss",)) + found
    return next((word for word in found if word not in _WEAK), found[0] if found else "")


def _core(key: str) -> list[str]:
    return [word for word in words(key) if word not in _FILLERS and word not in HELD_OUT_WORDS]


@lru_cache(maxsize=4096)
def role_of(key: str) -> tuple[Role, int] | None:
    """The role that a key could have, and its rank among others of that role: 0 is the plainest."""
    own, core, measure = words(key), _core(key), _measure(key)
    if key in _KNOWN:
        return _KNOWN[key]
    if key.endswith(UNUSED):
        return None
    if {"memory", "mem", "vram"} & {*own} and measure != "loss":
        return "memory", 0
    if _ASIDES & {*own}:
        return None
    if not is_held_out(key):
        if role := _PHRASES.get(" ".join(core)):
            return role, 10 * (len(own) > len(core)) + ("epoch" in own)
        if measure in ACCURACIES and len(core) <= 3 and {*core} <= {*ACCURACIES, *_KINDS_OF_ACCURACY}:
            return "accuracy", 50
        if measure in ACCURACIES and TRAINING_WORDS & {*own}:
            return "accuracy", 60
        if len(core) == 2 and core[0] == "lr":
            return "learning_rate", 50
        if len(core) == 1 and (core[0] in _STAND_INS or key.lower() in ("l1", "l2")):
            # It stands in for a loss that is not logged.
            return "loss", 200
        return ("loss", 100) if measure == "loss" else None
    rank = 100 * len(core) + 1000 * ("test" in own) + 50 * ("step" in own or "batch" in own)
    if measure in ("loss", "cost", "perplexity", "ppl"):
        return "eval_loss", rank + 2000 * (measure != "loss")
    # Token accuracy creeps up while a model overfits, so it does not count as a score of the task.
    if measure in _SCORES and "token" not in own:
        return "score", rank + _RANKS[measure] + 500 * (measure in ("recall", "precision"))
    return None


@lru_cache(maxsize=64)
def assign(keys: tuple[str, ...]) -> dict[Role, list[str]]:
    """The keys of each role, the most telling first."""
    ranks: dict[Role, dict[str, int]] = defaultdict(dict)
    for key in keys:
        if found := role_of(key):
            ranks[found[0]][key] = found[1]
    # Of several terms of a loss, none is the loss.
    terms = [rank for rank in ranks["loss"].values() if rank == 100]
    if min(ranks["loss"].values(), default=0) >= 100 and (len(terms) > 1 or ranks["reward"]):
        del ranks["loss"]
    roles = {role: sorted(own, key=own.__getitem__) for role, own in ranks.items() if own}
    if losses := roles.get("eval_loss"):
        # A held-out set has a run time of its own, and an auxiliary loss has none.
        timed = {key.removesuffix("runtime") for key in keys if key.endswith("runtime")}
        sets = [key for key in losses if key.startswith("eval_") and key.removesuffix("loss") in timed]
        peers = [key for key in losses if ranks["eval_loss"][key] == ranks["eval_loss"][losses[0]]]
        roles["eval_loss"] = sets if losses[0] in sets else peers if len(_core(losses[0])) > 1 else losses[:1]
    return roles


def is_loss_term(key: str) -> bool:
    """Whether it is a training loss or any part of one."""
    return (
        "loss" in words(key) and not is_held_out(key) and {"scale", "weight", "best"}.isdisjoint(words(key))
    )


def trains(key: str) -> bool:
    """Whether only a training step logs this key."""
    found = role_of(key)
    return found is not None and found[0] in TRAINING_ROLES and found[1] < 100


@lru_cache(maxsize=256)
def is_training_row(keys: tuple[str, ...]) -> bool:
    """Beside a run time, `train_loss` is the closing summary's mean."""
    return any(trains(key) for key in keys if key != "train_loss" or "train_runtime" not in keys)
