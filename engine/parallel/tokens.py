"""Which tokens and heads a rank holds, and Ulysses' exchange between the two.

Between blocks, tokens are split over the Ulysses ranks and again over the tensor ranks. Attention
needs every token, so around it the Ulysses ranks trade their tokens of all heads for all tokens
of their own heads. Padding is cut off before attention, so no real token ever sees it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.architecture import TransformerConfig
from .mesh import ALONE, Axis


def own_heads(heads: int, axis: Axis) -> slice:
    """A rank's heads. With fewer heads than ranks, neighbouring ranks hold the same one."""
    first = axis.rank * heads // axis.size
    return slice(first, first + max(1, heads // axis.size))


def own_keys_and_values(kv: Tensor, axis: Axis) -> Tensor:
    """A rank's key and value heads, out of `[..., key heads then value heads, head_dim]`."""
    if axis.size == 1:
        return kv
    heads = own_heads(kv.shape[-2] // 2, axis)
    return torch.cat([part[..., heads, :] for part in kv.chunk(2, dim=-2)], dim=-2)


@dataclass(frozen=True)
class TokenSplit:
    config: TransformerConfig
    batch: int
    tokens: int
    tensor: Axis = ALONE
    ulysses: Axis = ALONE

    @property
    def key_heads(self) -> int:
        """Key heads that this rank attends with."""
        return max(1, self.config.num_key_value_heads // self._ways)

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's rows of `[batch, tokens, ...]`."""
        mine = self._pad(x).chunk(self.ulysses.size, dim=1)[self.ulysses.rank]
        return mine.flatten(0, 1).chunk(self.tensor.size)[self.tensor.rank].contiguous()

    def gather(self, rows: Tensor) -> Tensor:
        """The inverse of `scatter`, on every rank."""
        return self._join(self.ulysses.gather(self.tensor.gather(rows)))

    def by_head(self, qkv: Tensor) -> Tensor:
        """From `[rows, heads, head_dim]` to `[batch, tokens, this rank's heads, head_dim]`."""
        if (ranks := self.ulysses.size) > 1:
            keys = max(1, self.config.num_key_value_heads // self.tensor.size)
            parts = qkv.split([qkv.shape[1] - 2 * keys, keys, keys], dim=1)
            dealt = torch.cat([_deal(part, ranks) for part in parts], dim=2)
            qkv = self.ulysses.exchange(dealt).flatten(0, 1)
        return self._join(qkv)

    def by_token(self, attended: Tensor) -> Tensor:
        """The way back: to `[rows, query heads, head_dim]`."""
        dealt = self._pad(attended).unflatten(1, (self.ulysses.size, -1)).transpose(0, 1)
        # [rank, batch, tokens, heads, head_dim], where rank now counts groups of heads.
        return self.ulysses.exchange(dealt).flatten(1, 2).transpose(0, 1).flatten(1, 2)

    @property
    def _ways(self) -> int:
        return self.tensor.size * self.ulysses.size

    def _pad(self, x: Tensor) -> Tensor:
        missing = -self.tokens % self._ways
        return F.pad(x, (0, 0) * (x.dim() - 2) + (0, missing)) if missing else x

    def _join(self, rows: Tensor) -> Tensor:
        """From rows in order of Ulysses rank to `[batch, tokens, ...]`, without the padding."""
        by_rank = torch.unflatten(rows, 0, (self.ulysses.size, self.batch, -1))
        return by_rank.transpose(0, 1).flatten(1, 2)[:, : self.tokens]


def _deal(x: Tensor, ranks: int) -> Tensor:
    """From `[rows, heads, head_dim]` to `[rank, rows, its heads, head_dim]`."""
    if x.shape[1] < ranks:
        x = x.repeat_interleave(ranks // x.shape[1], dim=1)
    return torch.unflatten(x, 1, (ranks, -1)).transpose(0, 1)
