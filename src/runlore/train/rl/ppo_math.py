"""PPO's arithmetic. Tensors are (sequences, completion tokens); `mask` is 1 through the end mark."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum()


def moments(values: Tensor, mask: Tensor) -> Tensor:
    """The count, sum and sum of squares, which can be added over batches and processes."""
    return torch.stack([(values.cpu().double() ** power * mask.cpu()).sum() for power in range(3)])


def whiten(values: Tensor, mask: Tensor, whole: Tensor) -> Tensor:
    """By the `moments` of the whole batch."""
    mean, square = (whole[1:] / whole[0]).tolist()
    return (values - mean) * (max(square - mean**2, 0) + 1e-8) ** -0.5 * mask


def token_rewards(scores: Tensor, log_ratios: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty on every token, and the sequence's score on its last."""
    last = torch.nn.functional.one_hot(mask.sum(dim=1).long() - 1, mask.shape[1])
    return -kl_coef * log_ratios * mask + scores[:, None] * last


def advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates. Nothing follows a sequence's last token."""
    values = values * mask
    surprises = (rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values) * mask
    result = surprises.clone()
    for token in reversed(range(mask.shape[1] - 1)):
        result[:, token] += gamma * lam * result[:, token + 1]
    return result


def policy_loss(
    logps: Tensor, old_logps: Tensor, advantage: Tensor, mask: Tensor, clip: float
) -> tuple[Tensor, Tensor]:
    """The clipped objective, and the share of tokens that it clipped."""
    ratio = ((logps - old_logps) * mask).exp()
    free, clipped = -advantage * ratio, -advantage * ratio.clamp(1 - clip, 1 + clip)
    return masked_mean(torch.maximum(free, clipped), mask), masked_mean((clipped > free).float(), mask)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * masked_mean(torch.maximum((values - returns) ** 2, (clipped - returns) ** 2), mask)


def adapted_kl_coef(kl_coef: float, kl: float, target: float, sequences: int, horizon: int) -> float:
    """Ziegler et al.'s controller: up while the KL is above its target, down while it is below."""
    return kl_coef * (1 + min(max(kl / target - 1, -0.2), 0.2) * sequences / horizon)
