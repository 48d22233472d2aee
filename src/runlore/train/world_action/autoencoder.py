"""Pictures to latents and back: a token for each patch of each camera. It is frozen in training."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from runlore.errors import RunloreError
from runlore.extras import require
from runlore.train.language_models import pretrained


@cache
def _pretrained(name: str) -> Any:
    """It is named in a saved model, and not copied into it."""
    require("a pretrained autoencoder", "robot", "diffusers")
    from diffusers import AutoencoderKL

    return pretrained(AutoencoderKL, name, "model.autoencoder", use_safetensors=True).eval()


def features_of(name: str | None, patch: int) -> tuple[int, int]:
    """The channels, and the cells along a side, of what one patch is made from."""
    if not name:
        return 3, patch
    config = _pretrained(name).config
    if patch % (shrink := 2 ** (len(config.block_out_channels) - 1)):
        raise RunloreError(f"model.patch_size: must be a multiple of {shrink} for {name}")
    return config.latent_channels, patch // shrink


class Autoencoder(nn.Module):
    """Linear, over patches of pixels or of a pretrained autoencoder's latents.

    The best linear code is the principal components, so it is trained in one pass, with nothing to tune.
    """

    mean: Tensor
    basis: Tensor
    scale: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._name, self._grids, self._cell = config.autoencoder, config.grids, config.cell_size
        features = config.channels * config.cell_size**2
        # For each place, since most of what a fixed camera sees never changes.
        self.register_buffer("mean", torch.zeros(config.places, features))
        self.register_buffer("basis", torch.zeros(features, config.latent_size))
        self.register_buffer("scale", torch.ones(config.latent_size))

    def fit(self, batches: Iterable[Sequence[Tensor]]) -> float:
        """Gives the share of the variance that the latents keep."""
        count, sums, products = 0, torch.zeros(()), torch.zeros(())
        for patches in (self._patches(images).double().cpu() for images in batches):
            count, sums = count + len(patches), sums + patches.sum(dim=0)
            products = products + patches.flatten(0, 1).T @ patches.flatten(0, 1)
        mean = sums / count
        variances, directions = torch.linalg.eigh((products / count - mean.T @ mean) / len(mean))
        variances = variances.flip(0).clamp(min=1e-8)
        kept = variances[: len(self.scale)]
        self.mean.copy_(mean)
        self.basis.copy_(directions.flip(1)[:, : len(kept)])
        # Halfway to white: small things count for more, and the video's noise still for little.
        self.scale.copy_((kept.sqrt() * kept.sqrt().mean()).sqrt())
        return float(kept.sum() / variances.sum())

    def encode(self, images: Sequence[Tensor]) -> Tensor:
        """From (frames, 3, height, width) in [0, 1] for each camera, to (frames, places, latent size)."""
        return (self._patches(images) - self.mean) @ self.basis / self.scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Tensor]:
        patches, cell = (latents * self.scale) @ self.basis.T + self.mean, self._cell
        parts = patches.transpose(1, 2).split([rows * columns for rows, columns in self._grids], dim=2)
        images = [
            nn.functional.fold(part, (rows * cell, columns * cell), cell, stride=cell)
            for part, (rows, columns) in zip(parts, self._grids, strict=True)
        ]
        if self._name:
            images = [(self._frozen.decode(part).sample + 1) / 2 for part in images]
        return [part.clamp(0, 1) for part in images]

    @property
    def _frozen(self) -> Any:
        return _pretrained(self._name).to(self.mean.device)

    @torch.no_grad()
    def _patches(self, images: Sequence[Tensor]) -> Tensor:
        images = [part.to(self.mean.device) for part in images]
        if self._name:
            images = [self._frozen.encode(2 * part - 1).latent_dist.mean for part in images]
        parts = [nn.functional.unfold(part, self._cell, stride=self._cell) for part in images]
        return torch.cat(parts, dim=2).transpose(1, 2)
