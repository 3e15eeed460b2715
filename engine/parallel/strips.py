"""Splits the VAE's decode: each rank takes a strip of rows of the `[T, H, W, C]` activations."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .mesh import ALONE, Axis


@dataclass(frozen=True)
class Strip:
    """A rank's share of a frame of `total` latent rows.

    With more ranks than rows, the last strips are empty. Such a rank must still join every
    collective. It decodes one row that is thrown away, and sends zeros, which is the padding that
    its neighbour expects at the edge of the frame.
    """

    total: int
    axis: Axis = ALONE

    @property
    def heights(self) -> list[int]:
        even, extra = divmod(self.total, self.axis.size)
        return [even + 1 if rank < extra else even for rank in range(self.axis.size)]

    @property
    def halo(self) -> int:
        """How many rows a convolution reads from the neighbouring strip on each side."""
        return 1 if self.axis.size > 1 else 0

    def cut(self, frames: Tensor) -> Tensor:
        """Return this rank's strip of whole frames."""
        strip = frames.split(self.heights, dim=1)[self.axis.rank]
        return (strip if strip.numel() else frames[:, :1]).contiguous()

    def fill_halo(self, padded: Tensor) -> None:
        """Fill the first and last row of `padded` from the neighbouring strips."""
        if not self.halo:
            return
        rank, edges = self.axis.rank, torch.stack([padded[:, 1], padded[:, -2]])
        if not self.heights[rank]:
            edges.zero_()
        edges = self.axis.gather(edges[None])
        padded[:, 0] = edges[rank - 1, 1] if rank > 0 else 0
        padded[:, -1] = edges[rank + 1, 0] if rank + 1 < self.axis.size else 0

    def with_halo(self, strip: Tensor) -> Tensor:
        """Return the strip with the neighbouring strips' rows above and below it."""
        if self.halo:
            strip = F.pad(strip, (0, 0, 0, 0, 1, 1))
            self.fill_halo(strip)
        return strip

    def join(self, strip: Tensor, scale: int) -> Tensor:
        """Gather the strips into whole frames. Each latent row has become `scale` pixel rows."""
        tallest = self.heights[0] * scale
        strips = self.axis.gather(F.pad(strip, (0, 0, 0, 0, 0, tallest - strip.shape[1]))[None])
        parts = [
            padded[:, : rows * scale] for padded, rows in zip(strips, self.heights, strict=True)
        ]
        return torch.cat(parts, dim=1)
