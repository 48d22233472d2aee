"""PPO on transformers' Trainer, which keeps the optimiser, the schedule, checkpoints and the processes.

One Trainer step is one optimiser step, so the scheduler advances once per step on any number of processes.
A batch of rollouts serves `num_ppo_epochs` steps in a row.
"""

import copy
from collections import defaultdict
from contextlib import nullcontext
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from runlore.errors import RunloreError
from runlore.train.engine import FollowsRecipe
from runlore.train.rl import ppo_math
from runlore.train.rl.prompts import prompt_ids
from runlore.train.rl.rewards import RewardFunction, paid
from runlore.train.rl.sampling import Completion, sampling_for
from runlore.train.settings.kinds import PpoRecipe

Rollout = dict[str, Tensor]

_HEAD_FILE = "value_head.safetensors"


class ActorCritic(nn.Module):
    """A language model, and a value head on its last hidden state."""

    def __init__(self, policy: Any, temperature: float) -> None:
        super().__init__()
        self.policy, self.temperature = policy, temperature
        self.value_head = nn.Linear(policy.get_output_embeddings().in_features, 1)
        for weights in self.value_head.parameters():
            nn.init.zeros_(weights)
        # Dropout would make a policy differ from itself, and every ratio with it.
        for module in policy.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0.0
            if isinstance(getattr(module, "attention_dropout", None), float):
                module.attention_dropout = 0.0

    def forward(
        self, tokens: Tensor, attention: Tensor, length: int, policy: Any = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probability, value and entropy at each of the last `length` tokens."""
        positions = (attention.cumsum(dim=1) - 1).clamp(min=0)
        output = (policy or self.policy)(
            input_ids=tokens,
            attention_mask=attention,
            position_ids=positions,
            output_hidden_states=True,
            use_cache=False,
        )
        logps = (output.logits[:, -length - 1 : -1].float() / self.temperature).log_softmax(dim=-1)
        values = self.value_head(output.hidden_states[-1][:, -length - 1 : -1].float()).squeeze(-1)
        entropy = -(logps.detach().exp() * logps.detach()).sum(dim=-1)
        return logps.gather(-1, tokens[:, -length:, None]).squeeze(-1), values.float(), entropy

    def gradient_checkpointing_enable(self, **options: Any) -> None:
        self.policy.gradient_checkpointing_enable(**options)


class PpoTrainer(FollowsRecipe, Trainer):
    model: Any
    recipe: PpoRecipe

    def __init__(
        self,
        *,
        policy: Any,
        rewards: list[RewardFunction],
        recipe: PpoRecipe,
        is_adapted: bool = False,
        **arguments: Any,
    ) -> None:
        """`is_adapted` says that the policy's adapter has been trained before."""
        model = ActorCritic(policy, recipe.temperature)
        super().__init__(recipe=recipe, model=model, data_collator=list, **arguments)
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.n_gpu > 1:
            raise RunloreError("PPO runs one process per device, without FSDP or DeepSpeed")
        self.rewards, self.kl_coef = rewards, float(recipe.kl_coef)
        # A new adapter's reference is the same model with the adapter off.
        is_new = hasattr(policy, "disable_adapter") and not is_adapted
        self.reference = None if is_new else copy.deepcopy(policy).eval().requires_grad_(False)
        self.sampling = sampling_for(
            policy, self.processing_class, recipe.max_completion_length, recipe.temperature
        )
        self._rollouts: list[Rollout] = []
        self._window: dict[str, list[float]] = defaultdict(list)
        # Where TRL's trainers keep theirs, and the guard looks.
        self._metrics = {"train": self._window}

    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Tensor:
        rollout, settings = inputs, self.recipe
        mask = rollout["mask"]
        logps, values, entropy = model(rollout["tokens"], rollout["attention"], mask.shape[1])
        policy_loss, clipped = ppo_math.policy_loss(
            logps, rollout["logps"], rollout["advantages"], mask, settings.cliprange
        )
        value_loss = ppo_math.value_loss(
            values, rollout["values"], rollout["returns"], mask, settings.cliprange_value
        )
        loss = policy_loss + settings.vf_coef * value_loss
        measures = {
            "reward": rollout["scores"].mean(),
            "reward_std": rollout["scores"].std(correction=0),
            "objective/kl": rollout["kl"].mean(),
            "objective/non_score_reward": rollout["penalty"].mean(),
            "ppo/loss/policy": policy_loss,
            "ppo/loss/value": value_loss,
            "ppo/loss/total": loss,
            "policy/clipfrac_avg": clipped,
            "policy/entropy_avg": ppo_math.masked_mean(entropy, mask),
            "completions/mean_length": mask.sum(dim=1).mean(),
        }
        for name, value in zip(measures, torch.stack(list(measures.values())).tolist(), strict=True):
            self._window[name].append(value)
        # Checkpoints of the first release hold no share.
        return loss * rollout.get("share", 1)

    def get_batch_samples(self, batches: Any, count: int, *_: Any, **__: Any) -> tuple[list[Rollout], None]:
        """New rollouts on the first of every `num_ppo_epochs` steps, and the same ones again on the rest."""
        prompts = list(islice(batches, count))
        if prompts and (self.state.global_step % self.recipe.num_ppo_epochs == 0 or not self._rollouts):
            self._control_kl()
            self._rollouts = self.as_one_batch([self.roll_out(examples) for examples in prompts])
        return list(islice(cycle(self._rollouts), len(prompts))), None

    def as_one_batch(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Whitens and weighs over all accumulation steps and processes, so that the split does not matter."""
        own = torch.stack([ppo_math.moments(one["advantages"], one["mask"]) for one in rollouts]).sum(dim=0)
        whole = torch.tensor(gather_object([own.tolist()]), dtype=torch.float64).sum(dim=0)
        usual_tokens = float(whole[0]) / (len(rollouts) * self.args.world_size)
        for one in rollouts:
            one["advantages"] = ppo_math.whiten(one["advantages"], one["mask"], whole)
            one["share"] = one["mask"].sum() / usual_tokens
        return rollouts

    def _control_kl(self) -> None:
        if self.recipe.target_kl and self._rollouts:
            kls = gather_object(torch.cat([rollout["kl"] for rollout in self._rollouts]).tolist())
            self.kl_coef = ppo_math.adapted_kl_coef(
                self.kl_coef, sum(kls) / len(kls), self.recipe.target_kl, len(kls), self.recipe.kl_horizon
            )

    @torch.no_grad()
    def roll_out(self, examples: list[dict[str, Any]]) -> Rollout:
        tokenizer, model, settings = self.processing_class, self.model, self.recipe
        ids = [prompt_ids(tokenizer, example["prompt"]) for example in examples]
        prompts = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt").to(
            self.args.device
        )
        was_training = model.training
        # Checkpointing turns the cache off in training mode.
        model.eval()
        with self.accelerator.autocast():
            tokens = model.policy.generate(**prompts, generation_config=self.sampling)
        completions = tokens[:, prompts["input_ids"].shape[1] :]
        ends = torch.isin(completions, completions.new_tensor(self.sampling.eos_token_id)).long()
        mask = (ends.cumsum(dim=1) - ends == 0).float()
        attention = torch.cat([prompts["attention_mask"], mask.long()], dim=1)
        logps, values, _ = model(tokens, attention, mask.shape[1])
        with nullcontext() if self.reference else model.policy.disable_adapter():
            log_ratios = logps - model(tokens, attention, mask.shape[1], self.reference)[0]
        model.train(was_training)

        scores = self._scores(
            examples, [row[keep.bool()].tolist() for row, keep in zip(completions, mask, strict=True)]
        ).to(mask)
        rewards = ppo_math.token_rewards(scores, log_ratios, mask, self.kl_coef)
        advantages = ppo_math.advantages(rewards, values, mask, settings.gamma, settings.lam)
        kl = (log_ratios * mask).sum(dim=1)
        return {
            "tokens": tokens, "attention": attention, "mask": mask, "logps": logps, "values": values,
            "returns": advantages + values, "advantages": advantages, "scores": scores,
            "kl": kl, "penalty": -self.kl_coef * kl,
        }  # fmt: skip

    def _scores(self, examples: list[dict[str, Any]], completion_ids: list[list[int]]) -> Tensor:
        texts = self.processing_class.batch_decode(completion_ids, skip_special_tokens=True)
        said = list(map(Completion, texts, completion_ids))
        return sum(torch.tensor(paid(function, examples, said, self.state)) for function in self.rewards)

    def log(self, logs: dict[str, float], *arguments: Any, **options: Any) -> None:
        if "loss" in logs:
            windows = gather_object([dict(self._window)])
            logs = logs | {
                name: sum(sum(w[name]) for w in windows) / sum(len(w[name]) for w in windows)
                for name in self._window
            }
            self._window.clear()
        super().log(logs, *arguments, **options)

    def evaluation_loop(self, dataloader: Any, *_: Any, **__: Any) -> Any:
        rows, size = (
            list(self.eval_dataset)[self.args.process_index :: self.args.world_size],
            self.args.per_device_eval_batch_size,
        )
        rollouts = [self.roll_out(rows[start : start + size]) for start in range(0, len(rows), size)]
        scores, kls = (
            torch.tensor(gather_object([v for r in rollouts for v in r[name].tolist()]))
            for name in ("scores", "kl")
        )
        metrics = {
            "eval_reward": scores.mean(),
            "eval_reward_std": scores.std(correction=0),
            "eval_kl": kls.mean(),
        }
        return EvalLoopOutput(
            None, None, {name: float(value) for name, value in metrics.items()}, len(scores)
        )

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """The policy as an ordinary model, with the value head in a file beside it."""
        folder = Path(output_dir or self.args.output_dir)
        self.model.policy.save_pretrained(folder)
        self.processing_class.save_pretrained(folder)
        save_file(self.model.value_head.state_dict(), folder / _HEAD_FILE)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every process calls this for a checkpoint, so it also saves what each has in hand."""
        super()._save_rng_state(output_dir)
        in_hand = {"rollouts": self._rollouts, "kl_coef": self.kl_coef, "window": dict(self._window)}
        torch.save(in_hand, Path(output_dir, f"rollouts_{self.args.process_index}.pt"))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._load_weights(resume_from_checkpoint)
        path = Path(resume_from_checkpoint, f"rollouts_{self.args.process_index}.pt")
        in_hand = torch.load(path, map_location="cpu", weights_only=True)
        self._rollouts, self.kl_coef = self._prepare_input(in_hand["rollouts"]), in_hand["kl_coef"]
        self._window.update(in_hand["window"])

    def _load_best_model(self) -> None:
        self._load_weights(self.state.best_model_checkpoint)

    def _load_weights(self, checkpoint: str) -> None:
        actor_critic: Any = self.model
        # The Trainer's loader knows shards, tied weights and adapters, but looks at its own model for them.
        self.model = actor_critic.policy
        try:
            super()._load_from_checkpoint(checkpoint)
        finally:
            self.model = actor_critic
        actor_critic.value_head.load_state_dict(load_file(Path(checkpoint, _HEAD_FILE)))
