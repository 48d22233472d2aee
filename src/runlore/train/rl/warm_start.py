"""The model that a preset's policy starts from: a new one, taught to imitate the data's demonstrations."""

from itertools import islice
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from runlore.train import conversations
from runlore.train.arguments import on_cpu
from runlore.train.corpus import Corpus
from runlore.train.job import Launch
from runlore.train.language_models import load_model, load_tokenizer
from runlore.train.settings.kinds import PolicyConfig
from runlore.train.settings.schema import LanguageModel

_FOLDER = "warm-start"
_BATCH = 32


def starting_model(config: PolicyConfig, corpus: Corpus[dict[str, Any]], launch: Launch) -> LanguageModel:
    """The model's settings, with a name: the user's own, or the folder of a warm start."""
    if config.model.name:
        return config.model
    # It is the reference policy too, so a resumed run needs the very one that it began with.
    folder = (launch.output if launch.checkpoint else launch.scratch).absolute() / _FOLDER
    if not launch.checkpoint:
        launch.say(f"Warm start: {config.recipe.warm_start_steps} steps of imitation.")
        steps = config.recipe.warm_start_steps
        chats = [_demonstration(example) for _, example in islice(corpus.training(), _BATCH * max(steps, 50))]
        tokenizer = load_tokenizer(
            config.model, launch, lambda: (t for chat in chats for t in conversations.texts_of(chat))
        )
        tokenizer.chat_template = conversations.PLAIN_TEMPLATE
        model = load_model(config.model, tokenizer, config.recipe.max_length)
        args = TrainingArguments(
            str(folder),
            max_steps=steps,
            learning_rate=4e-3,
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
        )
        rows = [conversations.tokenize(chat, tokenizer) for chat in chats]
        trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), rows)
        # Its rows would be taken for the run's own in a saved console log.
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        _save(model, tokenizer, folder)
    return config.model.model_copy(update={"name": str(folder)})


def _save(model: Any, tokenizer: Any, folder: Path) -> None:
    """Each process has its own scratch folder, and `save_pretrained` would write only the first one's."""
    model.config.update({"use_cache": True, "architectures": [type(model).__name__]})
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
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
