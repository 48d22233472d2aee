"""The planted faults, and the healthy controls."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lab import benches, world
from lab.benches import Bench, in_order, interrupted, resuming, with_jolt


@dataclass(frozen=True)
class Case:
    build: Callable[[Bench], Any]
    # Any of these names the fault. A control has none.
    rules: tuple[str, ...] = ()
    # The first step whose measurements the fault can touch.
    onset: int = 1
    abrupt: bool = False
    # The same set-up without the fault. Default: that objective's healthy run.
    clean: Callable[[Bench], Any] | None = None
    # Why no rule names it, where that is known.
    expected_miss: str = ""


def _masked(rows: list[dict]) -> list[dict]:
    return [{**row, "labels": [-100] * len(row["labels"])} for row in rows]


def _two_sources(bench: Bench, rows: int) -> tuple[list[dict], list[dict]]:
    def mixed(size: int) -> list[dict]:
        easy = world.chains(size // 2, bench.seed, choices=2, words=range(2, 33))
        return easy + world.chains(size // 2, bench.seed, choices=12, words=range(33, 64))

    return mixed(rows), mixed(128)


def _resumed(bench: Bench, *, spoil: Callable[[Any], None] = lambda _: None, **changes: Any) -> Any:
    saving = {"save_strategy": "steps", "save_steps": 150, **changes}
    checkpoint = interrupted(bench.supervised(**saving), 150)
    trainer = bench.supervised(**saving)
    spoil(trainer)
    return resuming(trainer, checkpoint)


def _forget_weights(trainer: Any) -> None:
    trainer._load_from_checkpoint = lambda *_: None


def _forget_optimizer(trainer: Any) -> None:
    load = trainer._load_optimizer_and_scheduler
    trainer._load_optimizer_and_scheduler = lambda path: (load(path), trainer.optimizer.state.clear())


def _forget_scheduler(trainer: Any) -> None:
    def load(path: str) -> None:
        trainer.optimizer.load_state_dict(torch.load(f"{path}/optimizer.pt", weights_only=True))

    trainer._load_optimizer_and_scheduler = load


def _pretrained(bench: Bench) -> Any:
    trainer = Bench(bench.folder, bench.models, bench.seed + 50).supervised(max_steps=40, warmup_steps=4)
    trainer.train()
    return trainer.model


def _lora(model: Any) -> Any:
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def _sawtooth(bench: Bench) -> Any:
    """Batches go from easy to hard and over again, as those grouped by length do."""
    easy, hard = (world.chains(4800, bench.seed, choices=choices) for choices in (3, 4))
    rows = [(hard if row % 16 < row // 16 % 10 else easy)[row] for row in range(4800)]
    return in_order(bench.supervised(rows))


_BLOW_UP, _LATE = ("divergence", "loss-spike"), range(120, 10**6)
_UNUSUAL = "learning-rate-unusual"

FAULTS = {
    "rate-too-high": Case(lambda b: b.supervised(learning_rate=3.0, warmup_steps=80), (*_BLOW_UP, _UNUSUAL)),
    "rate-100-times": Case(lambda b: b.supervised(learning_rate=1.0), (*_BLOW_UP, _UNUSUAL)),
    "rate-a-200th": Case(lambda b: b.supervised(learning_rate=5e-5), (_UNUSUAL,)),
    "rate-too-low": Case(lambda b: b.supervised(learning_rate=1e-6), ("not-learning", _UNUSUAL)),
    "blow-up": Case(lambda b: with_jolt(b.supervised(), range(120, 122), 3.0), _BLOW_UP, 121, True),
    "nan-batch": Case(
        lambda b: benches.with_nan(b.supervised(), range(120, 121)), ("nan-shown-as-zero-loss",), 120, True
    ),
    "masked-labels": Case(
        lambda b: b.supervised(_masked(world.chains(4800, b.seed))), ("all-labels-masked",), 1, True
    ),
    "masked-held-out-labels": Case(
        lambda b: b.supervised(held_out=_masked(world.chains(128, b.seed))), ("eval-loss-nan",), 30
    ),
    "frozen-graph": Case(
        lambda b: benches.with_frozen_graph(b.supervised(), _LATE), ("zero-gradient",), 120, True
    ),
    "overfitting": Case(
        lambda b: b.supervised(world.chains(64, b.seed)),
        ("overfitting",),
        # Of 30, 40, 50, 60 and 80 steps, the length that suits so few rows best.
        clean=lambda b: b.supervised(world.chains(64, b.seed), max_steps=50, warmup_steps=3),
    ),
    "unshuffled-sources": Case(
        lambda b: in_order(b.supervised(*_two_sources(b, 1600))), ("unshuffled-data",), 51
    ),
    "short-schedule": Case(
        lambda b: benches.with_schedule_of(b.supervised(), b.arguments.get("schedule_steps", 75)),
        ("schedule-length-mismatch",),
    ),
    "long-warmup": Case(lambda b: b.supervised(warmup_steps=500), ("warmup-too-long",)),
    "resume-without-optimiser": Case(
        lambda b: _resumed(b, save_only_model=True), ("lr-reset-after-resume",), 151, True
    ),
    "resume-without-moments": Case(
        lambda b: _resumed(b, spoil=_forget_optimizer),
        ("loss-jump-after-resume",),
        151,
        True,
        expected_miss=(
            "Adam's fresh start raises the loss by 4% for a few steps, which is no reason for an alarm"
        ),
    ),
    "resume-without-scheduler": Case(
        lambda b: _resumed(b, spoil=_forget_scheduler), ("lr-reset-after-resume",), 151, True
    ),
    "resume-without-weights": Case(
        lambda b: _resumed(b, spoil=_forget_weights), ("loss-jump-after-resume",), 151, True
    ),
    "dpo-beta-0": Case(lambda b: b.dpo(beta=0.0), ("dpo-stuck-at-ln2",), 1, True),
    "dpo-wrong-reference": Case(
        lambda b: b.dpo(reference=world.new_model(7)), ("dpo-reference-mismatch",), 1, True
    ),
    "dpo-rate-too-high": Case(
        lambda b: b.dpo(learning_rate=5e-2, beta=0.05),
        ("dpo-chosen-falling",),
        clean=lambda b: b.dpo(beta=0.05),
    ),
    "ppo-blow-up": Case(
        lambda b: with_jolt(b.ppo(), range(100, 101), 0.3), ("kl-explosion", "reward-collapse"), 101, True
    ),
    "ppo-random-reward": Case(lambda b: b.ppo(world.coin_toss), ("reward-flat",)),
    "ppo-dead-reward": Case(lambda b: b.ppo(world.tagged_answer), ("reward-flat",)),
    "grpo-dead-reward": Case(lambda b: b.grpo(world.tagged_answer), ("grpo-zero-reward-variance",)),
    "grpo-dead-component": Case(
        lambda b: b.grpo(world.praise, world.tagged_answer), ("reward-component-dead",)
    ),
    "grpo-length-cap": Case(lambda b: b.grpo(max_completion_length=6), ("completions-hit-cap",), 1, True),
    "grpo-blow-up-at-beta-0": Case(
        lambda b: with_jolt(b.grpo(beta=0.0), range(80, 81), 0.3),
        ("reward-collapse",),
        81,
        True,
        clean=lambda b: b.grpo(beta=0.0),
    ),
}

CONTROLS = {
    "cosine": Case(lambda b: b.supervised()),
    "linear": Case(lambda b: b.supervised(lr_scheduler_type="linear", warmup_steps=0)),
    "constant-rate": Case(lambda b: b.supervised(lr_scheduler_type="constant", learning_rate=5e-3)),
    "stable-then-decay": Case(
        lambda b: b.supervised(
            lr_scheduler_type="warmup_stable_decay", lr_scheduler_kwargs={"num_decay_steps": 60}
        )
    ),
    "accumulation": Case(lambda b: b.supervised(gradient_accumulation_steps=2, max_steps=150)),
    "no-clipping": Case(lambda b: b.supervised(max_grad_norm=0.0)),
    "long-plateau": Case(
        lambda b: b.supervised(world.chains(19_200, b.seed), max_steps=1200, eval_steps=200)
    ),
    "lora": Case(lambda b: b.supervised(model=_lora(_pretrained(b)), learning_rate=3e-3)),
    "rate-restarts": Case(
        lambda b: b.supervised(
            lr_scheduler_type="cosine_with_restarts", lr_scheduler_kwargs={"num_cycles": 3}
        )
    ),
    "slow-start": Case(lambda b: b.supervised(learning_rate=1e-3, warmup_steps=60)),
    "batch-of-one": Case(
        lambda b: b.supervised(*_two_sources(b, 1600), per_device_train_batch_size=1, learning_rate=5e-3)
    ),
    "one-hard-batch": Case(lambda b: benches.with_random_labels(b.supervised(), range(120, 121), 0.5)),
    "several-epochs": Case(lambda b: b.supervised(world.chains(1200, b.seed))),
    "shuffled-sources": Case(lambda b: b.supervised(*_two_sources(b, 1600))),
    "sawtooth": Case(_sawtooth),
    "whole-resume": Case(_resumed),
    "dpo": Case(lambda b: b.dpo()),
    "dpo-high-beta": Case(lambda b: b.dpo(beta=0.5)),
    "dpo-small-batch": Case(lambda b: b.dpo(per_device_train_batch_size=2)),
    "ppo": Case(lambda b: b.ppo()),
    "ppo-weak-penalty": Case(lambda b: b.ppo(recipe={"kl_coef": 0.03})),
    "grpo": Case(lambda b: b.grpo()),
    "grpo-rising-loss": Case(lambda b: b.grpo(loss_type="grpo", beta=0.1)),
    "grpo-beta-0": Case(lambda b: b.grpo(beta=0.0)),
    "grpo-idle-penalty": Case(lambda b: b.grpo(world.praise, world.overlong_penalty)),
}
