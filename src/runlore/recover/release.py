"""Dates the transformers release that wrote a log, from what it has and lacks."""

import numpy as np

from runlore.recover.rate import RateHistory
from runlore.report import Release
from runlore.run import Run
from runlore.schedules import DEEPSPEED_KINDS
from runlore.stats import Floats

Version = tuple[int, int]

# Older releases named these, and current ones refuse them.
RETIRED_OPTIMISERS = ("adamw_hf", "adamw_apex_fused")
# Top-level fields, each with the last release without it and the first with it.
_FIELDS: dict[str, tuple[Version, Version]] = {
    "is_hyper_param_search": ((3, 4), (3, 5)),
    "logging_steps": ((4, 31), (4, 32)),
    "train_batch_size": ((4, 35), (4, 36)),
    "stateful_callbacks": ((4, 40), (4, 41)),
    "best_global_step": ((4, 49), (4, 50)),
}


def date_release(run: Run, rates: RateHistory) -> Release:
    if run.source.format == "console":
        return Release(oldest=(5, 0)) if run.digits else Release()
    fields = run.state.fields
    if not fields >= {"best_metric", "is_world_process_zero"}:
        return Release()
    whole = "trial_name" in fields or "truncated" not in run.source.repairs
    oldest = [(3, 4), *(first for name, (_, first) in _FIELDS.items() if name in fields)]
    # Keys are sorted, so a cut file has lost only those after its history.
    newest = [
        last for name, (last, _) in _FIELDS.items() if name not in fields and (whole or name < "log_history")
    ]
    hints = _row_hints(run, rates)
    # Subclasses write their own rows, so a row's hint counts only within what the fields allow.
    for first, _ in hints:
        if first and first <= min(newest, default=first):
            oldest.append(first)
    newest += [last for _, last in hints if last and last >= max(oldest)]
    if newest and min(newest) < max(oldest):
        return Release(max(oldest))
    return Release(max(oldest), min(newest, default=None))


def _row_hints(run: Run, rates: RateHistory) -> list[tuple[Version | None, Version | None]]:
    """Bounds from the newest rows: a resumed file keeps older ones."""
    hints: list[tuple[Version | None, Version | None]] = []
    loss, epoch = run.signal("loss").finite.values[-20:], run["epoch"].finite.values[-20:]
    if run.summaries:
        hints.append(((4, 7) if "train_loss" in run.summaries[-1] else (4, 2), None))
    if "grad_norm" in run.roles:
        hints.append(((4, 38), None))
    if "eval_model_preparation_time" in run:
        hints.append(((4, 43), None))
    if not _rounded(epoch, 2):
        hints.append(((4, 40), None))
    if (loss != 0).sum() > 2 and _rounded(loss, 4):
        hints.append(((4, 2), (4, 57)))
    # ms-swift, which logs the memory, writes its own losses.
    elif "best_global_step" in run.state.fields and not _rounded(loss, 8) and "memory" not in run.roles:
        hints.append(((5, 0), None))
    if rates.fit and rates.fit.offset == 1 and rates.fit.schedule.kind not in DEEPSPEED_KINDS:
        stated = (
            rates.recipe["lr_scheduler_type"].certainty == "exact" and rates.fit.schedule.kind != "constant"
        )
        # A skipped step delays the rates just as 4.51 does.
        hints += [((4, 51), None)] if stated and not rates.skips else []
    return hints


def _rounded(values: Floats, decimals: int) -> bool:
    return bool((np.abs(values - values.round(decimals)) < 1e-12).all())
