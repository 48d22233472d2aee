"""Correct set-ups, and mistakes planted as users make them: through real tokenizers, collators and PEFT."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model

from lab import world
from lab.benches import QUIET

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def pairs(rows: int = 200, seed: int = 0) -> list[tuple[str, str]]:
    """Questions and answers of many lengths, no two alike."""
    pick = random.Random(seed)
    return [
        (
            f"Review {seed}-{row}: {world.opening(pick)}",
            "".join(world.ending(pick) for _ in range(pick.randint(1, 3))),
        )
        for row in range(rows)
    ]


def messages(question: str, answer: str) -> list[dict]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@dataclass
class Kitchen:
    """Makes tiny models and saves them, so that they are loaded as pretrained ones are."""

    folder: Path

    @cached_property
    def _vocabulary(self) -> str:
        pieces = tokenizers.ByteLevelBPETokenizer()
        special = ["<pad>", "</s>", "<s>", "<mask>", "<|user|>", "<|assistant|>"]
        pieces.train_from_iterator(map("".join, pairs()), 330, show_progress=False, special_tokens=special)
        pieces.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 2)]
        )
        return pieces.to_str()

    def tokenizer(self, pad: str = "<pad>") -> Any:
        return hf.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer.from_str(self._vocabulary),
            pad_token=pad,
            eos_token="</s>",
            bos_token="<s>",
            mask_token="<mask>",
            chat_template=TEMPLATE,
            model_input_names=["input_ids", "attention_mask"],
        )

    def saved(self, kind: Any, **changes: Any) -> str:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        tokens = {
            "vocab_size": len(self.tokenizer()),
            "pad_token_id": 0,
            "eos_token_id": 1,
            "bos_token_id": 2,
        }
        if not (path := self.folder / f"{kind.__name__}{len(changes)}").exists():
            kind(kind.config_class(**sizes | tokens | changes)).save_pretrained(path)
        return str(path)

    def causal(self) -> Any:
        return hf.AutoModelForCausalLM.from_pretrained(self.saved(hf.LlamaForCausalLM))

    def classifier(self, classes: int = 3, **changes: Any) -> Any:
        path = self.saved(hf.BertForMaskedLM, **changes)
        return hf.AutoModelForSequenceClassification.from_pretrained(path, num_labels=classes)

    def t5(self) -> Any:
        sizes = {"d_ff": 64, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0}
        return hf.AutoModelForSeq2SeqLM.from_pretrained(self.saved(hf.T5ForConditionalGeneration, **sizes))

    def arguments(self, kind: Any = hf.TrainingArguments, **changes: Any) -> Any:
        own = {"per_device_train_batch_size": 8, "learning_rate": 2e-4, "max_steps": 4, "logging_steps": 1}
        return kind(str(self.folder / "out"), **QUIET | own | changes)

    def trainer(
        self, model: Any, rows: Any, collator: Any, tokenizer: Any, held_out: Any = None, **changes: Any
    ) -> Any:
        trainer = hf.Trainer(model, self.arguments(**changes), collator, rows, held_out, tokenizer)
        trainer.remove_callback(hf.PrinterCallback)
        return trainer

    def sft(
        self,
        model: Any = None,
        tokenizer: Any = None,
        prompt: str = "<|user|>{}</s><|assistant|>",
        end: str = "</s>",
        limit: int = 999,
        change: Callable[[dict], dict] = dict,
        held_out: list | None = None,
        **changes: Any,
    ) -> Any:
        """With the prompt masked by hand."""
        tokenizer = tokenizer or self.tokenizer()

        def row(question: str, answer: str) -> dict:
            first = tokenizer(prompt.format(question)).input_ids
            second = tokenizer(answer + end, add_special_tokens=False).input_ids
            return change(
                {"input_ids": (first + second)[:limit], "labels": ([-100] * len(first) + second)[:limit]}
            )

        rows, held = ([row(*pair) for pair in own] for own in (pairs(), held_out or pairs(20, 1)))
        return self.trainer(
            model or self.causal(), rows, hf.DataCollatorForSeq2Seq(tokenizer), tokenizer, held, **changes
        )

    def text(self, tokenizer: Any = None, end: str = "</s>", masked: bool = False) -> Any:
        tokenizer = tokenizer or self.tokenizer()
        model = (
            hf.AutoModelForMaskedLM.from_pretrained(self.saved(hf.BertForMaskedLM))
            if masked
            else self.causal()
        )
        collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=masked, seed=3)
        return self.trainer(model, [tokenizer("".join(pair) + end) for pair in pairs()], collator, tokenizer)

    def padded(self) -> Any:
        tokenizer = self.tokenizer()
        rows = [tokenizer("".join(pair) + "</s>", padding="max_length", max_length=96) for pair in pairs()]
        return self.trainer(
            self.causal(), [{**row, "labels": row.input_ids} for row in rows], None, tokenizer
        )

    def blocks(self, shift: int = 0) -> Any:
        ids = (tokenizer := self.tokenizer())("".join(map("".join, pairs()))).input_ids
        rows = [
            {"input_ids": ids[at : at + 32], "labels": ids[at + shift : at + shift + 32]}
            for at in range(0, len(ids) - 40, 32)
        ]
        return self.trainer(self.causal(), rows, hf.default_data_collator, tokenizer)

    def translation(
        self, model: Any = None, tokenizer: Any = None, end: str = "</s>", rate: float = 2e-4, **target: Any
    ) -> Any:
        tokenizer, model = tokenizer or self.tokenizer(), model or self.t5()
        rows = [{**tokenizer(q), "labels": tokenizer(a + end, **target).input_ids} for q, a in pairs()]
        return self.trainer(
            model, rows, hf.DataCollatorForSeq2Seq(tokenizer, model), tokenizer, learning_rate=rate
        )

    def classes(
        self,
        model: Any = None,
        tokenizer: Any = None,
        label: Callable[[int], int] = lambda row: row % 3,
        prepare: Callable[[Dataset], tuple] = lambda rows: (rows, None),
        **changes: Any,
    ) -> Any:
        tokenizer = tokenizer or self.tokenizer()
        rows = [{**tokenizer("".join(pair)), "label": label(row)} for row, pair in enumerate(pairs())]
        training, held_out = prepare(Dataset.from_list(rows))
        return self.trainer(model or self.classifier(), training, None, tokenizer, held_out, **changes)

    def images(self, size: int = 16, **changes: Any) -> Any:
        config = hf.ResNetConfig(
            embedding_size=16, hidden_sizes=[32, 32], depths=[1, 1], layer_type="basic", num_labels=3
        )
        rows = [{"pixel_values": torch.randn(3, size, size), "labels": row % 3} for row in range(80)]
        return self.trainer(hf.ResNetForImageClassification(config), rows, None, None, **changes)

    def trl(
        self,
        model: Any = None,
        tokenizer: Any = None,
        column: str = "completion",
        lora: Any = None,
        stream: bool = False,
        **changes: Any,
    ) -> Any:
        from trl import SFTConfig, SFTTrainer

        chats = [messages(*pair) for pair in pairs()]
        rows = Dataset.from_list(
            [
                {"messages": chat} if column == "messages" else {"prompt": chat[:1], column: chat[1:]}
                for chat in chats
            ]
        )
        return SFTTrainer(
            model or self.causal(),
            self.arguments(SFTConfig, **changes),
            train_dataset=rows.to_iterable_dataset() if stream else rows,
            processing_class=tokenizer or self.tokenizer(),
            peft_config=lora,
        )

    def dpo(self, **changes: Any) -> Any:
        from trl import DPOConfig, DPOTrainer

        rows = [
            {"prompt": q, "chosen": a, "rejected": b}
            for (q, a), (_, b) in zip(pairs(), pairs(seed=1), strict=True)
        ]
        arguments = self.arguments(DPOConfig, **{"learning_rate": 5e-6} | changes)
        return DPOTrainer(
            self.causal(),
            self.causal(),
            arguments,
            train_dataset=Dataset.from_list(rows),
            processing_class=self.tokenizer(),
        )


def lora(model: Any, targets: tuple[str, ...] = ("q_proj", "v_proj"), **options: Any) -> Any:
    return get_peft_model(model, LoraConfig(target_modules=list(targets), **options))


def _added_tokens(kitchen: Kitchen, resize: bool = True, **options: Any) -> Any:
    tokenizer, model = kitchen.tokenizer(), kitchen.causal()
    tokenizer.add_tokens(["<tool>"], special_tokens=True)
    if resize:
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    return kitchen.sft(lora(model, **options), tokenizer, end="<tool></s>")


def _reentrant(kitchen: Kitchen) -> Any:
    model = lora(kitchen.causal(), modules_to_save=["lm_head"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    # As in the releases that did not do this of themselves.
    model.disable_input_require_grads()
    return kitchen.sft(model)


def _early_optimiser(kitchen: Kitchen) -> Any:
    optimizer = torch.optim.AdamW((model := kitchen.causal()).parameters(), 2e-4)
    trainer = kitchen.sft(lora(model))
    trainer.optimizer = optimizer
    return trainer


def _reloaded(kitchen: Kitchen) -> Any:
    lora(kitchen.causal()).save_pretrained(kitchen.folder / "adapter")
    return kitchen.sft(PeftModel.from_pretrained(kitchen.causal(), kitchen.folder / "adapter"))


def _idle_adapter(kitchen: Kitchen) -> Any:
    """A decoder's cross-attention runs only beside an encoder."""
    model = kitchen.classifier(is_decoder=True, add_cross_attention=True)
    return kitchen.classes(lora(model, ("query", "value"), task_type="SEQ_CLS"))


def _split(rows: Dataset, copies: int = 1) -> tuple:
    return tuple(Dataset.from_list(rows.to_list() * copies).train_test_split(0.2, seed=0).values())


def _shifted(row: dict) -> dict:
    return {"input_ids": row["input_ids"][:-1], "labels": row["labels"][1:]}


def _without_padding(trainer: Any) -> Any:
    trainer.data_collator = hf.default_data_collator
    return trainer


def _cut_before_the_end(kitchen: Kitchen) -> Any:
    trainer = kitchen.translation(end="", truncation=True, max_length=19)
    for row in trainer.train_dataset:
        row["labels"] += [1]
    return trainer


def _roberta(kitchen: Kitchen) -> Any:
    path, tokenizer = kitchen.saved(hf.RobertaForMaskedLM, max_position_embeddings=32), kitchen.tokenizer()
    rows = [{**tokenizer("".join(pair), truncation=True, max_length=32), "label": 1} for pair in pairs()]
    return kitchen.trainer(hf.AutoModelForSequenceClassification.from_pretrained(path), rows, None, tokenizer)


def _packed_leak(kitchen: Kitchen) -> Any:
    trainer = kitchen.trl(packing=True, max_length=256)
    trainer.eval_dataset = kitchen.trl(packing=True, max_length=160).train_dataset
    return trainer


def _padded_tags(kitchen: Kitchen) -> Any:
    tokenizer, path = kitchen.tokenizer(), kitchen.saved(hf.BertForMaskedLM)
    rows = [tokenizer("".join(pair)) for pair in pairs()]
    rows = [{**row, "labels": [token % 2 for token in row.input_ids]} for row in rows]
    collator = hf.DataCollatorForTokenClassification(tokenizer, label_pad_token_id=0)
    return kitchen.trainer(
        hf.AutoModelForTokenClassification.from_pretrained(path), rows, collator, tokenizer
    )


Case = Callable[[Kitchen], Any]
CORRECT: dict[str, Case] = {
    "chats masked by hand": Kitchen.sft,
    "the end token as padding, masked by length": lambda k: k.sft(tokenizer=k.tokenizer("</s>")),
    "LoRA": lambda k: k.sft(lora(k.causal())),
    "added tokens that are saved": lambda k: _added_tokens(k, modules_to_save=["embed_tokens", "lm_head"]),
    "added tokens trained by index": lambda k: _added_tokens(k, trainable_token_indices=[len(k.tokenizer())]),
    "lines of text": Kitchen.text,
    "blocks of text": Kitchen.blocks,
    "a masked model": lambda k: k.text(masked=True),
    "sequence to sequence": Kitchen.translation,
    "a classifier": lambda k: k.classes(prepare=_split),
    "a classifier with LoRA": lambda k: k.classes(lora(k.classifier(), ("query",), task_type="SEQ_CLS")),
    "images": Kitchen.images,
    "images with SGD": lambda k: k.images(optim="sgd", learning_rate=0.1),
    "TRL's completions": Kitchen.trl,
    "TRL's messages": lambda k: k.trl(column="messages"),
    "TRL's packing": lambda k: k.trl(packing=True, max_length=256),
    "TRL's wrapped packing": lambda k: k.trl(packing=True, packing_strategy="wrapped", max_length=32),
    "TRL on a stream, with LoRA": lambda k: k.trl(stream=True, lora=LoraConfig()),
    "preference pairs": Kitchen.dpo,
}
# With the rule that must name each.
MISTAKES: dict[str, tuple[str, Case]] = {
    "the end token as padding": ("eos-never-trained", lambda k: k.text(k.tokenizer("</s>"))),
    "no end token after answers": ("eos-never-trained", lambda k: k.sft(end="")),
    "no end token after lines": ("eos-never-trained", lambda k: k.text(end="")),
    "no end token after targets": ("eos-never-trained", lambda k: k.translation(end="")),
    "a short limit": ("answers-truncated", lambda k: k.sft(limit=48)),
    "a short limit in TRL": ("answers-truncated", lambda k: k.trl(max_length=48)),
    "a short limit on targets": (
        "answers-truncated",
        lambda k: k.translation(truncation=True, max_length=24),
    ),
    "a short limit on targets that still end": ("answers-truncated", _cut_before_the_end),
    "a limit that RoBERTa's positions miss": ("index-out-of-range", _roberta),
    "packed evaluation on training rows": ("eval-in-train", _packed_leak),
    "padding labelled as a class": ("padding-trained", _padded_tags),
    "a short limit on pairs": ("answers-truncated", lambda k: k.dpo(max_length=32)),
    "a limit that prompts fill": ("all-labels-masked", lambda k: k.sft(limit=8)),
    "shifted blocks": ("labels-shifted-twice", lambda k: k.blocks(shift=1)),
    "shifted chats": ("labels-shifted-twice", lambda k: k.sft(change=_shifted)),
    "labels copied from padded inputs": ("padding-trained", Kitchen.padded),
    "padded targets": ("padding-trained", lambda k: k.translation(padding="max_length", max_length=96)),
    "Llama 2's markers": ("template-mismatch", lambda k: k.sft(prompt="[INST] {} [/INST]")),
    "ChatML's markers": ("template-mismatch", lambda k: k.sft(prompt="<|im_start|>user\n{}<|im_end|>\n")),
    "the start token twice": ("template-mismatch", lambda k: k.sft(prompt="<s><|user|>{}</s><|assistant|>")),
    "evaluation on training rows": ("eval-in-train", lambda k: k.sft(held_out=pairs()[:20])),
    "a split after duplicating": ("eval-in-train", lambda k: k.classes(prepare=lambda rows: _split(rows, 2))),
    "reentrant checkpointing": ("parameters-unreached", _reentrant),
    "an optimiser made before LoRA": ("parameters-unreached", _early_optimiser),
    "an adapter loaded for inference": ("parameters-unreached", _reloaded),
    "LoRA on modules that never run": ("parameters-unreached", _idle_adapter),
    "added tokens under LoRA": ("new-weights-frozen", _added_tokens),
    "a new head under LoRA": ("new-weights-frozen", lambda k: k.classes(lora(k.classifier(), ("query",)))),
    "SGD's rate for AdamW": ("learning-rate-unusual", lambda k: k.images(learning_rate=0.1)),
    "a tiny rate for LoRA": ("learning-rate-unusual", lambda k: k.sft(lora(k.causal()), learning_rate=2e-6)),
    "added tokens without resizing": ("index-out-of-range", lambda k: _added_tokens(k, resize=False)),
    "classes counted from 1": ("index-out-of-range", lambda k: k.classes(label=lambda row: 1 + row % 3)),
    "rows longer than the positions": (
        "index-out-of-range",
        lambda k: k.classes(k.classifier(max_position_embeddings=16)),
    ),
    "a sorted stream": (
        "unshuffled-data",
        lambda k: k.classes(
            label=lambda row: row // 70, prepare=lambda rows: (rows.to_iterable_dataset(), None)
        ),
    ),
    "a collator that does not pad": ("data-loader|shape-mismatch", lambda k: _without_padding(k.sft())),
}


def _pretrained(name: str, kind: Any, **options: Any) -> tuple[Any, Any]:
    return kind.from_pretrained(name, dtype=torch.float32, **options), hf.AutoTokenizer.from_pretrained(name)


CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These download their models.
PRETRAINED: dict[str, Case] = {
    "SmolLM2's own template, LoRA": lambda k: k.trl(
        *_pretrained(CHAT_MODEL, hf.AutoModelForCausalLM), lora=LoraConfig()
    ),
    "SmolLM2's own template, messages": lambda k: k.trl(
        *_pretrained(CHAT_MODEL, hf.AutoModelForCausalLM), column="messages", learning_rate=2e-5
    ),
    "Flan-T5": lambda k: k.translation(
        *_pretrained("google/flan-t5-small", hf.AutoModelForSeq2SeqLM), end=""
    ),
    "DistilBERT": lambda k: k.classes(
        *_pretrained(
            "distilbert/distilbert-base-uncased", hf.AutoModelForSequenceClassification, num_labels=3
        ),
        learning_rate=2e-5,
    ),
}
