"""PPO's arithmetic against values worked by hand."""

import math

import pytest
import torch

from runlore.train.rl import ppo_math

MASK = torch.tensor([[1.0, 1, 1], [1, 1, 0]])


def table(*rows):
    return torch.tensor(rows, dtype=torch.float32)


def test_the_score_lands_on_the_last_real_token():
    rewards = ppo_math.token_rewards(torch.tensor([2.0, -1]), table([1, 0, -1], [0.5, 1, 9]), MASK, 0.1)
    torch.testing.assert_close(rewards, table([-0.1, 0, 2.1], [-0.05, -1.1, 0]))


def test_advantages():
    # Row 1: surprises are 0.9 x 0.4 - 0.5, 0.9 x 0.2 - 0.4 and 1 - 0.2, summed back at 0.45 a token.
    # Row 2: 0.9 x 1 - 1 and 2 - 1. The value of the padding must not leak in.
    result = ppo_math.advantages(
        table([0, 0, 1], [0, 2, 0]), table([0.5, 0.4, 0.2], [1, 1, 99]), MASK, 0.9, 0.5
    )
    torch.testing.assert_close(result, table([-0.077, 0.14, 0.8], [0.35, 1, 0]))


def test_whitening_ignores_padding():
    values = table([1, 2, 3], [4, 5, 99])
    result = ppo_math.whiten(values, MASK, ppo_math.moments(values, MASK))
    torch.testing.assert_close(result, table([-2, -1, 0], [1, 2, 0]) / math.sqrt(2))


def test_the_clipped_objective_takes_the_worse_side():
    logps = table([1.5, 0.5, 1.1], [1.5, 0.5, 7]).log().requires_grad_()
    loss, clipped = ppo_math.policy_loss(logps, torch.zeros(2, 3), table([1, 1, 1], [-1, -1, 5]), MASK, 0.2)
    assert (loss.item(), clipped.item()) == pytest.approx(((-1.2 - 0.5 - 1.1 + 1.5 + 0.8) / 5, 2 / 5))
    loss.backward()
    torch.testing.assert_close(logps.grad, table([0, -0.5, -1.1], [1.5, 0, 0]) / 5)


def test_the_value_loss_is_clipped_too():
    loss = ppo_math.value_loss(table([1, 0.1, -1], [0, 0, 9]), torch.zeros(2, 3), torch.ones(2, 3), MASK, 0.2)
    assert loss.item() == pytest.approx(0.5 * (0.64 + 0.81 + 4 + 1 + 1) / 5)


@pytest.mark.parametrize(("kl", "factor"), [(6, 1), (6.6, 1.01), (60, 1.02), (0, 0.98)])
def test_the_kl_controller(kl, factor):
    assert ppo_math.adapted_kl_coef(0.2, kl, 6, 1000, 10_000) == pytest.approx(0.2 * factor)
