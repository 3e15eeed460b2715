"""Splitting a tower over ranks, by tensor parallelism and by Ulysses sequence parallelism.

Under tensor parallelism, each rank holds some of a block's attention heads and MLP columns.
Between projections a rank keeps only its share of the tokens, so norms and residual additions are
split too. The all-gather and reduce-scatter that this takes send as many bytes as the usual
all-reduce. Ulysses splits the tokens further and leaves the weights alone.
"""

import torch
from torch import Tensor

from ..kernels.ops import Fp8Rows
from ..parallel.mesh import Axis
from ..parallel.tokens import TokenSplit
from .linear import Linear, Rows, selected
from .transformer import Block, Tower, blocks_of


class ColumnLinear(Linear):
    """Computes this rank's output features for the tokens of every rank."""

    def __init__(self, inputs: int, outputs: int, bias: bool, axis: Axis) -> None:
        super().__init__(inputs, outputs, bias)
        self.axis = axis

    def forward(self, rows: Rows) -> Tensor:
        return super().forward(self._gather(rows))

    def activated(self, rows: Rows, gated: bool) -> Rows:
        return super().activated(self._gather(rows), gated)

    def _gather(self, rows: Rows) -> Rows:
        if isinstance(rows, Fp8Rows):
            values = self.axis.gather(rows.values.view(torch.uint8))  # Gloo has no FP8 type.
            return Fp8Rows(values.view(rows.values.dtype), self.axis.gather(rows.scales))
        return self.axis.gather(rows)


class RowLinear(Linear):
    """Takes this rank's input features of all tokens, and returns all features of its own."""

    def __init__(self, inputs: int, outputs: int, bias: bool, axis: Axis) -> None:
        super().__init__(inputs, outputs, bias)
        self.axis = axis

    def forward(self, rows: Rows) -> Tensor:
        summed = self.axis.reduce_scatter(selected().project(rows, self, None))
        return summed if self.bias is None else summed + self.bias


def split_tower(tower: Tower, split: TokenSplit) -> None:
    """Reduce a tower to this rank's share. Call this before its weights are loaded."""
    tower.split = split
    for block in blocks_of(tower):
        block.attention.split = split
        if split.tensor.size > 1:
            _split_projections(block, split.tensor)


def _split_projections(block: Block, axis: Axis) -> None:
    config, ranks = block.config, axis.size
    hidden, head, bias = config.hidden_size, config.head_dim, config.attention_bias
    queries, keys = config.num_attention_heads // ranks, max(1, config.num_key_value_heads // ranks)
    block.attention.qkv = ColumnLinear(hidden, (queries + 2 * keys) * head, bias, axis)
    block.attention.out = RowLinear(queries * head, hidden, bias, axis)
    block.mlp.up = ColumnLinear(hidden, block.mlp.up.out_features // ranks, False, axis)
    block.mlp.down = RowLinear(config.intermediate_size // ranks, hidden, False, axis)
