"""The preflight, on real tokenizers, collators and adapters."""

import pytest
import torch
from guarded_runs import weights

import runlore
from runlore.guard import Guard, preflight
from runlore.rules import RULES

from lab import setups
from training import SMALL, TEXT, said, train


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    return setups.Kitchen(tmp_path_factory.mktemp("kitchen"))


def alarms(findings):
    return [finding.rule for finding in findings if finding.reaches("warning")]


def test_every_rule_has_a_mistake():
    planted = {rule for rule, _ in setups.MISTAKES.values()} | {"prompt-not-masked"}
    assert {name for name, rule in RULES.items() if rule.before_training} <= planted


@pytest.mark.parametrize("name", setups.MISTAKES)
def test_a_mistake_is_named_first_with_the_way_to_mend_it(kitchen, name):
    rules, make = setups.MISTAKES[name]
    first = preflight(make(kitchen))[0]
    assert first.rule in rules.split("|") and first.reaches("warning") and first.advice


@pytest.mark.parametrize("name", setups.CORRECT)
def test_a_correct_setup_is_tried_and_gets_no_warning(kitchen, name, capsys):
    assert not alarms(preflight(setups.CORRECT[name](kitchen)))
    assert "The first loss" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["a masked model", "images", "TRL on a stream, with LoRA", "preference pairs"]
)
def test_training_after_it_is_the_same(kitchen, name):
    def run(check):
        torch.manual_seed(0)
        check(trainer := setups.CORRECT[name](kitchen))
        trainer.train()
        return trainer

    setups.CORRECT[name](kitchen)
    bare = run(lambda _: None)
    for check in (preflight, lambda trainer: trainer.add_callback(Guard())):
        checked = run(check)
        assert checked.state.log_history[:-1] == bare.state.log_history[:-1]
        assert torch.equal(weights(checked), weights(bare))
        assert all(map(torch.equal, checked.model.buffers(), bare.model.buffers()))


def test_a_stream_that_can_be_read_once_is_left_unread(kitchen):
    class Once(torch.utils.data.IterableDataset):
        def __iter__(self):
            return self.rows

    trainer, stream = kitchen.sft(), Once()
    stream.rows = (row for row in trainer.train_dataset)
    trainer.train_dataset = stream
    assert not preflight(trainer) and len(list(stream.rows)) == 200


def test_the_trained_tokens_are_marked(kitchen):
    [note] = preflight(kitchen.trl(column="messages"))
    assert (note.rule, note.severity) == ("prompt-not-masked", "note")
    assert "<|assistant|>[[ " in preflight(kitchen.sft(end=""))[0].evidence["example"]


def test_a_loss_that_crashes_is_a_finding(kitchen):
    trainer = kitchen.images()
    for row in trainer.train_dataset:
        row["pixel_values"] = row["pixel_values"][:1]
    [finding] = preflight(trainer)
    assert finding.severity == "error" and "channel" in finding.message


def test_its_findings_are_saved_with_the_run(kitchen, capsys):
    trainer = kitchen.sft(end="", learning_rate=0.01)
    trainer.add_callback(guard := Guard())
    trainer.train()
    trainer.save_state()
    console = kitchen.folder / "console.log"
    console.write_text(capsys.readouterr().err + "{'loss': 5.7, 'epoch': 0.1}\n")
    assert alarms(guard.findings) == ["eos-never-trained"]
    for log in (trainer.args.output_dir, console):
        [finding] = runlore.explain(log).faults
        assert finding.rule == "eos-never-trained" and "tokenizer.eos_token" in finding.advice
    assert not runlore.explain(console, ignore=["eos-never-trained"]).faults


def test_bad_arguments_are_named(kitchen):
    with pytest.raises(runlore.RunloreError, match="not a LlamaForCausalLM"):
        preflight(kitchen.causal())
    assert not preflight(kitchen.sft(end=""), ignore=["eos-never-trained"])


def test_train_checks_without_writing(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    arguments = ["--data", tmp_path / "text.txt", "--check", "--fail-on", "warning"]
    assert "nothing to warn of" in said(train("pretrain", tmp_path / "out", *arguments, settings=SMALL))
    settings = SMALL | {"recipe.learning_rate": 0.5, "model.hidden_size": 32}
    assert "learning-rate-unusual" in said(
        train("pretrain", tmp_path / "out", *arguments, settings=settings, status=1)
    )
    assert not (tmp_path / "out").exists()
