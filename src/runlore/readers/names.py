"""The Trainer's own name for a metric, from what trackers, other trainers and spreadsheets call it."""

import re
from collections.abc import Collection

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
    "step": ("trainer/global_step", "steps", "iteration", "iter", "_step"),
    "loss": ("training_loss", "loss_step", "train_loss_step", "loss/train", "train_loss", "train_loss_epoch"),
    "eval_loss": ("val_loss", "valid_loss", "validation_loss", "val/loss", "loss/val", "val_loss_epoch"),
    "eval_accuracy": ("val_accuracy", "val_acc"),
    "elapsed_time": ("_runtime",),
    "grad_norm": ("gradient_norm", "actor/grad_norm"),
    "learning_rate": ("actor/lr",),
    "reward": ("critic/score/mean", "critic/rewards/mean"),
    "kl": ("actor/kl_loss",),
    "entropy": ("actor/entropy", "actor/entropy_loss"),
    "completions/mean_length": ("response_length/mean",),
    "completions/clipped_ratio": ("response_length/clip_ratio",),
    "completions/max_length": ("response_length/max",),
    "step_time": ("timing_s/step",),
}
# A log has one of these, or another trainer's name for it.
MARKS = ("loss", "eval_loss", "reward", "learning_rate", "grad_norm", "objective/kl", "rewards/chosen")
# Columns that say whose row it is, where a table holds several runs or both training and held-out rows.
RUN_LABELS = ("run_name", "run", "run_id", "run_uuid", "experiment")
SPLIT_LABELS = ("split", "phase", "mode", "stage", "subset")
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


def usual_names(names: Collection[str]) -> dict[str, str]:
    """A new name for each of a log's names that is worth keeping."""
    renamed = {name: _plain(name) for name in names}
    present = set(renamed.values())
    spellings = {usual: [*SPELLINGS.get(usual, ()), *others] for usual, others in _OTHER_SPELLINGS.items()}
    spellings["learning_rate"] += sorted(filter(_LIGHTNING_RATE.fullmatch, present))
    if "train_runtime" in present:
        # Beside the rest of the Trainer's summary, it is the mean of the whole run.
        spellings["loss"].remove("train_loss")
    if "current_steps" in present:
        spellings["rewards/accuracies"] = ["accuracy"]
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
    return {name: new for name, new in renamed.items() if new not in _DROPPED}


def _plain(name: str) -> str:
    name = name.strip()
    folded = re.sub(r"\s+", "_", name.lower())
    # A header in capitals was typed or styled so; a capital inside a name is the name's own.
    if name.isupper() or name.istitle() or name == name.capitalize() or " " in name or folded in MARKS:
        name = folded if "gib)" not in folded else name
    prefix = next((prefix for prefix in _PREFIXES if name.startswith(prefix)), None)
    return _PREFIXES[prefix] + name.removeprefix(prefix) if prefix else name
