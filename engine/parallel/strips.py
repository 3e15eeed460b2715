"""Splitting the decode by rows: each rank takes a strip of the frame, `[T, H, W, C]`."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from .mesh import ALONE, Axis


@dataclass(frozen=True)
class Strip:
    """A rank's share of a frame of `total` latent rows.

    With more ranks than rows the last strips are empty. Such a rank still joins every exchange:
    it decodes one row that nobody uses, and sends the zeros that lie beyond a frame's edge.
    """

    total: int
    axis: Axis = ALONE

    @property
    def heights(self) -> list[int]:
        even, extra = divmod(self.total, self.axis.size)
        return [even + (rank < extra) for rank in range(self.axis.size)]

    @property
    def halo(self) -> int:
        """Rows above and below the strip that a convolution reads from its neighbours."""
        return 1 if self.axis.size > 1 else 0

    def cut(self, frames: Tensor) -> Tensor:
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
        if self.halo:
            strip = F.pad(strip, (0, 0, 0, 0, 1, 1))
            self.fill_halo(strip)
        return strip

    def join(self, strip: Tensor, scale: int) -> Tensor:
        """The whole frames, from strips of `scale` rows to a latent row."""
        tallest = self.heights[0] * scale
        strips = self.axis.gather(F.pad(strip, (0, 0, 0, 0, 0, tallest - strip.shape[1]))[None])
        parts = [each[:, : rows * scale] for each, rows in zip(strips, self.heights, strict=True)]
        return torch.cat(parts, dim=1)
