"""Loads or makes the model and tokenizer of a kind that trains on text."""

import hashlib
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from runlore.errors import RunloreError
from runlore.train.conversations import PLAIN_TEMPLATE
from runlore.train.job import Launch
from runlore.train.settings.schema import LanguageModel
from runlore.words import first_line

_SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
_TOKENIZER_SAMPLE = 500_000


def pretrained(loader: Any, name: str, field: str, **options: Any) -> Any:
    path = Path(name).expanduser()
    if name.startswith((".", "/", "~")) and not path.exists():
        raise RunloreError(f"{field}: no such folder: {name}")
    try:
        return loader.from_pretrained(
            str(path) if path.exists() else name, trust_remote_code=False, **options
        )
    except Exception as error:  # The Hub, the network and each file format have errors of their own.
        raise RunloreError(f"{field}: cannot load {name}: {first_line(error)}") from None


def base_of(name: str) -> str | None:
    """The model under the adapter in this folder, or None if it holds no adapter."""
    from peft import PeftConfig

    if not (Path(name).expanduser() / "adapter_config.json").is_file():
        return None
    try:
        return str(PeftConfig.from_pretrained(str(Path(name).expanduser())).base_model_name_or_path)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise RunloreError(f"cannot read the adapter in {name}: {first_line(error)}") from None


def config_of(name: str) -> Any:
    return pretrained(transformers.AutoConfig, base_of(name) or name, "model.name")


def load_tokenizer(settings: LanguageModel, launch: Launch, texts: Callable[[], Iterable[str]]) -> Any:
    if launch.checkpoint:
        tokenizer = pretrained(transformers.AutoTokenizer, str(launch.checkpoint.absolute()), "--resume")
    elif settings.name and not settings.tokenizer:
        tokenizer = pretrained(transformers.AutoTokenizer, settings.name, "model.name")
    else:
        return new_tokenizer(settings, texts)
    return _with_padding(tokenizer)


def new_tokenizer(settings: LanguageModel, texts: Callable[[], Iterable[str]]) -> Any:
    if settings.tokenizer:
        return _with_padding(pretrained(transformers.AutoTokenizer, settings.tokenizer, "model.tokenizer"))
    # Trained once and shared, so that every process has the very same one.
    trained = [_train_tokenizer(texts(), settings.vocab_size) if PartialState().is_main_process else None]
    backend = Tokenizer.from_str(broadcast_object_list(trained)[0])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL_TOKENS)


def _with_padding(tokenizer: Any) -> Any:
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _train_tokenizer(texts: Iterable[str], size: int) -> str:
    """A byte-level BPE, which has no unknown token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), list(_SPECIAL_TOKENS.values())
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(islice(texts, _TOKENIZER_SAMPLE), trainer)
    return str(tokenizer.to_str())


def ready_for_chat(tokenizer: Any, settings: LanguageModel, launch: Launch) -> None:
    if not tokenizer.is_fast or tokenizer.eos_token is None:
        raise RunloreError("model: training on chats needs a fast tokenizer with an end-of-text token")
    if tokenizer.chat_template is None:
        tokenizer.chat_template = PLAIN_TEMPLATE
        if settings.name:
            launch.say("The tokenizer has no chat template, so it gets a plain one, which is saved with it.")


def tokenizer_digest(tokenizer: Any) -> str:
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    return hashlib.sha256(
        ascii((rules, tokenizer.chat_template, tokenizer.special_tokens_map)).encode()
    ).hexdigest()


def load_model(
    settings: LanguageModel,
    tokenizer: Any,
    length: int,
    *,
    masked: bool = False,
    bf16: bool = False,
    auto: Any = None,
) -> Any:
    """Weights that are trained stay in fp32: in bf16 they would lose every small update."""
    auto = auto or (transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM)
    if not settings.name:
        model = auto.from_config(new_config(settings, tokenizer, length, masked))
    elif settings.from_scratch:
        config = config_of(settings.name)
        try:
            model = auto.from_config(config, dtype=torch.float32)
        except ValueError as error:
            raise RunloreError(f"model.name: {first_line(error)}") from None
    else:
        dtype = torch.bfloat16 if settings.lora and bf16 else torch.float32
        model = pretrained(auto, base_of(settings.name) or settings.name, "model.name", dtype=dtype)
    if (
        not masked
        and getattr(model.config, "is_decoder", None) is False
        and type(model.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    ):
        raise RunloreError(
            f"model.name: {settings.name} sees both ways, so it would read its own targets; "
            "pre-train it with recipe.masked=true"
        )
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer))
    if settings.name and not settings.from_scratch and base_of(settings.name):
        return _with_saved_adapter(model, settings.name, is_trained_on=bool(settings.lora))
    return _with_lora(model, settings, masked) if settings.lora else model


def usable_length(settings: LanguageModel, tokenizer: Any, length: int, launch: Launch) -> int:
    """`max_length`, or the model's own limit if that is lower."""
    if not settings.name:
        return length
    config = config_of(settings.name)
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or length
    # RoBERTa keeps two positions for itself, which only its tokenizer's limit shows.
    limit = tokenizer.model_max_length if 0 < positions - tokenizer.model_max_length <= 2 else positions
    if limit < length:
        launch.say(f"The model takes at most {limit:,} tokens, so max_length is lowered to that.")
    return int(min(limit, length))


def new_config(settings: LanguageModel, tokenizer: Any, length: int, masked: bool) -> Any:
    sizes = {
        "vocab_size": len(tokenizer),
        "hidden_size": settings.hidden_size,
        "intermediate_size": (4 if masked else 3) * settings.hidden_size,
        "num_hidden_layers": settings.num_hidden_layers,
        "num_attention_heads": settings.num_attention_heads,
        "max_position_embeddings": length,
        "pad_token_id": tokenizer.pad_token_id if tokenizer.pad_token != tokenizer.eos_token else None,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "tie_word_embeddings": True,
    }
    return transformers.AutoConfig.for_model("bert" if masked else "llama", **sizes)


def _with_saved_adapter(model: Any, name: str, *, is_trained_on: bool) -> Any:
    """With LoRA the same adapter goes on learning, so that it still loads on its base alone."""
    from peft import PeftModel

    folder = Path(name).expanduser()
    if not (folder / "adapter_model.safetensors").is_file():
        raise RunloreError(f"model.name: {name} has no adapter_model.safetensors")
    adapted = PeftModel.from_pretrained(model, str(folder), is_trainable=is_trained_on)
    return adapted if is_trained_on else adapted.merge_and_unload().requires_grad_(True)


def _with_lora(model: Any, settings: LanguageModel, masked: bool) -> Any:
    from peft import LoraConfig, get_peft_model

    assert settings.lora is not None
    options = settings.lora.model_dump()
    # PEFT takes one name by itself for a pattern.
    if len(names := options["target_modules"]) == 1 and (names[0] == "all-linear" or "*" in names[0]):
        options["target_modules"] = names[0]
    try:
        return get_peft_model(model, LoraConfig(**options, task_type=None if masked else "CAUSAL_LM"))
    except ValueError as error:
        raise RunloreError(f"model.lora: {first_line(error)}") from None
