"""A copy of the buffers that a forward pass changes, such as batch normalisation's running averages."""

from typing import Any

import torch

# A larger buffer is a mask or a quantised weight, which training leaves alone.
_MOST_VALUES = 1 << 18


class Buffers:
    def __init__(self, model: Any) -> None:
        # By name, since a module may replace a buffer rather than change it.
        self._places = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
            and not torch.nn.parameter.is_lazy(buffer)
            and buffer.numel() <= _MOST_VALUES
        ]
        self.keep()

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def keep(self) -> None:
        self._kept = [buffer.detach().clone() for buffer in self.tensors]

    @torch.no_grad()
    def put_back(self) -> None:
        for buffer, kept in zip(self.tensors, self._kept, strict=True):
            if buffer.shape == kept.shape:
                buffer.copy_(kept)
