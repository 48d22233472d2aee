"""One block-causal transformer that denoises frames and actions by flow matching.

A window is a first frame and then blocks, each of some frames, the actions that lead to them, and the state
at its start. Training sees every block twice, clean and noisy, so that all blocks are learnt in one pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PretrainedConfig, PreTrainedModel

_NOISE_LEVELS = 1000
# Draws more of the high noise levels, where the layout of a frame is decided.
_SHIFT = 5
_LEVEL_FEATURES = 16


class WorldActionConfig(PretrainedConfig):
    model_type = "runlore_world_action"

    image_size: int = 64
    patch_size: int = 8
    hidden_size: int = 256
    num_hidden_layers: int = 6
    num_attention_heads: int = 4
    blocks: int = 2
    frames_per_block: int = 1
    actions_per_block: int = 4
    sampling_steps: int = 8
    # Of the training data. Their lengths are the sizes of a state and an action.
    state_mean: list[float] | None = None
    state_spread: list[float] | None = None
    action_mean: list[float] | None = None
    action_spread: list[float] | None = None


def shifted(level: Tensor) -> Tensor:
    return _SHIFT * level / (1 + (_SHIFT - 1) * level)


def level_weight(sigma: Tensor) -> Tensor:
    """A bell over the noise levels, 0 at the lowest point and 1 on average."""
    levels = shifted(torch.arange(1, _NOISE_LEVELS + 1, device=sigma.device) / _NOISE_LEVELS)
    bell, own = (torch.exp(-2 * (values - 0.5) ** 2) for values in (levels, sigma))
    return (own - bell.min()) / (bell - bell.min()).mean()


def attention_mask(clean_blocks: Tensor, noisy_blocks: Tensor) -> Tensor:
    """True where the token of a row may see the token of a column. Clean tokens come first.

    The first frame is block 0. A clean token sees clean blocks up to its own; a noisy one sees the clean
    blocks before its own, and the noisy tokens of its own.
    """
    clean_rows = [
        clean_blocks[:, None] >= clean_blocks,
        clean_blocks.new_zeros(len(clean_blocks), len(noisy_blocks)).bool(),
    ]
    noisy_rows = [noisy_blocks[:, None] > clean_blocks, noisy_blocks[:, None] == noisy_blocks]
    return torch.cat([torch.cat(clean_rows, dim=1), torch.cat(noisy_rows, dim=1)])


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        query, key, value = self.attend(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        seen = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
        tokens = tokens + self.merge(seen.transpose(1, 2).flatten(2))
        return tokens + self.feed(tokens)


class WorldActionModel(PreTrainedModel):
    """Frames are (batch, time, 3, size, size) in [0, 1]. States and actions are in the data's units."""

    config_class = WorldActionConfig
    main_input_name = "frames"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        width, patch = config.hidden_size, 3 * config.patch_size**2
        self.clean_in, self.noisy_in = nn.Linear(patch, width), nn.Linear(2 * patch, width)
        self.state_in, self.action_in = (
            nn.Linear(len(config.state_mean), width),
            nn.Linear(len(config.action_mean), width),
        )
        self.place_in = nn.Linear(2, width)
        self.places = nn.Embedding((config.image_size // config.patch_size) ** 2, width)
        self.frame_times = nn.Embedding(1 + config.blocks * config.frames_per_block, width)
        self.action_times = nn.Embedding(config.actions_per_block, width)
        self.level_in = nn.Sequential(
            nn.Linear(2 * _LEVEL_FEATURES, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.layers = nn.ModuleList(
            _Layer(width, config.num_attention_heads) for _ in range(config.num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.frame_out, self.action_out = nn.Linear(width, patch), nn.Linear(width, len(config.action_mean))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.3)
        elif isinstance(module, nn.Linear | nn.LayerNorm):
            module.reset_parameters()

    def forward(
        self, frames: Tensor, states: Tensor, actions: Tensor, valid: Tensor, return_loss: bool = True
    ) -> dict[str, Tensor]:
        """The losses of whole windows. `valid` (batch, blocks, actions) is 0 past an episode's end."""
        patches, actions = self._patches(frames), self._scaled(actions, "action")
        targets = patches[:, 1:].unflatten(1, (self.config.blocks, -1))
        sigma = shifted(
            torch.randint(1, _NOISE_LEVELS + 1, valid.shape[:2], device=frames.device) / _NOISE_LEVELS
        )
        frame_noise, action_noise = torch.randn_like(targets), torch.randn_like(actions)
        frame_velocity, action_velocity = self.velocities(
            patches[:, : -self.config.frames_per_block],
            states,
            torch.lerp(targets, frame_noise, sigma[..., None, None, None]),
            torch.lerp(actions, action_noise, sigma[..., None, None]),
            sigma,
        )
        weights = level_weight(sigma)[..., None] * valid
        frame_errors = ((frame_velocity - (frame_noise - targets)) ** 2).mean(dim=(2, 3, 4))
        action_errors = ((action_velocity - (action_noise - actions)) ** 2).mean(dim=3)
        dynamics_loss = (weights[..., 0] * frame_errors).sum() / valid[..., 0].sum()
        action_loss = (weights * action_errors).sum() / valid.sum()
        return {
            "loss": dynamics_loss + action_loss,
            "dynamics_loss": dynamics_loss.detach(),
            "action_loss": action_loss.detach(),
        }

    def velocities(
        self, clean: Tensor, states: Tensor, frames: Tensor, actions: Tensor, sigma: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Noise minus data, for each block's noisy `frames` and `actions`, given the `clean` frames."""
        blocks, per_block, places = frames.shape[1:4]
        side = torch.linspace(-1, 1, self.config.image_size // self.config.patch_size, device=clean.device)
        place = self.places.weight + self.place_in(torch.cartesian_prod(side, side).to(clean.dtype))
        angles = sigma[..., None] * torch.logspace(0, 2, _LEVEL_FEATURES, device=sigma.device)
        level = self.level_in(torch.cat([angles.sin(), angles.cos()], dim=-1))[:, :, None]
        times = self.frame_times.weight[: 1 + blocks * per_block, None]
        # Most of a frame stays as it was, so each noisy patch starts out knowing the last clean one in its
        # place.
        last_clean = clean[:, ::per_block, None].expand_as(frames)
        noisy = (
            self.noisy_in(torch.cat([frames, last_clean], dim=-1))
            + place
            + times[1:].unflatten(0, (blocks, -1))
        )
        groups = [
            noisy.flatten(2, 3) + level,
            self.action_in(actions)
            + self.action_times.weight
            + level
            + self.state_in(self._scaled(states, "state"))[:, :, None],
        ]
        noisy_tokens = torch.cat(groups, dim=2)
        clean_tokens = (self.clean_in(clean) + place + times[: clean.shape[1]]).flatten(1, 2)
        clean_blocks = ((torch.arange(clean.shape[1]) + per_block - 1) // per_block).repeat_interleave(places)
        mask = attention_mask(
            clean_blocks, torch.arange(1, blocks + 1).repeat_interleave(noisy_tokens.shape[2])
        ).to(clean.device)
        tokens = torch.cat([clean_tokens, noisy_tokens.flatten(1, 2)], dim=1)
        for layer in self.layers:
            tokens = layer(tokens, mask)
        outputs = self.norm(tokens[:, len(clean_blocks) :]).unflatten(1, (blocks, -1))
        change = self.frame_out(outputs[:, :, : per_block * places]).unflatten(2, (per_block, places))
        # The network guesses the clean frame, which spares it carrying every pixel's noise through its width.
        frame_velocity = (frames - (last_clean + change)) / sigma.clamp(min=0.1)[..., None, None, None]
        return frame_velocity, self.action_out(outputs[:, :, per_block * places :])

    @torch.no_grad()
    def imagine(self, frames: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """The frames and actions of the next block, by Euler steps from noise.

        `states` has one entry for each block so far and for this one; `frames` are the first and those
        blocks'.
        """
        config, clean, (batch, blocks) = self.config, self._patches(frames), states.shape[:2]
        noisy = torch.randn(batch, blocks, config.frames_per_block, *clean.shape[2:], device=clean.device)
        actions = torch.randn(
            batch, blocks, config.actions_per_block, len(config.action_mean), device=clean.device
        )
        levels = shifted(torch.linspace(1, 0, config.sampling_steps + 1, device=clean.device))
        for sigma, step in zip(levels, levels.diff(), strict=False):
            frame_velocity, action_velocity = self.velocities(
                clean, states, noisy, actions, sigma.expand(batch, blocks)
            )
            noisy, actions = noisy + step * frame_velocity, actions + step * action_velocity
        mean, spread = (actions.new_tensor(values) for values in (config.action_mean, config.action_spread))
        return self._frames(noisy[:, -1]), actions[:, -1] * spread + mean

    def _scaled(self, values: Tensor, name: str) -> Tensor:
        mean, spread = (
            values.new_tensor(getattr(self.config, f"{name}_{part}")) for part in ("mean", "spread")
        )
        return (values - mean) / spread

    def _patches(self, frames: Tensor) -> Tensor:
        size = self.config.patch_size
        patches = nn.functional.unfold(4 * frames.flatten(0, 1) - 1, size, stride=size)
        return patches.transpose(1, 2).unflatten(0, frames.shape[:2])

    def _frames(self, patches: Tensor) -> Tensor:
        size = self.config.patch_size
        frames = nn.functional.fold(
            patches.flatten(0, 1).transpose(1, 2), self.config.image_size, size, stride=size
        )
        return ((frames + 1) / 4).clamp(0, 1).unflatten(0, patches.shape[:2])


AutoConfig.register(WorldActionConfig.model_type, WorldActionConfig)
AutoModel.register(WorldActionConfig, WorldActionModel)
