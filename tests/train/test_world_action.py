from itertools import islice

import gymnasium
import numpy as np
import pytest
import torch
from PIL import Image

from runlore.train.world_action import Policy, WorldActionModel, reach
from runlore.train.world_action.model import WorldActionConfig, level_weight, shifted
from runlore.train.world_action.simulation import successes

from logs import explain, values
from training import WORLD, held_out, rows, said, train

KEYS = ("pixels", "agent_pos")
BLOCKS, PER_BLOCK = 3, 2


def test_no_token_sees_its_own_clean_target_or_the_future():
    scales = {f"{name}_{part}": [1.0, 1.0] for name in ("state", "action") for part in ("mean", "spread")}
    sizes = {"image_size": 8, "patch_size": 4, "hidden_size": 16, "num_hidden_layers": 3}
    model = WorldActionModel(WorldActionConfig(**sizes, blocks=BLOCKS, frames_per_block=PER_BLOCK, **scales))
    shapes = [(1 + (BLOCKS - 1) * PER_BLOCK, 4, 48), (BLOCKS, 2), (BLOCKS, PER_BLOCK, 4, 48), (BLOCKS, 4, 2)]
    inputs = [torch.randn(1, *shape, requires_grad=True) for shape in shapes] + [
        torch.full((1, BLOCKS), 0.5, requires_grad=True)
    ]
    for output in model.velocities(*inputs):
        for block in range(BLOCKS):
            gradients = torch.autograd.grad(output[:, block].square().sum(), inputs, retain_graph=True)
            clean, *own = (
                [index for index, part in enumerate(gradient[0]) if part.any()] for gradient in gradients
            )
            assert clean == list(range(1 + block * PER_BLOCK))
            assert own == [[block]] * 4


def test_noise_levels_are_weighted_to_a_mean_of_one():
    weights = level_weight(shifted(torch.arange(1, 1001) / 1000))
    assert (weights.mean().item(), weights.min().item()) == pytest.approx((1, 0), abs=1e-5)


def test_the_task_is_solved_by_the_expert_and_not_by_chance():
    assert np.mean(successes(reach.ENVIRONMENT, range(200), KEYS, None)) < 0.1
    episode, world = next(reach.expert_episodes()), gymnasium.make(reach.ENVIRONMENT)
    world.reset(seed=0)
    assert any(world.step(action)[4]["is_success"] for action in episode["actions"])


def test_it_learns_from_recorded_episodes_and_acts(tmp_path, episodes):
    train(
        "world-action",
        tmp_path,
        "--data",
        episodes,
        settings=WORLD | {"recipe.max_steps": 40, "recipe.logging_steps": 1},
    )
    assert rows(tmp_path, "eval_loss")[40] < 0.8 * rows(tmp_path, "eval_loss")[0]
    assert (
        list(rows(tmp_path, "model_forward_time"))
        == list(rows(tmp_path, "training_step_time"))
        == list(range(40))
    )
    assert (
        list(rows(tmp_path, "dynamics_loss_avg"))
        == list(rows(tmp_path, "action_loss_avg"))
        == [0, 10, 20, 30]
    )
    assert rows(tmp_path, "dynamics_loss_avg")[0] + rows(tmp_path, "action_loss_avg")[0] == pytest.approx(
        rows(tmp_path)[1]
    )
    assert held_out(tmp_path)["baselines"].keys() == {"random_success_rate", "repeated_frame_mse"}
    assert values(explain((tmp_path / "trainer_state.json").read_text()))["learning_rate"] == 0.01
    assert Image.open(tmp_path / "imagined.png").width > 500

    policy, world = Policy(WorldActionModel.from_pretrained(tmp_path)), gymnasium.make(reach.ENVIRONMENT)
    seen = world.reset(seed=1)[0]
    for _ in range(13):
        action = policy(seen["pixels"], seen["agent_pos"])
        assert action.shape == (2,) and np.isfinite(action).all()
        seen = world.step(action)[0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda e: e | {"frames": e["frames"] / 255}, "frames must be uint8"),
        (lambda e: e | {"actions": e["actions"][1:]}, "actions must have shape"),
        (lambda e: e | {"states": e["states"][:, :1]}, "states must have shape"),
        (lambda e: e | {"states": e["states"] * np.nan}, "states must be finite"),
        (lambda e: e | {"states": np.array([{}])}, "Object arrays cannot be loaded"),
        (lambda e: {"frames": e["frames"]}, "states"),
    ],
)
def test_a_bad_episode_is_named(change, cause, tmp_path):
    good, bad = islice(reach.expert_episodes(), 2)
    np.savez(tmp_path / "a.npz", **good)
    np.savez(tmp_path / "b.npz", **change(bad))
    message = said(
        train("world-action", tmp_path / "out", "--data", tmp_path / "*.npz", settings=WORLD, status=2)
    )
    assert "b.npz: " in message and cause in message
