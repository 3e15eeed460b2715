"""The linear layers of a block, and the strategies by which they compute.

A layer only holds weights. The strategy that `using` has selected does the arithmetic, in the way
that `torch.autocast` selects a precision. So generations with different strategies can take turns
on one copy of the model, and no `forward` has to pass the choice along.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import ops
from ..kernels.ops import Fp8Rows

Rows = Tensor | Fp8Rows
"""A linear layer's input, `[tokens, features]`, in the format that the strategy works in."""


class Strategy(Protocol):
    """How to multiply by a weight.

    The norm before a layer and the activation after it are included, because their kernels are
    fused with the multiplication or write its input format directly.
    """

    def add_norm(
        self, x: Tensor, update: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Rows]: ...

    def project(self, rows: Any, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def project_activate(self, rows: Any, weight: Tensor, gated: bool) -> Rows: ...


class Plain:
    """Computes in the model's own dtype."""

    add_norm = staticmethod(ops.add_norm)
    project_activate = staticmethod(ops.project_activate)

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, weight, bias)


class Fp8:
    """Rounds inputs and weights to FP8, with one scale for each row.

    The weights are rounded again at every call. That needs no second copy of them, and works the
    same for weights that are sharded or offloaded.
    """

    add_norm = staticmethod(ops.add_norm_fp8)

    def project(self, rows: Rows, weight: Tensor, bias: Tensor | None) -> Tensor:
        a, a_scales = rows if isinstance(rows, Fp8Rows) else ops.quantize(rows)
        (b, b_scales), dtype = ops.quantize(weight), weight.dtype
        if has_fp8(weight.device, dtype) and not any(side % 16 for side in weight.shape):
            return torch._scaled_mm(
                a, b.T, a_scales, b_scales.T, bias, out_dtype=dtype, use_fast_accum=True
            )
        return F.linear((a.float() * a_scales).to(dtype), (b.float() * b_scales).to(dtype), bias)

    def project_activate(self, rows: Rows, weight: Tensor, gated: bool) -> Fp8Rows:
        return ops.activate_fp8(self.project(rows, weight, None), gated)


PLAIN: Strategy = Plain()
FP8: Strategy = Fp8()
_selected = ContextVar("linear strategy", default=PLAIN)


@contextmanager
def using(strategy: Strategy) -> Iterator[None]:
    """Run this thread's linear layers with `strategy` until the `with` block ends."""
    token = _selected.set(strategy)
    try:
        yield
    finally:
        _selected.reset(token)


def selected() -> Strategy:
    return _selected.get()


class Linear(nn.Linear):
    def forward(self, rows: Rows) -> Tensor:
        return selected().project(rows, self.weight, self.bias)

    def activated(self, rows: Rows, gated: bool) -> Rows:
        """Project `rows`, without a bias, and apply the MLP's activation."""
        return selected().project_activate(rows, self.weight, gated)


class AddNorm(nn.Module):
    """Adds an update to the residual stream, and RMS-normalises the sum for a `Linear`."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor, update: Tensor | None) -> tuple[Tensor, Rows]:
        return selected().add_norm(x, update, self.weight, self.eps)


@functools.cache
def has_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies in FP8. If not, `Fp8` imitates the rounding, and is slower."""
    on_gpu = device.type == "cuda" and dtype == torch.bfloat16
    return on_gpu and torch.cuda.get_device_capability(device) >= ops.FP8_CAPABILITY


def normal_parameter(*shape: int, std: float = 1.0) -> nn.Parameter:
    """Nothing is drawn on the meta device, where that takes PyTorch two seconds of imports."""
    values = torch.empty(shape)
    return nn.Parameter(values if values.is_meta else values.normal_().mul_(std))
