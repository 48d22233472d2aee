"""LeRobot data sets: read, trained on, and acted by."""

import io
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import av
import huggingface_hub
import msgpack
import numpy as np
import pandas
import pytest
import torch
import transformers
from click.testing import CliRunner
from PIL import Image
from websockets.sync.client import connect

import runlore
from runlore.cli import main
from runlore.train.world_action import Policy
from runlore.train.world_action.episodes import Scales, as_images
from runlore.train.world_action.lerobot import DataSet
from runlore.train.world_action.recorder import Film, record
from runlore.train.world_action.server import serve_policy

from lab import beacons, world
from training import held_out, rows, said, train

SAMPLE = Path(__file__).parents[3] / "shared" / "robot-sample"
FRONT, WRIST = beacons.CAMERAS
SMALL = {"model.hidden_size": 16, "model.num_hidden_layers": 2, "trainer.use_cpu": True}
SMALL |= {"recipe.max_steps": 6, "recipe.per_device_train_batch_size": 8, "recipe.eval_steps": 6}
ROWS = "data/chunk-000/file-000.parquet"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return beacons.recorded(tmp_path_factory.mktemp("beacons"), 20)


@pytest.fixture(scope="module")
def model(tmp_path_factory, data):
    settings = SMALL | {"recipe.max_steps": 60, "recipe.eval_steps": 30, "model.blocks": 2}
    settings |= {
        "model.frames_per_block": 2,
        "data.environment": beacons.ENVIRONMENT,
        "data.test_episodes": 2,
    }
    folder = tmp_path_factory.mktemp("model")
    assert "32 tokens" in said(train("world-action", folder, "--data", data, settings=settings))
    return folder


def seen(**changes):
    return beacons.Beacons().reset(seed=0)[0] | changes


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if not status else said(result)


def as_version_2(source, folder):
    """With one camera as pictures in the rows, and the other as a video of another size."""
    info, table = json.loads((source / "meta/info.json").read_text()), pandas.read_parquet(source / ROWS)
    info |= {"codebase_version": "v2.1", "data_path": "data/episode_{episode_index:06d}.parquet"}
    info |= {"video_path": "videos/{video_key}-{episode_index:06d}.mp4"}
    info["features"] |= {
        FRONT: {"dtype": "image", "shape": [3, 32, 32]},
        WRIST: {"dtype": "video", "shape": [32, 64, 3]},
    }
    for part in ("meta", "data", "videos"):
        (folder / part).mkdir(parents=True)
    for index, take in enumerate(DataSet(source)):
        own = table[table.episode_index == index].copy()
        own[FRONT] = [{"bytes": png(frame), "path": "frame.png"} for frame in take.frames(FRONT)]
        own.to_parquet(folder / f"data/episode_{index:06d}.parquet")
        frames = [frame.repeat(2, 1) for frame in take.frames(WRIST)]
        film = Film(folder / f"videos/{WRIST}-{index:06d}.mp4", 10, frames[0])
        for frame in frames:
            film.add(frame)
        film.close()
    episodes = [{"episode_index": index, "length": beacons.STEPS} for index in range(info["total_episodes"])]
    texts = pandas.read_parquet(source / "meta/tasks.parquet").index
    tasks = [{"task_index": index, "task": text} for index, text in enumerate(texts)]
    for name, lines in (("info.json", [info]), ("episodes.jsonl", episodes), ("tasks.jsonl", tasks)):
        (folder / "meta" / name).write_text("\n".join(map(json.dumps, lines)) + "\n\n")
    return folder


def png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_each_frame_is_read_beside_its_own_row(data):
    for take, steps in zip(DataSet(data), beacons.expert_episodes(20), strict=True):
        assert (
            np.allclose(take.actions, [step["action"] for step in steps])
            and take.tasks[0] == steps[0]["task"]
        )
        for frame, step in zip(take.frames(WRIST), steps, strict=True):
            assert np.abs(frame - step[WRIST].astype(int)).max() < 60


@pytest.mark.skipif(not SAMPLE.exists(), reason="the sample that LeRobot wrote is not beside the checkout")
def test_both_versions_as_lerobot_writes_them_agree():
    for old, new in zip(DataSet(SAMPLE / "v2.1"), DataSet(SAMPLE / "v3.0"), strict=True):
        assert np.array_equal(old.actions, new.actions) and old.tasks == new.tasks
        first, second = (np.array(list(take.frames(WRIST)), int) for take in (old, new))
        assert first.shape == (14, 32, 48, 3) and np.abs(first - second).mean() < 1


def test_version_2_from_the_hub_with_pictures_and_cameras_of_two_sizes(data, tmp_path, monkeypatch):
    copies = {"someone/beacons": as_version_2(data, tmp_path / "old")}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: copies[name])
    told = said(train("world-action", tmp_path / "out", "--data", "someone/beacons", settings=SMALL))
    assert f"{FRONT} at 32x32 and {WRIST} at 32x64" in told
    result = run("evaluate", tmp_path / "out")
    assert (result["metric"], result["count"]) == ("action_mse", 2) and result["frame_mse"] > 0


def with_rows(change):
    return lambda folder: change(pandas.read_parquet(folder / ROWS)).to_parquet(folder / ROWS)


def with_nan(table):
    table.at[45, "action"] = np.array([0, np.nan], "f")
    return table


def with_info(**changes):
    def change(folder):
        path = folder / "meta/info.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def video_of(folder):
    return next((folder / "videos" / WRIST).rglob("*.mp4"))


def with_short_video(folder):
    frames = [step[WRIST] for steps in beacons.expert_episodes(20) for step in steps][:-3]
    film = Film(video_of(folder), 10, frames[0])
    for frame in frames:
        film.add(frame)
    film.close()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (with_rows(with_nan), "episode 3: its action is not finite in frame 3"),
        (with_rows(lambda table: table.drop(30)), "episode 2: it has 13 rows, and the metadata says 14"),
        (lambda folder: video_of(folder).unlink(), f"episode 0: its video videos/{WRIST}"),
        (lambda folder: video_of(folder).write_text("no film"), f"episode 0, {WRIST}: "),
        (with_short_video, f"episode 19, {WRIST}: its video has 11 frames"),
        (with_info(data_path="../{file_index}"), "leads out of the data set"),
        (with_info(codebase_version="v1.6"), "version v1.6"),
        (lambda folder: shutil.rmtree(folder / "meta"), "neither a LeRobot data set's"),
    ],
)
def test_damage_is_named(data, tmp_path, damage, cause):
    damage(shutil.copytree(data, tmp_path / "data"))
    result = train("world-action", tmp_path / "out", "--data", tmp_path / "data", settings=SMALL, status=2)
    assert cause in said(result) and not (tmp_path / "out").exists()


def test_it_learns_and_its_two_losses_are_told_apart(model):
    assert rows(model, "eval_loss")[60] < 0.9 * rows(model, "eval_loss")[0]
    assert held_out(model)["metric"] == "success_rate"
    story = " ".join(runlore.explain(model).story)
    assert "The action loss, action_loss_avg," in story and "The video loss, dynamics_loss_avg," in story
    with av.open(str(model / "imagined.mp4")) as film:
        assert len(list(film.decode(video=0))) == 2 * 6


def test_the_autoencoder_gives_a_frame_back(model):
    saved = Policy.from_pretrained(model).model
    images = [as_images(seen()[camera][None], (32, 32)) for camera in beacons.CAMERAS]
    for image, again in zip(images, saved.decode(saved.encode(images)), strict=True):
        assert (image - again).square().mean() < 0.3 * image.var()


def test_the_cached_context_gives_what_training_computes(model, monkeypatch):
    saved = Policy.from_pretrained(model).model
    saved.config.sampling_steps, task = 1, saved.instructions.prepare(beacons.TASKS[0])[None]
    clean, states = torch.randn(1, 3, 32, 24), 100 * torch.rand(1, 2, 2)
    monkeypatch.setattr(torch, "randn", torch.ones)
    frames, actions = saved.sample(clean, states, task)
    noise = torch.ones(1, 2, 2, 32, 24), torch.ones(1, 2, 4, 2)
    frame_velocity, action_velocity = saved.velocities(clean, states, *noise, torch.ones(1, 2), task)
    assert torch.allclose(frames, 1 - frame_velocity[:, 1], atol=1e-4)
    assert torch.allclose(saved._scaled(actions, "action"), 1 - action_velocity[:, 1], atol=1e-4)


def test_every_part_of_an_observation_counts(model):
    def action(**changes):
        torch.manual_seed(0)
        return tuple(Policy.from_pretrained(model).act(seen(**{"task": beacons.TASKS[0]} | changes)))

    others = {
        FRONT: seen()[WRIST],
        WRIST: seen()[FRONT],
        "observation.state": [1, 2],
        "task": beacons.TASKS[1],
    }
    assert len({action(), *(action(**{key: value}) for key, value in others.items())}) == 5
    assert action(task=beacons.TASKS[0].upper()) == action()


def test_it_resumes_exactly(data, tmp_path):
    train("world-action", tmp_path / "whole", "--data", data, settings=SMALL)
    train("world-action", tmp_path / "parts", "--data", data, "--stop-after", 3, settings=SMALL)
    train("world-action", tmp_path / "parts", "--data", data, "--resume", settings=SMALL)
    assert rows(tmp_path / "parts") == rows(tmp_path / "whole")


def test_pretrained_encoders_by_name(data, tmp_path):
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 3, "up_block_types": ["UpDecoderBlock2D"] * 3}
    AutoencoderKL(**blocks, block_out_channels=[4] * 3, norm_num_groups=2).save_pretrained(tmp_path / "vae")
    sizes = transformers.T5Config(vocab_size=len(world.tokenizer()), d_model=8, d_ff=8, d_kv=4, num_layers=1)
    for part in (transformers.T5Model(sizes), world.tokenizer()):
        part.save_pretrained(tmp_path / "t5")
    names = {"model.autoencoder": str(tmp_path / "vae"), "model.text_encoder": str(tmp_path / "t5")}
    train("world-action", tmp_path / "out", "--data", data, settings=SMALL | names)
    policy = Policy.from_pretrained(tmp_path / "out")
    assert policy.model.config.latent_size == 16 and policy.act(
        seen(task="Head for the cherry light")
    ).shape == (2,)
    assert policy.imagined()[FRONT].shape == (1, 32, 32, 3)


def test_evaluate_imports_no_environment_unasked_and_gives_an_interval(model, data, tmp_path):
    assert "if you trust it" in run("evaluate", model, status=2)
    result = run("evaluate", model, "--environment", beacons.ENVIRONMENT, "--episodes", 6)
    assert (result["metric"], result["count"], {*result["by_task"]}) == ("success_rate", 6, {*beacons.TASKS})
    assert result["low"] <= result["value"] < result["high"]
    result = run("evaluate", model, "--data", data, "--episodes", 3, "--video", tmp_path / "own.mp4")
    assert (result["metric"], result["count"]) == ("action_mse", 3) and (tmp_path / "own.mp4").exists()
    assert "holds no saved model" in run("evaluate", data, status=2)


def packed(observation):
    def array(value):
        return {
            b"__ndarray__": True,
            b"data": value.tobytes(),
            b"dtype": value.dtype.str,
            b"shape": value.shape,
        }

    return msgpack.packb(observation, default=array)


def test_the_server_names_what_is_wrong_and_goes_on(model):
    addresses, is_up = [], threading.Event()
    arguments = (
        Policy.from_pretrained(model).model,
        0,
        lambda address: (addresses.append(address), is_up.set()),
    )
    threading.Thread(target=serve_policy, args=arguments, daemon=True).start()
    assert is_up.wait(60)
    bad = {
        f"lacks {FRONT}": packed({key: value for key, value in seen().items() if key != FRONT}),
        f"{WRIST} must be uint8": packed(seen(**{WRIST: np.zeros((3, 32, 32))})),
        "observation.state must be 2 numbers": packed(seen(**{"observation.state": [1, 2, 3]})),
        "observation.state must be finite": packed(seen(**{"observation.state": [1, np.nan]})),
        f"{FRONT} is not a whole array": packed(seen(**{FRONT: np.array([None])})),
        "task must be text": packed(seen(task=3)),
        "task: the model knows no word": packed(seen(task="Fold laundry")),
        "is a dict": packed([1]),
        "not msgpack": "hello",
    }
    with connect(addresses[0], proxy=None) as client:
        assert msgpack.unpackb(client.recv())["action_horizon"] == 4
        for cause, message in bad.items():
            client.send(message)
            assert cause in client.recv()
            client.send(packed(seen()))
            assert msgpack.unpackb(client.recv())["actions"][b"shape"] == [4, 2]


def test_openpis_own_client_acts_through_the_command(model, monkeypatch):
    client = pytest.importorskip("openpi_client.websocket_client_policy")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    command = [sys.executable, "-m", "runlore", "act", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            host, port = server.stdout.readline().strip().removeprefix("ws://").split(":")
            assert host == "127.0.0.1"
            robot = client.WebsocketClientPolicy(host, int(port))
            with pytest.raises(RuntimeError, match="lacks"):
                robot.infer({})
            observation = {
                key.replace(".", "/").replace("task", "prompt"): value for key, value in seen().items()
            }
            for _ in range(3):
                assert np.isfinite(
                    actions := robot.infer(observation)["actions"]
                ).all() and actions.shape == (4, 2)
        finally:
            server.terminate()


def test_a_joint_that_never_moves_is_not_magnified():
    scales, constants = Scales(), np.linspace(1, 180, 200, dtype="f")
    for _ in range(50):
        scales.add(np.tile(constants, (300, 1)), np.arange(300)[:, None])
    assert set(scales.to_dict()["state_spread"]) == {1}


def test_a_strange_held_out_task_costs_no_run_and_changed_data_is_noticed(tmp_path):
    def episodes(count):
        for index, steps in enumerate(beacons.expert_episodes(count)):
            yield [step | {"task": f"task{index}" * (index > 0)} for step in steps]

    record(tmp_path / "data", episodes(10), 10, "point")
    train("world-action", tmp_path / "out", "--data", tmp_path / "data", settings=SMALL)
    assert Policy.from_pretrained(tmp_path / "out").act(seen(task="")).shape == (2,)
    record(tmp_path / "data", episodes(11), 10, "point")
    assert "its data has changed" in run("evaluate", tmp_path / "out", status=2)
    record(tmp_path / "fast", episodes(1), 50, "point")
    assert "the data has 50" in run("evaluate", tmp_path / "out", "--data", tmp_path / "fast", status=2)


def test_going_on_from_a_model_takes_the_settings_that_are_no_sizes(model, data, tmp_path):
    train(
        "world-action",
        tmp_path,
        "--data",
        data,
        "--model",
        model,
        settings=SMALL | {"model.video_loss_weight": 0},
    )
    config = Policy.from_pretrained(tmp_path).model.config
    assert (config.video_loss_weight, config.blocks) == (0, 2)
