"""Which tokens and attention heads a rank holds, and Ulysses' all-to-all between the two.

Between blocks, tokens are split over the Ulysses ranks, and again over the tensor-parallel ranks.
Attention needs every token. So before it, the Ulysses ranks trade all heads of their own tokens
for their own heads of all tokens, and after it they trade back. The tokens are padded to a
multiple of the ranks, and the padding is removed for attention, so no real token attends to it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.architecture import TransformerConfig
from .mesh import ALONE, Axis


def own_heads(heads: int, axis: Axis) -> slice:
    """Return the heads that this rank holds. With fewer heads than ranks, neighbours share one."""
    first = axis.rank * heads // axis.size
    return slice(first, first + max(1, heads // axis.size))


def own_keys_and_values(kv: Tensor, axis: Axis) -> Tensor:
    """Return this rank's heads out of `[..., key heads then value heads, head_dim]`."""
    if axis.size == 1:
        return kv
    heads = own_heads(kv.shape[-2] // 2, axis)
    return torch.cat([part[..., heads, :] for part in kv.chunk(2, dim=-2)], dim=-2)


@dataclass(frozen=True)
class TokenSplit:
    """Moves a tower's activations between its ranks. With the default axes it only reshapes."""

    config: TransformerConfig
    tensor: Axis = ALONE
    ulysses: Axis = ALONE

    @property
    def key_heads(self) -> int:
        """How many key heads this rank attends with."""
        return max(1, self.config.num_key_value_heads // self._ranks)

    def scatter(self, x: Tensor) -> Tensor:
        """Cut `[batch, tokens, ...]` down to this rank's rows, `[rows, ...]`."""
        mine = self._pad(x).chunk(self.ulysses.size, dim=1)[self.ulysses.rank]
        return mine.flatten(0, 1).chunk(self.tensor.size)[self.tensor.rank].contiguous()

    def gather(self, rows: Tensor, batch: int, tokens: int) -> Tensor:
        """Undo `scatter`. Every rank gets the whole result."""
        return self._join(self.ulysses.gather(self.tensor.gather(rows)), batch, tokens)

    def by_head(self, qkv: Tensor, batch: int, tokens: int) -> Tensor:
        """Trade `[rows, heads * head_dim]` for `[batch, tokens, this rank's heads, head_dim]`."""
        qkv = torch.unflatten(qkv, -1, (-1, self.config.head_dim))
        ranks = self.ulysses.size
        if ranks > 1:
            keys = max(1, self.config.num_key_value_heads // self.tensor.size)
            parts = qkv.split([qkv.shape[1] - 2 * keys, keys, keys], dim=1)
            outgoing = torch.cat([_heads_by_rank(part, ranks) for part in parts], dim=2)
            qkv = self.ulysses.all_to_all(outgoing).flatten(0, 1)
        return self._join(qkv, batch, tokens)

    def by_token(self, attended: Tensor) -> Tensor:
        """Undo `by_head` for attention's output, which gives `[rows, heads * head_dim]`."""
        outgoing = self._pad(attended).unflatten(1, (self.ulysses.size, -1)).transpose(0, 1)
        # The result is [rank, batch, tokens, heads, head_dim], with each rank's heads in turn.
        return self.ulysses.all_to_all(outgoing).flatten(1, 2).transpose(0, 1).flatten(1)

    @property
    def _ranks(self) -> int:
        return self.tensor.size * self.ulysses.size

    def _pad(self, x: Tensor) -> Tensor:
        missing = -x.shape[1] % self._ranks
        return F.pad(x, (0, 0) * (x.dim() - 2) + (0, missing)) if missing else x

    def _join(self, rows: Tensor, batch: int, tokens: int) -> Tensor:
        """Arrange each Ulysses rank's rows in turn as `[batch, tokens, ...]`, without padding."""
        by_rank = torch.unflatten(rows, 0, (self.ulysses.size, batch, -1))
        return by_rank.transpose(0, 1).flatten(1, 2)[:, :tokens]


def _heads_by_rank(x: Tensor, ranks: int) -> Tensor:
    """Arrange `[rows, heads, head_dim]` as `[rank, rows, that rank's heads, head_dim]`."""
    if x.shape[1] < ranks:
        x = x.repeat_interleave(ranks // x.shape[1], dim=1)
    return torch.unflatten(x, 1, (ranks, -1)).transpose(0, 1)
