"""Each kind really trains, for a few steps."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import runlore
from runlore.cli import main
from runlore.train.builtin import digit_lists
from runlore.train.conversations import parse_conversation
from runlore.train.corpus import read_corpus
from runlore.train.sources import Source

from logs import as_text, cosine, explain, make_state, values
from training import CHATS, SMALL, held_out, rows, said, train, write_rows

REFERENCES = Path(__file__).parents[3] / "shared" / "reference-logs"


@pytest.mark.parametrize("kind", ["pretrain", "sft"])
def test_a_tiny_preset_learns_and_its_log_gives_its_recipe(kind, tmp_path):
    result = train(
        kind, tmp_path, "--preset", "tiny", settings={"recipe.max_steps": 30, "recipe.warmup_steps": 4}
    )
    assert result.stdout.startswith("Held-out ") and "Healthy: " in result.stdout
    assert "'loss':" not in result.stdout
    assert rows(tmp_path).keys() == rows(tmp_path, "grad_norm").keys() == set(range(1, 31))
    assert rows(tmp_path, "eval_loss")[30] < 0.9 * rows(tmp_path, "eval_loss")[0]
    assert {"metric", "greater_is_better", "before", "after"} <= held_out(tmp_path).keys()
    alone = explain((tmp_path / "trainer_state.json").read_text())
    assert {"lr_scheduler_type": "cosine", "learning_rate": 2e-3, "warmup_steps": 4}.items() <= values(
        alone
    ).items()


def test_exact_match_is_what_greedy_decoding_gives(tmp_path):
    train(
        "sft",
        tmp_path,
        "--preset",
        "tiny",
        settings={"recipe.max_steps": 110, "recipe.warmup_steps": 9, "data.held_out": 40},
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    right = []
    for _, (request, answer) in read_corpus(
        Source(builtin="digit-lists"), None, parse_conversation, 40, print
    ).held_out:
        prompt = tokenizer.apply_chat_template([request], add_generation_prompt=True, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=12, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        right.append(tokenizer.decode(reply) == answer["content"] + tokenizer.eos_token)
    assert 0 < held_out(tmp_path)["after"] == sum(right) / 40 < 1


def test_held_out_rows_are_never_trained_on(tmp_path):
    source = Source((Path(write_rows(tmp_path / "rows.jsonl", [*digit_lists()][:300] * 2)),))
    corpus = read_corpus(source, None, parse_conversation, 25, print)
    held, trained = ({str(chat) for _, chat in part} for part in (corpus.held_out, corpus.training()))
    assert (len(held), len(trained), held & trained) == (25, 275, set())


def test_masked_pretraining(tmp_path, text):
    train("pretrain", tmp_path, "--data", text, settings=SMALL | {"recipe.masked": True})
    assert held_out(tmp_path)["after"] < held_out(tmp_path)["before"]
    assert AutoModelForMaskedLM.from_pretrained(tmp_path).config.model_type == "bert"
    refused = train(
        "pretrain", tmp_path / "next", "--data", text, "--model", tmp_path, settings=SMALL, status=2
    )
    assert "recipe.masked=true" in said(refused)


def test_continued_pretraining_starts_where_the_model_was(tmp_path, text, base_model):
    train("pretrain", tmp_path / "on", "--data", text, "--model", base_model, settings=SMALL)
    train(
        "pretrain",
        tmp_path / "anew",
        "--data",
        text,
        "--model",
        base_model,
        settings=SMALL | {"model.from_scratch": True},
    )
    assert held_out(tmp_path / "on")["before"] == pytest.approx(held_out(base_model)["after"])
    assert held_out(tmp_path / "anew")["before"] > held_out(base_model)["after"] + 0.3


def test_a_dataset_with_its_own_validation_split(tmp_path):
    (tmp_path / "set").mkdir()
    for split in ("train", "test"):
        write_rows(
            tmp_path / "set" / f"{split}.jsonl",
            [{"body": f"{split} sentence number {n}."} for n in range(40)],
        )
    data = {"data.dataset": str(tmp_path / "set"), "data.validation_split": "test", "data.text_field": "body"}
    for streaming in (False, True):
        train("pretrain", tmp_path / str(streaming), settings=SMALL | data | {"data.streaming": streaming})
        assert held_out(tmp_path / str(streaming))["after"] < held_out(tmp_path / str(streaming))["before"]


def test_lora_trains_only_an_adapter_that_loads(tmp_path, chats, base_model):
    train("sft", tmp_path, "--model", base_model, "--data", chats, settings=SMALL | {"model.lora.r": 2})
    assert held_out(tmp_path)["after"] < held_out(tmp_path)["before"]
    assert not (tmp_path / "model.safetensors").exists()
    model = AutoPeftModelForCausalLM.from_pretrained(tmp_path)
    assert model.generate(input_ids=torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (
        1,
        5,
    )


def test_answers_that_would_all_be_cut_off_fail_before_training(tmp_path, base_model):
    long = [{"instruction": "many words " * 40, "output": str(n)} for n in range(20)]
    result = train(
        "sft",
        tmp_path / "out",
        "--model",
        base_model,
        "--data",
        write_rows(tmp_path / "a.jsonl", long),
        settings=SMALL,
        status=2,
    )
    assert "recipe.max_length: at 48 tokens every training answer would be cut off" in said(result)
    assert not (tmp_path / "out").exists()
    some = write_rows(tmp_path / "b.jsonl", long[:3] + CHATS)
    result = train(
        "sft", tmp_path / "out", "--model", base_model, "--data", some, settings=SMALL | {"data.held_out": 0}
    )
    assert "3 lose their whole answer" in said(result)


@pytest.mark.parametrize(
    "recipe",
    [
        {"lr_scheduler_type": "cosine", "schedule_steps": 20},
        {"lr_scheduler_type": "WarmupDecayLR"},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.1}},
    ],
)
def test_the_loop_closes(recipe, tmp_path, text):
    """Train, print the recipe from the log alone, and train again from that."""
    first, again = tmp_path / "first", tmp_path / "again"
    settings = {
        f"recipe.{name}": value for name, value in (recipe | {"max_steps": 40, "warmup_steps": 6}).items()
    }
    train("pretrain", first, "--data", text, settings=SMALL | settings)
    (first / "training_args.bin").unlink()
    (tmp_path / "recipe.yaml").write_text(CliRunner().invoke(main, ["recipe", str(first)]).stdout)
    assert recipe.items() <= values(runlore.explain(first)).items()
    sizes = {name: value for name, value in SMALL.items() if not name.startswith("recipe.")}
    train(
        "pretrain",
        again,
        "--config",
        tmp_path / "recipe.yaml",
        "--data",
        text,
        settings=sizes | {"recipe.max_length": 48},
    )
    assert rows(again, "learning_rate") == pytest.approx(rows(first, "learning_rate"))
    assert rows(again) == pytest.approx(rows(first), rel=1e-4)


def test_like_with_stop_after_keeps_the_schedule_and_closes_the_log(tmp_path):
    (tmp_path / "log.json").write_text(as_text(make_state(4000, until=400)))
    result = train(
        "pretrain", tmp_path / "out", "--preset", "tiny", "--like", tmp_path / "log.json", "--stop-after", 16
    )
    assert rows(tmp_path / "out", "learning_rate") == pytest.approx(
        {s: cosine(s - 1, 4000) for s in range(2, 17, 2)}
    )
    assert runlore.explain(tmp_path / "out").progress.status == "stopped-early"
    assert list(rows(tmp_path / "out", "train_runtime")) == [16]
    assert "The log cannot tell optim" in said(result)


@pytest.mark.skipif(not REFERENCES.exists(), reason="the reference logs are not beside the checkout")
def test_like_the_reference_fine_tune(tmp_path):
    train("sft", tmp_path, "--preset", "tiny", "--like", REFERENCES / "sft.txt", "--stop-after", 8)
    reference = runlore.load(REFERENCES / "sft.txt")
    assert reference.metrics.keys() <= runlore.load(tmp_path).metrics.keys()
    assert list(rows(tmp_path, "learning_rate").values())[1:] == pytest.approx(
        reference["learning_rate"].values[:7]
    )


def test_rows_that_are_left_out_are_counted(tmp_path, base_model):
    data, validation = (write_rows(tmp_path / f"{n}.jsonl", CHATS[:n]) for n in (60, 48))
    told = said(
        train(
            "sft",
            tmp_path / "out",
            "--data",
            data,
            "--model",
            base_model,
            settings=SMALL | {"data.validation": validation},
        )
    )
    assert "48 of 60 training rows are in the validation data too" in told


def test_no_kernel_is_fetched_from_the_hub():
    # The switch is a flag in older releases, and a function in newer ones.
    code = (
        "import runlore.train; from transformers.integrations.hub_kernels import _kernels_enabled as on; "
        "print(on() if callable(on) else on)"
    )
    plain = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    assert subprocess.check_output([sys.executable, "-c", code], env=plain, text=True).strip() == "False"
