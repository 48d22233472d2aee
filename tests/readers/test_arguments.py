"""Settings stated beside the log."""

import io
import json
import os
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TrainingArguments

import runlore
from runlore.readers.arguments import given_by

from logs import explain, load, make_state, values

ARGUMENTS = {"learning_rate": 1e-4, "lr_scheduler_type": "cosine", "warmup_steps": 10, "weight_decay": 0.01}
CARD = """### Training hyperparameters

The following hyperparameters were used during training:
- learning_rate: 0.0001
- seed: 7
- lr_scheduler_type: cosine
- lr_scheduler_warmup_ratio: 0.025

### Training results
- seed: 8
"""


def saved(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer, **options)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def real_arguments(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("out"))
    return TrainingArguments(
        folder, **ARGUMENTS, per_device_train_batch_size=4, hub_token="hf_secret", use_cpu=True
    )


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_real_training_args_are_read_without_their_token(real_arguments, options):
    report = explain(make_state(), {"training_args.bin": saved(real_arguments, **options)})
    assert ARGUMENTS.items() <= values(report).items()
    assert {report.recipe[name].certainty for name in ARGUMENTS} == {"given"}
    assert (values(report)["effective_batch_size"], report.disagreements) == (4, ())
    assert "hf_secret" not in json.dumps(report.to_dict()) + repr(report.run.given)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,), {"weight_decay": 0.5}


def test_nothing_in_a_pickle_is_run(tmp_path):
    run = load(make_state(), {"training_args.bin": pickle.dumps(Trap(str(tmp_path / "sprung")))})
    assert run.given["weight_decay"].value == 0.5
    assert not (tmp_path / "sprung").exists()


@given(st.integers(0, 2000), st.binary(max_size=6), st.booleans())
def test_a_damaged_pickle_never_stops_the_report(real_arguments, place, patch, zipped):
    data = saved(real_arguments) if zipped else pickle.dumps(real_arguments, 2)
    assert load(make_state(20), {"training_args.bin": data[:place] + patch + data[place + 3 :]}).records == 10


def test_an_unreadable_file_is_reported():
    run = load(make_state(), {"training_args.bin": "version https://git-lfs.github.com/spec/v1"})
    assert run.unread == ("training_args.bin: it is a Git LFS pointer",)


def test_a_model_card():
    report = explain(make_state(), {"README.md": CARD})
    assert (values(report)["seed"], report.recipe["warmup_steps"].certainty, report.disagreements) == (
        7,
        "given",
        (),
    )


@pytest.mark.parametrize(
    ("name", "stated"), [("learning_rate", 3e-4), ("warmup_steps", 20), ("lr_scheduler_type", "linear")]
)
def test_the_log_wins_a_disagreement(name, stated):
    report = explain(make_state(), {"args.json": ARGUMENTS | {name: stated}})
    assert [(item.setting, item.given, item.logged) for item in report.disagreements] == [
        (name, stated, ARGUMENTS[name])
    ]
    assert (values(report)[name], report.recipe[name].certainty) == (ARGUMENTS[name], "exact")


def test_stated_values_settle_what_the_log_leaves_open():
    state = make_state(metrics={"learning_rate": lambda step: 1e-5 * step / 500})
    report = explain(
        state, {"args.json": {"learning_rate": 2e-5, "warmup_steps": 1000, "lr_scheduler_type": "linear"}}
    )
    assert (values(report)["learning_rate"], values(report)["warmup_steps"], report.disagreements) == (
        2e-5,
        1000,
        (),
    )


# Part of what every model's config holds in transformers 4.
GENERATION = {"max_length": 20, "temperature": 1.0, "top_k": 50, "encoder_no_repeat_ngram_size": 0}


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        (GENERATION, {}),
        (GENERATION | {"max_length": 448, "temperature": 0.6}, {}),
        (GENERATION | {"dataset_num_proc": None, "max_seq_length": 512}, {}),
        (GENERATION | {"dataset_num_proc": None, "max_length": 1024}, {"max_length": 1024}),
        (GENERATION | {"num_generations": 8}, {"temperature": 1.0, "num_generations": 8}),
        ({"max_length": 20, "temperature": 1.0}, {"max_length": 20, "temperature": 1.0}),
    ],
    ids=["defaults", "model's own", "old SFT", "SFT", "GRPO", "no model"],
)
def test_a_models_generation_settings_are_not_arguments(logged, expected, tmp_path):
    files = {"meta.yaml": "", "metrics/loss": "1 2.0 1\n2 1.0 2\n"}
    for name, text in (files | {f"params/{name}": str(value) for name, value in logged.items()}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    for stated in (given_by(logged, "a tracker"), runlore.load(tmp_path).given):
        assert {name: setting.value for name, setting in stated.items()} == expected
