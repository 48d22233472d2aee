"""A healthy run of each objective, and the ways to tamper with one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from lab import world

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
# TRL turns it on by default, and renamed it.
_NO_CHECKPOINTING = {"activation_checkpointing": False}
# Settings of a recipe that no TrainingArguments has.
_NO_ARGUMENTS = ("schedule_steps", "kl_coef")


@dataclass
class Bench:
    """Where a run takes place, and what watches it."""

    folder: Path
    models: Path
    seed: int = 0
    # These win over a case's own.
    arguments: dict[str, Any] = field(default_factory=dict)
    new_callbacks: Callable[[], list[Any]] = list

    def supervised(
        self, rows: Any = None, held_out: Any = None, *, model: Any = None, **changes: Any
    ) -> Trainer:
        values = {"max_steps": 300, "learning_rate": 1e-2, "warmup_steps": 15, "lr_scheduler_type": "cosine"}
        values |= {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 128}
        values |= {"eval_strategy": "steps", "eval_steps": 30}
        return self._watched(
            Trainer(
                model or world.new_model(self.seed),
                self._arguments(TrainingArguments, values | changes),
                train_dataset=rows or world.chains(9600, self.seed),
                eval_dataset=held_out or world.chains(128, self.seed + 100),
            )
        )

    def dpo(self, *, reference: Any = None, **changes: Any) -> Trainer:
        from datasets import Dataset
        from trl import DPOConfig, DPOTrainer

        values = {
            "max_steps": 120,
            "learning_rate": 1e-4,
            "warmup_steps": 6,
            "per_device_train_batch_size": 16,
        }
        values |= {"logging_first_step": True, **_NO_CHECKPOINTING}
        return self._watched(
            DPOTrainer(
                self._reviewer(),
                reference or self._reviewer(),
                self._arguments(DPOConfig, values | changes),
                train_dataset=Dataset.from_list(world.preferences(2000, self.seed)),
                processing_class=world.tokenizer(),
            )
        )

    def grpo(self, *rewards: Any, **changes: Any) -> Trainer:
        from datasets import Dataset
        from trl import GRPOConfig, GRPOTrainer

        values = {
            "max_steps": 120,
            "learning_rate": 5e-4,
            "warmup_steps": 5,
            "per_device_train_batch_size": 32,
        }
        values |= {"num_generations": 8, "max_completion_length": 14, "beta": 0.04, **_NO_CHECKPOINTING}
        return self._watched(
            GRPOTrainer(
                self._reviewer(),
                list(rewards or (world.praise, world.format_reward)),
                self._arguments(GRPOConfig, values | changes),
                train_dataset=Dataset.from_list(world.prompts(1000, self.seed)),
                processing_class=world.tokenizer(),
            )
        )

    def ppo(self, reward: Any = world.praise, *, recipe: dict | None = None, **changes: Any) -> Trainer:
        from runlore.train.rl.ppo_trainer import PpoTrainer
        from runlore.train.settings.kinds import PpoRecipe

        values = {
            "max_steps": 160,
            "learning_rate": 5e-4,
            "warmup_steps": 5,
            "per_device_train_batch_size": 32,
        }
        settings = {
            "max_completion_length": 14,
            "kl_coef": self.arguments.get("kl_coef", 0.1),
            "num_ppo_epochs": 2,
        }
        return self._watched(
            PpoTrainer(
                policy=self._reviewer(),
                rewards=[reward],
                recipe=PpoRecipe(**settings | (recipe or {})),
                args=self._arguments(TrainingArguments, values | {"remove_unused_columns": False} | changes),
                train_dataset=world.prompts(6400, self.seed),
                processing_class=world.tokenizer(),
            )
        )

    def _reviewer(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(world.reviewer(self.models, self.seed))

    def _arguments(self, kind: Any, values: dict[str, Any]) -> Any:
        own = {name: value for name, value in self.arguments.items() if name not in _NO_ARGUMENTS}
        return kind(str(self.folder), **QUIET | {"seed": self.seed} | values | own)

    def _watched(self, trainer: Trainer) -> Trainer:
        trainer.remove_callback(PrinterCallback)
        for callback in self.new_callbacks():
            trainer.add_callback(callback)
        return trainer


def with_loss(trainer: Trainer, steps: range, change: Callable[[Any], Any]) -> Trainer:
    """Passes the loss of these steps through `change`."""
    compute = trainer.compute_loss

    def changed(model: Any, *arguments: Any, **options: Any) -> Any:
        loss = compute(model, *arguments, **options)
        return change(loss) if model.training and trainer.state.global_step + 1 in steps else loss

    trainer.compute_loss = changed
    return trainer


def with_nan(trainer: Trainer, steps: range) -> Trainer:
    return with_loss(trainer, steps, lambda loss: loss * torch.nan)


def with_frozen_graph(trainer: Trainer, steps: range) -> Trainer:
    return with_loss(trainer, steps, lambda loss: loss.detach().requires_grad_())


def with_random_labels(trainer: Trainer, steps: range, share: float = 1) -> Trainer:
    train = trainer.training_step

    def changed(model: Any, inputs: Any, *arguments: Any) -> Any:
        if trainer.state.global_step + 1 in steps:
            labels = inputs["labels"]
            wrong = torch.randint_like(labels, len(world.WORDS))
            inputs = {**inputs, "labels": torch.where(torch.rand(labels.shape) < share, wrong, labels)}
        return train(model, inputs, *arguments)

    trainer.training_step = changed
    return trainer


def with_jolt(trainer: Trainer, steps: range, rate: float) -> Trainer:
    """Takes these steps at another rate, unseen by the scheduler and the log."""

    class Jolt(TrainerCallback):
        def on_pre_optimizer_step(
            self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any
        ) -> None:
            self.rates = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups if state.global_step + 1 in steps else ():
                group["lr"] = rate

        def on_optimizer_step(self, args: Any, state: Any, control: Any, optimizer: Any, **_: Any) -> None:
            for group, usual in zip(optimizer.param_groups, self.rates, strict=True):
                group["lr"] = usual

    trainer.add_callback(Jolt)
    return trainer


def with_schedule_of(trainer: Trainer, steps: int) -> Trainer:
    create = trainer.create_scheduler
    trainer.create_scheduler = lambda num_training_steps, **options: create(steps, **options)
    return trainer


def in_order(trainer: Trainer) -> Trainer:
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(trainer.train_dataset)
    return trainer


def interrupted(trainer: Trainer, step: int) -> str:
    """Trains up to a step, and gives the checkpoint that it saves there."""

    class Interrupt(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step == step:
                control.should_save = control.should_training_stop = True

    trainer.callback_handler.callbacks.insert(0, Interrupt())
    trainer.train()
    return str(Path(trainer.args.output_dir, f"checkpoint-{step}"))


def resuming(trainer: Trainer, checkpoint: str) -> Trainer:
    train = trainer.train
    trainer.train = lambda: train(resume_from_checkpoint=checkpoint)
    return trainer
