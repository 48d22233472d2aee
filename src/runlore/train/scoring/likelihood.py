"""How well a model predicts text, or the answers of chats."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import DataCollatorForSeq2Seq

from runlore.errors import RunloreError
from runlore.train.conversations import IGNORED
from runlore.train.kinds import pretrain, sft
from runlore.train.picture_chats import Batches
from runlore.train.scoring.subject import Subject, mean_of, share_of


def of_text(subject: Subject) -> dict[str, Any]:
    recipe, tokenizer = subject.run.recipe, subject.tokenizer
    if not (blocks := list(pretrain.blocks_of(subject.examples, tokenizer, subject.length))):
        raise RunloreError(
            f"the text is shorter than one block of {subject.length} tokens; "
            "lower it with --set recipe.max_length=N"
        )
    collate = pretrain.Masker(tokenizer, recipe) if recipe.masked else pretrain.with_labels
    losses, tokens, _ = _by_row(
        subject, subject.model(masked=recipe.masked), blocks, collate, int(not recipe.masked)
    )
    loss = mean_of("loss", losses, tokens)
    return loss | {
        "greater_is_better": False,
        "tokens": int(sum(tokens)),
        "perplexity": math.exp(min(loss["value"], 700)),
    }


def of_answers(subject: Subject) -> dict[str, Any]:
    run, tokenizer = subject.run, subject.tokenizer
    processor = sft.processor_for(subject.examples[0][1], tokenizer, run, subject.launch)
    rows = Dataset.from_list(list(sft.rows_of(subject.examples, processor, run.data, subject.length)))
    rows = sft.with_answers(rows, "scored", subject.length, subject.launch)
    sees, tokenizer.padding_side = processor is not tokenizer, "right"
    collate = Batches(processor) if sees else DataCollatorForSeq2Seq(tokenizer)
    losses, tokens, exact = _by_row(subject, subject.model(sees=sees), rows, collate, 1)
    loss, matched = mean_of("loss", losses, tokens), {"metric": "exact_match", **share_of(exact)}
    first, second = (matched, loss) if run.data.score == "exact_match" else (loss, matched)
    return first | {"greater_is_better": first is matched, second["metric"]: second["value"]}


def _by_row(
    subject: Subject, model: Any, rows: Sequence[Any], collate: Callable[[list[Any]], Any], ahead: int
) -> tuple[list[float], list[float], list[float]]:
    """Each row's mean loss, its scored tokens, and whether each of them was the likeliest."""
    losses, tokens, exact = [], [], []
    for batch in map(collate, subject.batches(rows)):
        inputs = {name: values.to(model.device) for name, values in batch.items()}
        labels = inputs.pop("labels")[:, ahead:]
        for logits, wanted in zip(model(**inputs).logits[:, : labels.shape[1]], labels, strict=True):
            if (scored := wanted != IGNORED).any():
                losses.append(float(cross_entropy(logits[scored].float(), wanted[scored])))
                tokens.append(float(scored.sum()))
                exact.append(float(logits[scored].argmax(dim=-1).equal(wanted[scored])))
    return losses, tokens, exact
