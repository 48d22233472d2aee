"""What is usual for a kind of run, and the changes that several rules advise."""

import math

import numpy as np

from runlore import outcomes
from runlore.recover import Facts
from runlore.recover.objective import PREFERENCE
from runlore.report import Action, Do, Scale, Set

_VOCABULARIES = (30_522, 32_000, 49_152, 50_257, 65_024, 100_352, 128_256, 151_936, 200_064, 256_000)
# A sample of 128 tokens costs this many operations in a model of about two million weights.
_SMALL_MODEL_FLOPS = 1.5e9


def blind_guess(loss: float, within: float) -> int | None:
    """The usual vocabulary size among which a guess has this loss."""
    size = min(_VOCABULARIES, key=lambda size: abs(loss - math.log(size)))
    return size if abs(loss / math.log(size) - 1) <= within else None


def _is_small(facts: Facts) -> bool:
    state = facts.run.state
    flops, samples = state.stated.get("total_flos"), (state.global_step or 0) * (state.train_batch_size or 0)
    # Under ZeRO-3 a large model counts few operations too, but does not start untrained.
    is_untrained = bool(len(facts.loss)) and facts.loss.values[0] > 3.5
    return is_untrained and isinstance(flops, int | float) and 0 < flops < _SMALL_MODEL_FLOPS * samples


def is_new_model(facts: Facts) -> bool:
    opening = facts.loss.between(0, 3).values
    # A new model knows no batch better than another.
    is_even = len(opening) < 2 or (np.diff(opening) < 0.1 * opening[0]).all()
    is_guess = facts.from_start and len(facts.loss) and is_even and blind_guess(facts.loss.values[0], 0.03)
    return bool(is_guess) or _is_small(facts)


def usual_rates(facts: Facts) -> tuple[str, float, float]:
    """The kind of run, and the lowest and highest of its usual peak rates under Adam."""
    if not facts.run.is_trainers:
        # The optimiser is unknown, and SGD's rates are a thousand times Adam's.
        return "any training", 1e-5, 0.3
    if facts.is_reinforcement:
        return "reinforcement learning", 1e-6, 1e-5
    if facts.objective in PREFERENCE:
        return "preference training", 5e-7, 5e-5
    if is_new_model(facts):
        # New weights have to move by about their own size, so a shorter run needs a higher rate.
        steps = facts.progress.planned_steps or facts.run.last_step or 1
        rate = float(f"{min(max(1.5 / steps, 6e-4), 5e-3 if _is_small(facts) else 1e-3):.1g}")
        return "training from scratch", rate, rate
    return "fine-tuning", 2e-5, 2e-4


def had_withstood(facts: Facts, step: int) -> bool:
    """Whether the run had withstood a clearly higher rate before this step, so that it is not to blame."""
    rates = facts.run.signal("learning_rate").finite.between(0, step).values
    return bool(len(rates)) and bool(rates[-1] < 0.8 * rates.max())


def bf16(facts: Facts) -> list[Action]:
    """Nothing, where the arguments show that the run is not in fp16."""
    if not facts.run.is_trainers:
        return [Do("If it trains in fp16, use `bf16`.")]
    fp16 = facts.recipe.get("fp16")
    is_off = (fp16 and not fp16.value) or facts.setting("bf16")
    return [] if is_off else [Set("bf16", True), Set("fp16", False)]


def shorter_warmup(facts: Facts, steps: int | None) -> list[Action]:
    """A twentieth of a run of this length. A count of steps means the same in every release."""
    if not steps:
        return [Do("Warm up over a twentieth of the run.")]
    kind = facts.recipe.get("lr_scheduler_type")
    # The constant schedule ignores any warmup.
    schedule = [Set("lr_scheduler_type", "constant_with_warmup")] if kind and kind.value == "constant" else []
    return [Set("warmup_steps", math.ceil(0.05 * steps)), *schedule]


def shorter_run(facts: Facts, steps: int, gloss: str = "") -> list[Action]:
    """By `max_steps`, which overrides `num_train_epochs`, and with a warmup that still fits."""
    if facts.run.counts_epochs:
        is_longer = facts.progress.status == "finished" and (facts.progress.epochs or 0) > facts.run.last_step
        counts_from_zero = is_longer or bool(facts.loss.between(0, 0))
        return [Set("num_train_epochs", max(1, steps + counts_from_zero))]
    if (
        not facts.run.has_steps
        or not steps
        or (not facts.run.is_trainers and facts.run.state.num_train_epochs)
    ):
        return [Do(f"Train for less long{f': {gloss}' if gloss else ''}.")]
    return [
        Set("max_steps", steps, gloss),
        *(shorter_warmup(facts, steps) if facts.warmup_end > 0.3 * steps else []),
    ]


def stronger_penalty(facts: Facts) -> Action:
    name = "kl_coef" if "objective/kl" in facts.run else "beta"
    return Set(name, 0.04) if facts.setting(name) == 0 else Scale(name, 2)


def evaluate_by_steps(facts: Facts) -> str:
    if not facts.run.is_trainers:
        return "Log a held-out loss or score"
    name = "evaluation_strategy" if facts.release.before(4, 41) else "eval_strategy"
    return f"Add an `eval_dataset` and an `{name}`"


def checkpoint_to_prefer(facts: Facts, best: int) -> Do:
    """For an evaluation that was best at that step. The task's score may favour a later one."""
    peak = outcomes.best_step(facts.score) if facts.scores else 0
    if outcomes.later_best_score(facts, best) is not None:
        return Do(f"Choose the checkpoint by {facts.score.name}, which is best at {facts.at(peak)}.")
    if peak > best:
        return Do(
            f"Prefer the checkpoint of {facts.at(best)} or, by {facts.score.name}, of {facts.at(peak)}."
        )
    later = ", and stop if it gets worse still" * (facts.progress.status == "unfinished")
    return Do(f"Prefer the best checkpoint to the last{later}.")
