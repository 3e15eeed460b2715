"""The projections of a block: exact, or in FP8 when a job asks for that approximation."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import ops


class Linear(nn.Linear):
    def forward(self, rows: Tensor, fp8: bool = False) -> Tensor:
        return project(rows, self.weight, self.bias, fp8)


def project(rows: Tensor, weight: Tensor, bias: Tensor | None, fp8: bool) -> Tensor:
    """`F.linear`. In FP8 each row of both sides gets its own scale.

    Weights are rounded anew at each call. That takes no memory, and serves sharded and streamed
    weights as it does resident ones.
    """
    if not fp8:
        return F.linear(rows, weight, bias)
    if not has_fp8(rows.device, rows.dtype) or any(side % 16 for side in weight.shape):
        return F.linear(_rounded(rows), _rounded(weight), bias)
    (a, a_scale), (b, b_scale) = ops.quantize(rows), ops.quantize(weight)
    return torch._scaled_mm(
        a, b.T, a_scale, b_scale.T, bias, out_dtype=rows.dtype, use_fast_accum=True
    )


@functools.cache
def has_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Without it the rounding is imitated, at no gain in speed."""
    modern = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    return modern and dtype == torch.bfloat16


def _rounded(x: Tensor) -> Tensor:
    values, scales = ops.plain(ops.quantize)(x)  # Triton has no E4M3 on older cards.
    return (values.float() * scales).to(x.dtype)
