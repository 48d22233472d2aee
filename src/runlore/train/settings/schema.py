"""The configuration that all kinds of training share. Its `recipe` is what `runlore recipe` prints."""

from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from runlore.config import checked_ignore

CONFIG_VERSION = 1


def _no_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Count = Annotated[int, Field(gt=0, lt=2**53), BeforeValidator(_no_flag)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_no_flag)]
Amount = Annotated[float, Field(ge=0), BeforeValidator(_no_flag)]
Share = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_no_flag)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
ScheduleName = Literal[
    "linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup",
    "inverse_sqrt", "reduce_lr_on_plateau", "cosine_with_min_lr", "cosine_warmup_with_min_lr",
    "warmup_stable_decay", "greedy", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR",
]  # fmt: skip


def _as_spelt(name: Any) -> Any:
    known = {known.lower(): known for known in get_args(ScheduleName)}
    return (
        known.get(name.strip().lower().replace("-", "_").replace(" ", "_"), name)
        if isinstance(name, str)
        else name
    )


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())


class Recipe(Section):
    """What every kind takes. None is worked out from the data or the machine."""

    lr_scheduler_type: Annotated[ScheduleName, BeforeValidator(_as_spelt)] = "cosine"
    learning_rate: Positive = 5e-5
    # Under 1, a share of the schedule.
    warmup_steps: Amount = 0.03
    lr_scheduler_kwargs: dict[str, Any] = {}
    schedule_steps: Count | None = None
    max_steps: Count | None = None
    num_train_epochs: Positive = 1
    per_device_train_batch_size: Count = 8
    gradient_accumulation_steps: Count = 1
    # If set, it is met by splitting each process's share into batches no larger than the one above.
    effective_batch_size: Count | None = None
    optim: str = "adamw_torch"
    weight_decay: Amount = 0
    adam_beta1: Share = 0.9
    adam_beta2: Share = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: Amount = 1
    fp16: bool | None = None
    bf16: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_no_flag)] = 42
    logging_steps: Count | None = None
    eval_steps: Count | None = None
    save_steps: Count | None = None
    save_total_limit: Count = 2
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None


class Data(Section):
    """Local files, a Hub dataset, or the data of a preset: exactly one."""

    train: Names = []
    dataset: str | None = None
    builtin: str | None = None
    subset: str | None = None
    split: str = "train"
    validation: Names = []
    validation_split: str | None = None
    # Without validation data: the most training rows to hold out, and never over a tenth of them.
    held_out: Annotated[int, Field(ge=0, le=1_000_000), BeforeValidator(_no_flag)] = 500

    @model_validator(mode="after")
    def _one_source(self) -> "Data":
        if sum(map(bool, (self.train, self.dataset, self.builtin))) != 1:
            raise ValueError("give either files (--data, or data.train) or a Hub dataset (data.dataset)")
        if self.validation_split and not self.dataset:
            raise ValueError("validation_split is a split of data.dataset; for files, use validation")
        return self


class Lora(Section):
    r: Count = 16
    lora_alpha: Count = 32
    lora_dropout: Share = 0
    target_modules: Names = ["all-linear"]


class LanguageModel(Section):
    """A Hub or local model by `name`, or else a new one of these sizes."""

    name: str | None = None
    # Take only the architecture from `name`, with new weights.
    from_scratch: bool = False
    # Default: the model's own, or for a new model one trained on the data.
    tokenizer: str | None = None
    vocab_size: Annotated[int, Field(ge=300, le=10**6)] = 16_000
    hidden_size: Count = 256
    num_hidden_layers: Count = 4
    num_attention_heads: Count = 4
    lora: Lora | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "LanguageModel":
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must be an even multiple of num_attention_heads")
        if self.lora and (self.from_scratch or not self.name):
            raise ValueError("lora adapts a pretrained model, so it needs a name and no from_scratch")
        return self


class Guarding(Section):
    """The arguments of `runlore.guard.Guard`."""

    # YAML reads a bare `off` as false.
    mode: Annotated[
        Literal["off", "warn", "stop", "recover"],
        BeforeValidator(lambda mode: "off" if mode is False else mode),
    ] = "warn"
    max_tries: Annotated[int, Field(ge=0), BeforeValidator(_no_flag)] = 3
    snapshot_memory: Annotated[int, Field(ge=0), BeforeValidator(_no_flag)] = 2 << 30
    ignore: Annotated[Names, AfterValidator(lambda names: list(checked_ignore(names)))] = []


class Config(Section):
    """The shape that all kinds share."""

    # The objective that `runlore explain` finds in this kind's logs.
    OBJECTIVE: ClassVar[str] = "supervised"

    schema_version: Literal[1] = 1
    kind: str
    recipe: Recipe = Recipe()
    data: Data
    guard: Guarding = Guarding()
    # Any other argument of the kind's TrainingArguments.
    trainer: dict[str, Any] = {}

    def code(self) -> list[str]:
        """The settings that name code of the user's to import."""
        return []
