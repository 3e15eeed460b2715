"""The projections of a block: exact, or in FP8 for rows that come rounded to it."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import ops
from .ops import Scaled


class Linear(nn.Linear):
    def forward(self, rows: Tensor | Scaled) -> Tensor:
        return project(rows, self.weight, self.bias)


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
