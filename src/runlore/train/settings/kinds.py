"""Each kind's own settings, and its defaults for the shared ones."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from runlore.train.settings.schema import (
    Amount,
    Config,
    Count,
    Data,
    LanguageModel,
    Names,
    Positive,
    Recipe,
    Section,
)

_OWN_REWARDS = ("runlore.train.rl.reviews", "runlore.train.rl.ui_rewards")


class PretrainRecipe(Recipe):
    learning_rate: Positive = 3e-4
    max_length: Annotated[int, Field(ge=4, le=10**7)] = 512
    masked: bool = False
    mlm_probability: Annotated[float, Field(gt=0, lt=1)] = 0.15


class Text(Data):
    text_field: str = "text"
    # None streams files that are larger than half the memory.
    streaming: bool | None = None


class PretrainConfig(Config):
    kind: Literal["pretrain"]
    recipe: PretrainRecipe = PretrainRecipe()
    data: Text
    model: LanguageModel = LanguageModel()


class SftRecipe(Recipe):
    learning_rate: Positive = 2e-5
    max_length: Annotated[int, Field(ge=4, le=10**7)] = 1024


class Screens(Data):
    # A screenshot is shrunk to fit this, with sides that are multiples of the next.
    max_image_side: Count = 1008
    image_multiple: Count = 28
    # What the model's coordinates count: pixels of the shrunk picture, or thousandths of its sides.
    coordinates: Literal["pixels", "thousandths"] = "pixels"
    # By default it is decided from the data. Pixels and fractions tell themselves apart.
    box_format: Literal["corners", "xywh"] | None = None
    # Where a row has only a point: how far a click may miss it, as a share of the picture's width.
    point_tolerance: Positive = 0.14
    # For the model's image processor, such as do_image_splitting.
    image_options: dict[str, Any] = {}


class Conversations(Screens):
    score: Literal["loss", "exact_match"] = "loss"


class SftConfig(Config):
    kind: Literal["sft"]
    recipe: SftRecipe = SftRecipe()
    data: Conversations
    model: LanguageModel = LanguageModel()

    @model_validator(mode="after")
    def _has_model(self) -> "SftConfig":
        if not self.model.name and not self.data.builtin:
            raise ValueError("name the model to fine-tune (--model, or model.name)")
        return self


class Rewards(Section):
    """What pays the policy: the sum of these."""

    # `module:function` or `file.py:function`, each called as TRL calls a reward function.
    functions: Names = []
    # A sequence classifier that scores prompt and completion together.
    model: str | None = None
    # With several labels, the one whose log-odds are the reward. Default: the last.
    label: str | None = None


class SamplingRecipe(Recipe):
    learning_rate: Positive = 1e-6
    max_length: Annotated[int, Field(ge=4, le=10**7)] = 1024
    max_completion_length: Count = 256
    temperature: Positive = 1
    # A preset's new model first imitates the data's demonstrations for this many steps.
    warm_start_steps: Count = 300
    warm_start_learning_rate: Positive = 4e-3


class PolicyConfig(Config):
    """What PPO and GRPO share."""

    recipe: SamplingRecipe = SamplingRecipe()
    model: LanguageModel = LanguageModel()
    reward: Rewards = Rewards()

    @model_validator(mode="after")
    def _has_model(self) -> "PolicyConfig":
        if not self.model.name and not self.data.builtin:
            raise ValueError("name the model to start from (--model, or model.name)")
        if self.model.from_scratch:
            raise ValueError("model.from_scratch: a policy has to start from a trained model")
        return self

    def code(self) -> list[str]:
        return [name for name in self.reward.functions if name.rpartition(":")[0] not in _OWN_REWARDS]


class PpoRecipe(SamplingRecipe):
    learning_rate: Positive = 1e-5
    max_completion_length: Count = 64
    # Optimiser steps on each batch of rollouts.
    num_ppo_epochs: Count = 2
    kl_coef: Amount = 0.05
    # If set, kl_coef adapts to hold the KL per sequence near this.
    target_kl: Positive | None = None
    kl_horizon: Count = 10_000
    vf_coef: Amount = 0.1
    cliprange: Positive = 0.2
    cliprange_value: Positive = 0.2
    gamma: Annotated[float, Field(gt=0, le=1)] = 1
    lam: Annotated[float, Field(ge=0, le=1)] = 0.95


class PpoConfig(PolicyConfig):
    OBJECTIVE: ClassVar[str] = "ppo"

    kind: Literal["ppo"]
    recipe: PpoRecipe = PpoRecipe()

    @model_validator(mode="after")
    def _has_reward(self) -> "PpoConfig":
        if not (self.reward.functions or self.reward.model):
            raise ValueError("PPO needs reward.model or reward.functions")
        return self


class GrpoRecipe(SamplingRecipe):
    beta: Amount = 0.04
    num_generations: Annotated[int, Field(ge=2, le=10**4)] = 8
    # Averaging each sequence first makes the logged loss beta x kl.
    loss_type: str = "grpo"
    # By function name. Those not named have weight 1.
    reward_weights: dict[str, float] = {}
    # The most groups to sample before training, in search of one whose rewards vary. At 0 there is no check.
    trial_groups: Annotated[int, Field(ge=0, le=10**4)] = 16


class GrpoConfig(PolicyConfig):
    OBJECTIVE: ClassVar[str] = "grpo"

    kind: Literal["grpo"]
    recipe: GrpoRecipe = GrpoRecipe()
    data: Screens


class WorldModel(Section):
    """A saved world-action model by `name`, or else a new one of these sizes."""

    name: str | None = None
    image_size: Count = 64
    patch_size: Count = 8
    hidden_size: Count = 256
    num_hidden_layers: Count = 6
    num_attention_heads: Count = 4
    blocks: Count = 2
    frames_per_block: Count = 1
    actions_per_block: Count = 4
    sampling_steps: Count = 8
    # At 0 it is a plain policy, which imagines nothing.
    video_loss_weight: Amount = 1
    # For LeRobot data: pretrained ones by name, and the numbers in a token.
    autoencoder: str | None = None
    text_encoder: str | None = None
    latent_size: Count = 24

    @model_validator(mode="after")
    def _consistent(self) -> "WorldModel":
        for whole, part in (
            ("image_size", "patch_size"),
            ("hidden_size", "num_attention_heads"),
            ("actions_per_block", "frames_per_block"),
        ):
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(f"{whole} must be a multiple of {part}")
        return self


class Episodes(Data):
    held_out: Annotated[int, Field(ge=0, le=1_000_000)] = 50
    # A Gymnasium id, to measure success in closed loop, and the keys of its observation.
    environment: str | None = None
    frame_key: str = "pixels"
    state_key: str = "agent_pos"
    test_episodes: Count = 20
    # Of a LeRobot data set. By default, all but depth maps.
    cameras: Names = []
    # How many episodes the metaworld preset records.
    recorded_episodes: Count = 240


class WorldRecipe(Recipe):
    learning_rate: Positive = 3e-4


class WorldActionRun(Config):
    kind: Literal["world-action"]
    recipe: WorldRecipe = WorldRecipe()
    data: Episodes
    model: WorldModel = WorldModel()

    def code(self) -> list[str]:
        return [self.data.environment] if self.data.environment and ":" in self.data.environment else []


SCHEMAS: dict[str, type[Config]] = {
    "pretrain": PretrainConfig,
    "sft": SftConfig,
    "ppo": PpoConfig,
    "grpo": GrpoConfig,
    "world-action": WorldActionRun,
}
