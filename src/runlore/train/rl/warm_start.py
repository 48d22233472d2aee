"""The model that a preset's policy starts from: a new one, taught to imitate the data's demonstrations."""

from itertools import islice
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from runlore.train import conversations, picture_chats
from runlore.train.arguments import on_cpu
from runlore.train.corpus import Corpus
from runlore.train.job import Launch
from runlore.train.language_models import load_model, new_tokenizer
from runlore.train.output import WARM_START
from runlore.train.rl import tiny_llava
from runlore.train.rl.screens import instruction_of
from runlore.train.settings.kinds import PolicyConfig
from runlore.train.settings.schema import LanguageModel

_BATCH = 32


def starting_model(config: PolicyConfig, corpus: Corpus[dict[str, Any]], launch: Launch) -> LanguageModel:
    """The model's settings, with a name: the user's own, or the folder of a warm start."""
    if config.model.name:
        return config.model
    # It is the reference policy too, so a resumed run needs the very one that it began with.
    folder = (launch.output if launch.checkpoint else launch.scratch).absolute() / WARM_START
    if not launch.checkpoint:
        launch.say(f"Warm start: {config.recipe.warm_start_steps} steps of imitation.")
        steps = config.recipe.warm_start_steps
        examples = [example for _, example in islice(corpus.training(), _BATCH * max(steps, 50))]
        model, processor, rows, collator = (_seeing if "image" in examples[0] else _reading)(config, examples)
        args = TrainingArguments(
            str(folder),
            max_steps=steps,
            learning_rate=config.recipe.warm_start_learning_rate,
            warmup_steps=min(30, steps // 4),
            lr_scheduler_type="warmup_stable_decay",
            lr_scheduler_kwargs={"num_decay_steps": steps // 6},
            per_device_train_batch_size=_BATCH,
            seed=config.recipe.seed,
            use_cpu=on_cpu(config),
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            disable_tqdm=True,
            report_to="none",
            remove_unused_columns=False,
        )
        trainer = Trainer(model, args, collator, rows)
        # Its rows would be taken for the run's own in a saved console log.
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        _save(model, processor, folder)
    return config.model.model_copy(update={"name": str(folder)})


def _reading(config: PolicyConfig, examples: list[dict[str, Any]]) -> tuple[Any, Any, list[Any], Any]:
    chats = list(map(_demonstration, examples))
    tokenizer = new_tokenizer(
        config.model, lambda: (t for chat in chats for t in conversations.texts_of(chat))
    )
    tokenizer.chat_template = conversations.PLAIN_TEMPLATE
    model = load_model(config.model, tokenizer, config.recipe.max_length)
    rows = [conversations.tokenize(chat, tokenizer) for chat in chats]
    return model, tokenizer, rows, DataCollatorForSeq2Seq(tokenizer)


def _seeing(config: PolicyConfig, examples: list[dict[str, Any]]) -> tuple[Any, Any, list[Any], Any]:
    processor = tiny_llava.new_processor({instruction_of(example) for example in examples})
    chats = (picture_chats.PictureChat(_demonstration(example), [example["image"]]) for example in examples)
    rows = [picture_chats.tokenize(chat, processor) for chat in chats]
    model = tiny_llava.new_model(config.model, processor, config.recipe.max_length)
    return model, processor, rows, picture_chats.Batches(processor)


def _save(model: Any, processor: Any, folder: Path) -> None:
    """Each process has its own scratch folder, and `save_pretrained` would write only the first one's."""
    model.config.update({"use_cache": True, "architectures": [type(model).__name__]})
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    save_file(
        {name: weights.data for name, weights in model.named_parameters()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def _demonstration(example: dict[str, Any]) -> conversations.Conversation:
    prompt, answer = example["prompt"], example["demonstration"]
    return (
        (prompt, answer) if isinstance(prompt, str) else [*prompt, {"role": "assistant", "content": answer}]
    )
