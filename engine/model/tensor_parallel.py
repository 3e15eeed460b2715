"""Tensor parallelism: each rank holds some of a block's heads and MLP columns.

Between projections a rank keeps only its share of the rows, so norms and residual additions are
split too. Gathering and scattering rows sends the same bytes as the usual all-reduce.
"""

import torch
from torch import Tensor

from ..kernels.ops import Scaled
from ..parallel.mesh import Axis
from .linear import Linear, Rows, project
from .transformer import Block


class ColumnLinear(Linear):
    """This rank's outputs, for every rank's rows."""

    def __init__(self, inputs: int, outputs: int, bias: bool, axis: Axis) -> None:
        super().__init__(inputs, outputs, bias)
        self.axis = axis

    def all_of(self, rows: Rows) -> Rows:
        if isinstance(rows, Scaled):
            values = self.axis.gather(rows.values.view(torch.uint8))  # gloo knows no FP8
            return Scaled(values.view(rows.values.dtype), self.axis.gather(rows.scales))
        return self.axis.gather(rows)


class RowLinear(Linear):
    """From this rank's inputs of all rows, to all outputs of its own rows."""

    def __init__(self, inputs: int, outputs: int, bias: bool, axis: Axis) -> None:
        super().__init__(inputs, outputs, bias)
        self.axis = axis

    def forward(self, rows: Rows) -> Tensor:
        summed = self.axis.sum_and_scatter(project(rows, self.weight, None))
        return summed if self.bias is None else summed + self.bias


def split_block(block: Block, axis: Axis) -> None:
    """Replace a block's projections with this rank's, before any weights are loaded."""
    config, ranks = block.config, axis.size
    hidden, head, bias = config.hidden_size, config.head_dim, config.attention_bias
    queries, keys = config.num_attention_heads // ranks, max(1, config.num_key_value_heads // ranks)
    block.qkv = ColumnLinear(hidden, (queries + 2 * keys) * head, bias, axis)
    block.out = RowLinear(queries * head, hidden, bias, axis)
    block.up = ColumnLinear(hidden, block.up.out_features // ranks, False, axis)
    block.down = RowLinear(config.intermediate_size // ranks, hidden, False, axis)
