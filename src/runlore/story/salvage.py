"""Which checkpoint of a spoilt run to keep, and how much of the run was wasted."""

from collections.abc import Sequence

from runlore.outcomes import best_step
from runlore.recover import Facts
from runlore.report import Finding, Salvage
from runlore.rules import RULES
from runlore.words import duration, percent


def salvage(facts: Facts, findings: Sequence[Finding]) -> Salvage | None:
    # An evaluation bounds the onset of a fault less closely than the cause that it follows from.
    spoilt = [
        (RULES[f.rule].keeps and bool(f.caused_by), f.last_good_step, f.rule)
        for f in findings
        if f.reaches("warning") and f.last_good_step is not None
    ]
    if any(f.rule == "not-learning" and f.reaches("warning") for f in findings):
        # The best evaluation of a model that never learned is luck.
        spoilt = [item for item in spoilt if not RULES[item[2]].keeps]
    last = facts.run.last_step
    if not spoilt or facts.run.unit == "row" or not last:
        return None
    _, good, rule = min(spoilt)
    # A checkpoint from within the spike that led to the fault is no good either.
    cause = next(finding.caused_by for finding in findings if finding.rule == rule)
    spans = [span for f in findings if f.rule == cause and RULES[cause].shows for span in f.spans]
    good = max((first - 1 for first, _ in spans if 0 < first <= good), default=good)
    # A table can number its epochs from 0, and its first row then comes after a whole one.
    offset = int(facts.run.counts_epochs and RULES[rule].keeps and bool(facts.loss.between(0, 0)))
    offset *= any(f.rule == rule and "best_step" in f.evidence for f in findings)
    share = max(0.0, 1 - (good + offset) / (last + offset))
    speed = facts.progress.steps_per_second
    time = f" (about {duration((last - good) / speed)})" if speed and last > good else ""
    wasted = f"{percent(share)} of the run{time} was wasted"
    if not good + offset:
        return Salvage(0, None, False, share, f"{wasted}: no checkpoint is worth keeping.")
    known = facts.run.checkpoints
    best = facts.run.state.best_checkpoint_step
    saved = known if known is not None else [*([best] if best else []), *_on_save_grid(facts, good)]
    checkpoint = max((step for step in saved if step <= good), default=None)
    confirmed = checkpoint is not None and (known is not None or checkpoint == best)
    verb = "Keep" if RULES[rule].keeps else "Restart from"
    if checkpoint is not None:
        advice = f"{verb} checkpoint-{checkpoint}" + (
            "." if confirmed else ", which by `save_steps` was saved, if it is still there."
        )
    elif known is not None:
        advice = (
            f"No checkpoint from before then is left (the oldest is checkpoint-{known[0]}), so start again."
        )
    elif _saves_by_steps(facts) and good >= (facts.run.state.save_steps or 0):
        advice = "By `save_total_limit`, the checkpoints from before then were deleted."
    elif _saves_by_steps(facts):
        caveat = ", unless it saved each epoch" * (good + 1 > (facts.setting("steps_per_epoch") or 0))
        advice = f"With `save_steps={facts.run.state.save_steps}` nothing was saved by then{caveat}."
    else:
        advice = f"{verb} the last checkpoint saved by then; the log does not say which were."
    peak = best_step(facts.score) if facts.scores else 0
    if RULES[rule].keeps and peak > good:
        wasted = f"By held-out loss, {wasted}"
        advice += f" By {facts.score.name} alone, {facts.at(peak)} is better."
    held_out = next((one for one in facts.eval_losses if len(one.finite) > 1), None)
    if held_out and not facts.is_reinforcement and best_step(held_out) > good:
        wasted = f"Going by {rule}, {wasted}"
        advice += f" By {held_out.name} alone, {facts.at(best_step(held_out))} is better."
    return Salvage(good, checkpoint, confirmed, share, f"{wasted}, after {facts.at(good)}. {advice}")


def _saves_by_steps(facts: Facts) -> bool:
    """The state shows `save_steps` whatever the strategy, so its known checkpoints must bear it out."""
    state, strategy = facts.run.state, facts.run.given.get("save_strategy")
    if not state.save_steps or (strategy and strategy.value != "steps"):
        return False
    # Who evaluates each epoch and leaves `save_steps` at its default most likely saves each epoch too.
    evaluated = facts.run.signal("eval_loss").steps[:-1]
    if not strategy and state.save_steps == state.eval_steps == 500 and (evaluated % 500).any():
        return False
    known = [state.best_checkpoint_step, state.global_step if facts.progress.status == "unfinished" else None]
    return all(step % state.save_steps == 0 or step == state.max_steps for step in known if step)


def _on_save_grid(facts: Facts, step: int) -> list[int]:
    interval, limit = facts.run.state.save_steps, facts.run.given.get("save_total_limit")
    if not interval or step < interval or not _saves_by_steps(facts):
        return []
    rotated_out = limit and facts.run.last_step // interval - step // interval >= limit.value
    return [] if rotated_out else [step // interval * interval]
