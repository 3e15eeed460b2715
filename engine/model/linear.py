"""The projections of a block: exact, or in FP8 for rows that come rounded to it."""

import functools
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import ops
from ..kernels.ops import Scaled

Rows = TypeVar("Rows", Tensor, Scaled)


class Linear(nn.Linear):
    def forward(self, rows: Rows) -> Tensor:
        return project(self.all_of(rows), self.weight, self.bias)

    def activated(self, rows: Tensor | Scaled, gated: bool) -> Tensor | Scaled:
        """The MLP's activation of this projection, which has no bias. FP8 rows stay FP8."""
        if isinstance(rows, Scaled):
            return ops.activate_fp8(self(rows), gated)
        return ops.project_activate(self.all_of(rows), self.weight, gated)

    def all_of(self, rows: Rows) -> Rows:
        """The rows to project, given this rank's."""
        return rows


def project(rows: Tensor | Scaled, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`.

    For FP8 the weights are rounded anew at each call. That takes no memory, and serves sharded and
    streamed weights as it does resident ones.
    """
    if isinstance(rows, Tensor):
        return F.linear(rows, weight, bias)
    (a, a_scales), (b, b_scales), dtype = rows, ops.quantize(weight), weight.dtype
    if has_fp8(weight.device, dtype) and not any(side % 16 for side in weight.shape):
        return torch._scaled_mm(
            a, b.T, a_scales, b_scales.T, bias, out_dtype=dtype, use_fast_accum=True
        )
    return F.linear((a.float() * a_scales).to(dtype), (b.float() * b_scales).to(dtype), bias)


@functools.cache
def has_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Without it the rounding is imitated, at no gain in speed."""
    on_gpu = device.type == "cuda" and dtype == torch.bfloat16
    return on_gpu and torch.cuda.get_device_capability(device) >= ops.FP8_CAPABILITY
