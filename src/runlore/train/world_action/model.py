"""One block-causal transformer that denoises frames and actions by flow matching.

A window is a first frame and then blocks, each of some frames, the actions that lead to them, and the state
at its start. Training sees every block twice, clean and noisy, so that all blocks are learnt in one pass.

A model of LeRobot data has `cameras`. Its frames are an autoencoder's latents, and it takes an instruction. A
model of .npz episodes works on the pixels of one camera.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PretrainedConfig, PreTrainedModel

from runlore.train.world_action.autoencoder import Autoencoder
from runlore.train.world_action.episodes import ONLY_CAMERA
from runlore.train.world_action.instructions import Instructions

FORMAT_VERSION = 2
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

    # Version 1 has none of the following.
    format_version: int = 1
    video_loss_weight: float = 1.0
    # The height and width at which each is seen. JSON's keys get sorted, so that is their order.
    cameras: dict[str, list[int]] | None = None
    fps: float = 10.0
    # Of the data that it last trained on, which must be the same for its held-out episodes to be.
    data_frames: int = 0
    autoencoder: str | None = None
    # What the autoencoder makes a token from: so many channels of a square of cells.
    channels: int = 3
    cell_size: int = 0
    latent_size: int = 0
    text_encoder: str | None = None
    text_size: int = 0
    words: list[str] | None = None

    @property
    def views(self) -> dict[str, list[int]]:
        return dict(sorted((self.cameras or {ONLY_CAMERA: [self.image_size] * 2}).items()))

    @property
    def grids(self) -> list[tuple[int, int]]:
        return [
            (height // self.patch_size, width // self.patch_size) for height, width in self.views.values()
        ]

    @property
    def places(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)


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

    def forward(self, tokens: Tensor, mask: Tensor | None, cache: list[Tensor] | None = None) -> Tensor:
        """An empty `cache` gets these tokens' keys and values; a full one's are attended to as well."""
        query, key, value = self.attend(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if cache:
            key, value = torch.cat([cache[0], key], dim=2), torch.cat([cache[1], value], dim=2)
        elif cache is not None:
            cache += [key, value]
        seen = nn.functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
        tokens = tokens + self.merge(seen.transpose(1, 2).flatten(2))
        return tokens + self.feed(tokens)


class WorldActionModel(PreTrainedModel):
    """Frames are pixels (batch, time, 3, size, size) in [0, 1], or tokens (batch, time, places, size).

    States and actions are in the data's units.
    """

    config_class = WorldActionConfig
    main_input_name = "frames"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.format_version > FORMAT_VERSION:
            raise ValueError("this model was saved by a newer runlore")
        width, patch = config.hidden_size, config.latent_size or 3 * config.patch_size**2
        self.autoencoder = Autoencoder(config) if config.cameras else None
        self.instructions = Instructions(config) if config.cameras else None
        self.clean_in, self.noisy_in = nn.Linear(patch, width), nn.Linear(2 * patch, width)
        self.state_in, self.action_in = (
            nn.Linear(len(config.state_mean) or 1, width),
            nn.Linear(len(config.action_mean), width),
        )
        self.place_in = nn.Linear(2, width)
        self.places = nn.Embedding(config.places, width)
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

    def freeze_what_is_unused(self) -> None:
        for layer in (self.noisy_in, self.frame_out):
            layer.requires_grad_(bool(self.config.video_loss_weight))

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.3)
        elif isinstance(module, nn.Linear | nn.LayerNorm):
            module.reset_parameters()

    def forward(
        self,
        frames: Tensor,
        states: Tensor,
        actions: Tensor,
        valid: Tensor,
        return_loss: bool = True,
        instruction: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The losses of whole windows. `valid` (batch, blocks, actions) is 0 past an episode's end."""
        config, patches, actions = self.config, self._patches(frames), self._scaled(actions, "action")
        targets = patches[:, 1:].unflatten(1, (config.blocks, -1))
        sigma = shifted(
            torch.randint(1, _NOISE_LEVELS + 1, valid.shape[:2], device=frames.device) / _NOISE_LEVELS
        )
        frame_noise, action_noise = torch.randn_like(targets), torch.randn_like(actions)
        frame_velocity, action_velocity = self.velocities(
            patches[:, : -config.frames_per_block],
            states,
            torch.lerp(targets, frame_noise, sigma[..., None, None, None]),
            torch.lerp(actions, action_noise, sigma[..., None, None]),
            sigma,
            instruction,
        )
        weights = level_weight(sigma)[..., None] * valid
        frame_errors = ((frame_velocity - (frame_noise - targets)) ** 2).mean(dim=(2, 3, 4))
        action_errors = ((action_velocity - (action_noise - actions)) ** 2).mean(dim=3)
        dynamics_loss = (weights[..., 0] * frame_errors).sum() / valid[..., 0].sum()
        # The bell is 0 at pure noise, which is where an action must be chosen from what is seen alone.
        action_loss = ((valid if config.cameras else weights) * action_errors).sum() / valid.sum()
        return {
            "loss": config.video_loss_weight * dynamics_loss + action_loss,
            "dynamics_loss": dynamics_loss.detach(),
            "action_loss": action_loss.detach(),
        }

    def velocities(
        self,
        clean: Tensor,
        states: Tensor,
        frames: Tensor,
        actions: Tensor,
        sigma: Tensor,
        instruction: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Noise minus data, for each block's noisy `frames` and `actions`, given the `clean` frames."""
        blocks, per_block = frames.shape[1:3]
        last_clean, task = clean[:, ::per_block, None].expand_as(frames), self._task(instruction)
        noisy_tokens = self._noisy_tokens(0, last_clean, states, frames, actions, sigma)
        clean_blocks = self._blocks_of(clean)
        noisy_blocks = torch.arange(1, blocks + 1).repeat_interleave(noisy_tokens.shape[2])
        mask = attention_mask(clean_blocks, noisy_blocks).to(clean.device)
        tokens = torch.cat([self._clean_tokens(clean), noisy_tokens.flatten(1, 2)], dim=1) + task
        for layer in self.layers:
            tokens = layer(tokens, mask)
        outputs = tokens[:, len(clean_blocks) :].unflatten(1, (blocks, -1))
        return self._read_out(outputs, last_clean, frames, sigma)

    @torch.no_grad()
    def sample(
        self, frames: Tensor, states: Tensor, instruction: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The frames, as tokens, and the actions of the next block, by Euler steps from noise.

        `states` has one entry for each block so far and for this one; `frames` are the first and those
        blocks'. They pass through the layers once, and each step attends to their cached keys and values.
        """
        config, clean, task = self.config, self._patches(frames), self._task(instruction)
        (batch, blocks), device, clean_blocks = states.shape[:2], clean.device, self._blocks_of(clean)
        tokens, mask = self._clean_tokens(clean) + task, (clean_blocks[:, None] >= clean_blocks).to(device)
        caches: list[list[Tensor]] = [[] for _ in self.layers]
        for layer, cache in zip(self.layers, caches, strict=True):
            tokens = layer(tokens, mask, cache)
        noisy = torch.randn(batch, 1, config.frames_per_block, *clean.shape[2:], device=device)
        actions = torch.randn(batch, 1, config.actions_per_block, len(config.action_mean), device=device)
        last_clean = clean[:, -1:, None].expand_as(noisy)
        levels = shifted(torch.linspace(1, 0, config.sampling_steps + 1, device=device))
        for level, step in zip(levels, levels.diff(), strict=False):
            sigma = level.expand(batch, 1)
            tokens = (
                self._noisy_tokens(blocks - 1, last_clean, states[:, -1:], noisy, actions, sigma)[:, 0] + task
            )
            for layer, cache in zip(self.layers, caches, strict=True):
                tokens = layer(tokens, None, cache)
            frame_velocity, action_velocity = self._read_out(tokens[:, None], last_clean, noisy, sigma)
            noisy, actions = noisy + step * frame_velocity, actions + step * action_velocity
        mean, spread = (actions.new_tensor(values) for values in (config.action_mean, config.action_spread))
        return noisy[:, 0], actions[:, 0] * spread + mean

    def imagine(self, frames: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """As `sample`, in the pixels of a model of .npz episodes."""
        tokens, actions = self.sample(frames, states)
        return self._frames(tokens), actions

    def encode(self, images: Sequence[Tensor]) -> Tensor:
        """From (frames, 3, height, width) for each camera, to (frames, places, size)."""
        if self.autoencoder:
            return self.autoencoder.encode(images)
        return self._patches(images[0][None].to(self.device))[0]

    def decode(self, tokens: Tensor) -> list[Tensor]:
        return self.autoencoder.decode(tokens) if self.autoencoder else [self._frames(tokens[None])[0]]

    def _task(self, instruction: Tensor | None) -> Tensor | int:
        return self.instructions(instruction)[:, None] if self.instructions else 0

    def _blocks_of(self, clean: Tensor) -> Tensor:
        per_block: int = self.config.frames_per_block
        return ((torch.arange(clean.shape[1]) + per_block - 1) // per_block).repeat_interleave(clean.shape[2])

    def _place(self) -> Tensor:
        grids = [[torch.linspace(-1, 1, side) for side in grid] for grid in self.config.grids]
        points = torch.cat([torch.cartesian_prod(*sides) for sides in grids])
        return self.places.weight + self.place_in(points.to(self.places.weight))

    def _clean_tokens(self, clean: Tensor) -> Tensor:
        times = self.frame_times.weight[: clean.shape[1], None]
        return (self.clean_in(clean) + self._place() + times).flatten(1, 2)

    def _noisy_tokens(
        self,
        first_block: int,
        last_clean: Tensor,
        states: Tensor,
        frames: Tensor,
        actions: Tensor,
        sigma: Tensor,
    ) -> Tensor:
        """(batch, blocks, tokens, width), with the actions last."""
        blocks, per_block = frames.shape[1:3]
        angles = sigma[..., None] * torch.logspace(0, 2, _LEVEL_FEATURES, device=sigma.device)
        level = self.level_in(torch.cat([angles.sin(), angles.cos()], dim=-1))[:, :, None]
        states = self._scaled(states, "state") if states.shape[2] else sigma[..., None] * 0
        acting: Tensor = (
            self.action_in(actions) + self.action_times.weight + level + self.state_in(states)[:, :, None]
        )
        if not self.config.video_loss_weight:
            # Frames that it never learns to imagine would only mislead the actions.
            return acting
        times = self.frame_times.weight[1 + first_block * per_block :][: blocks * per_block, None]
        # Most of a frame stays as it was, so each noisy patch starts out knowing the last clean one in its
        # place.
        noisy = self.noisy_in(torch.cat([frames, last_clean], dim=-1))
        noisy = noisy + self._place() + times.unflatten(0, (blocks, -1))
        return torch.cat([noisy.flatten(2, 3) + level, acting], dim=2)

    def _read_out(
        self, outputs: Tensor, last_clean: Tensor, frames: Tensor, sigma: Tensor
    ) -> tuple[Tensor, Tensor]:
        outputs, chunk = self.norm(outputs), self.config.actions_per_block
        guess = last_clean
        if self.config.video_loss_weight:
            guess = guess + self.frame_out(outputs[:, :, :-chunk]).unflatten(2, frames.shape[2:4])
        # The network guesses the clean frame, which spares it carrying every pixel's noise through its width.
        frame_velocity = (frames - guess) / sigma.clamp(min=0.1)[..., None, None, None]
        return frame_velocity, self.action_out(outputs[:, :, -chunk:])

    def _scaled(self, values: Tensor, name: str) -> Tensor:
        mean, spread = (
            values.new_tensor(getattr(self.config, f"{name}_{part}")) for part in ("mean", "spread")
        )
        return (values - mean) / spread

    def _patches(self, frames: Tensor) -> Tensor:
        if frames.ndim == 4:
            return frames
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
