"""The Trainer's name for a metric, from what trackers, engines, spreadsheets or the user call it."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import get_args

from runlore.engines import PLAIN, Engine
from runlore.errors import RunloreError
from runlore.roles import ANY_SCORE, UNUSED, Role, direction_of, is_held_out, role_of, usual_key
from runlore.words import listing, suggestion

# The usual name first; another is renamed to it only where the usual one is absent.
SPELLINGS = {
    "step": ("global_step", "current_steps"),
    "learning_rate": ("lr", "ppo/learning_rate"),
    "mean_token_accuracy": ("token_acc",),
    "eval_mean_token_accuracy": ("eval_token_acc",),
    "completions/mean_length": ("completion_length",),
}
# Outside a trainer state, these too.
_OTHER_SPELLINGS = {
    "step": (
        "trainer/global_step", "steps", "iteration", "iter", "iterations", "iters", "itr", "timesteps",
        "timestep", "num_updates", "batch", "episode", "round", "_step",
    ),
    "epoch": ("epochs",),
    "loss": ("training_loss", "loss_step", "train_loss_step", "loss/train", "train_loss", "train_loss_epoch"),
    "eval_loss": ("val_loss", "valid_loss", "validation_loss", "val/loss", "loss/val", "val_loss_epoch"),
    "eval_accuracy": ("val_accuracy", "val_acc"),
    "elapsed_time": ("_runtime",),
    "grad_norm": ("gradient_norm",),
}  # fmt: skip
_COUNTERS = {"step", "epoch", *SPELLINGS["step"], *_OTHER_SPELLINGS["step"], *_OTHER_SPELLINGS["epoch"]}
# Columns that say whose row it is, where a table holds several runs, splits or metrics.
RUN_LABELS = ("run_name", "run", "run_id", "run_uuid", "experiment", "fold")
SPLIT_LABELS = ("split", "phase", "mode", "stage", "subset")
KEY_LABELS = ("key", "tag", "metric", "name")
_PREFIXES = {
    "train/": "",
    "eval/": "eval_",
    "test/": "test_",
    "val-core/": "eval_",
    "val/test_score/": "eval_",
}
_LIGHTNING_RATE = re.compile(r"lr-\w+(?:/pg1)?")
# Counters that say nothing once the step and the time are known.
_DROPPED = ("_step", "_timestamp", "percentage", "training/global_step", "unnamed:_0", "index", "")
_FOLDED = ("loss", "eval_loss", "reward", "learning_rate", "grad_norm", "objective/kl", "rewards/chosen")
_TELLING = (
    "loss",
    "eval_loss",
    "score",
    "reward",
    "chosen_reward",
    "accuracy",
    "kl",
    "grad_norm",
    "learning_rate",
)

ROLES = (*get_args(Role), "step", "epoch", "none")
# Every reader names its keys here, so the user's word need not be handed down through each.
_asked: ContextVar[Mapping[str, str]] = ContextVar("asked")


@contextmanager
def taking(roles: Mapping[str, str]) -> Iterator[None]:
    """Inside, each of these keys is read as having that role."""
    token = _asked.set(checked_roles(roles))
    try:
        yield
    finally:
        _asked.reset(token)


def checked_roles(roles: Mapping[str, str]) -> Mapping[str, str]:
    if not isinstance(roles, Mapping) or not all(
        isinstance(text, str) for pair in roles.items() for text in pair
    ):
        raise RunloreError("metrics takes a role for each key, as in {'cost': 'loss'}")
    for key, role in roles.items():
        if role not in ROLES:
            raise RunloreError(
                f"there is no role {role!r} for {key}.{suggestion(role, ROLES)} The main ones are "
                f"{listing([*ROLES[:6], *ROLES[-3:]], 9)}."
            )
    return roles


def asked_roles() -> Mapping[str, str]:
    return _asked.get({})


def is_label(name: str) -> bool:
    return isinstance(name, str) and plain(name) in (*RUN_LABELS, *SPLIT_LABELS, *KEY_LABELS)


def is_counter(name: str) -> bool:
    return plain(name) in _COUNTERS


def is_telling(name: str) -> bool:
    """Whether a log that has this key, by its usual name, has something to judge."""
    return (role_of(name) or ("", 0))[0] in _TELLING


def usual_names(names: Collection[str], engine: Engine = PLAIN) -> dict[str, str]:
    """A new name for each of a log's names that is worth keeping."""
    logged = {folded(name): name for name in names}
    roles = {logged[folded(key)]: role for key, role in engine.roles.items() if folded(key) in logged}
    renamed = _with_roles({name: plain(name) for name in names}, roles)
    present = set(renamed.values())
    spellings = {usual: [*SPELLINGS.get(usual, ()), *others] for usual, others in _OTHER_SPELLINGS.items()}
    spellings["learning_rate"] = [
        *SPELLINGS["learning_rate"],
        *sorted(filter(_LIGHTNING_RATE.fullmatch, present)),
    ]
    if "train_runtime" in present:
        # Beside the rest of the Trainer's summary, it is the mean of the whole run.
        spellings["loss"].remove("train_loss")
    if "current_steps" in present:
        spellings["rewards/accuracies"] = ["accuracy"]
    if engine.name == "transformers":
        spellings["step"].remove("episode")
    if any(name.startswith("train/") for name in names):
        # W&B counts the Trainer's calls, not its steps.
        spellings["step"].remove("_step")
    # Where a tracker keeps a counter of its own, the trainer's is the step.
    if counter := next((name for name in ("global_step", "trainer/global_step") if name in present), None):
        renamed = {name: new for name, new in renamed.items() if new != "step"}
        present, spellings["step"] = present - {"step"}, [counter]
    for usual, others in spellings.items():
        if usual not in present and (other := next((name for name in others if name in present), None)):
            renamed = {name: usual if new == other else new for name, new in renamed.items()}
    kept = {name: new for name, new in renamed.items() if new not in _DROPPED or name in asked_roles()}
    return as_asked(kept)


def as_asked(names: dict[str, str]) -> dict[str, str]:
    """With the roles that the user gave, which no other key then has."""
    for key, role in asked_roles().items():
        own = next((name for name in names if name == key), None)
        if own := own or next((n for n, new in names.items() if plain(key) in (new, plain(n))), None):
            rivals = {name: "none" for name, new in names.items() if (role_of(new) or [None])[0] == role}
            names = _with_roles(names, rivals | {own: role})
    return names


def _with_roles(names: dict[str, str], roles: Mapping[str, str]) -> dict[str, str]:
    names, given = dict(names), set()
    for key, role in roles.items():
        if key in names and role not in given:
            new = key + UNUSED if role == "none" else _name_for(key, role)
            names = {name: name + UNUSED if other == new else other for name, other in names.items()}
            names[key] = new
            given |= {role} - {"none"}
    return names


def _name_for(key: str, role: str) -> str:
    if role != "score":
        return role if role in ("accuracy", "memory") else usual_key(role)
    name = plain(key) if is_held_out(key) else f"eval_{key.removeprefix('metrics/')}"
    return name if direction_of(name) and (role_of(name) or [None])[0] == "score" else ANY_SCORE


def folded(name: str) -> str:
    """The same for a name in any letter case, and with spaces for its underscores."""
    return re.sub(r"\s+", "_", name.strip().lower())


def plain(name: str) -> str:
    name = name.strip().removesuffix("#").rstrip()
    # A header in capitals was typed or styled so; a capital inside a name is the name's own.
    is_styled = name.isupper() or name.istitle() or name == name.capitalize() or " " in name
    if (is_styled or folded(name) in _FOLDED) and "gib)" not in folded(name):
        name = folded(name)
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    return _PREFIXES[prefix] + name.removeprefix(prefix) if prefix else name
