"""The linear layers, and the strategies by which they compute.

A layer only holds weights. The strategy that `using` has selected does the arithmetic, in the way
that `torch.autocast` selects a precision. So generations with different precisions and adapters can
take turns on one copy of the model, and no `forward` has to pass the choice along.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import ops
from ..kernels.choice import ruled_out
from ..kernels.ops import Fp8Rows

# On an H100, cuBLAS is a fifth faster than the fused kernel at 224 and 390 rows, and slower at 448.
_LEAST_FUSED_ROWS = 420

Rows = Tensor | Fp8Rows
"""A linear layer's input, `[tokens, features]`, in the format that the strategy works in."""


class Projection(nn.Linear):
    """A linear layer outside the blocks. It takes adapters, but never computes in FP8."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, selected().adapt(self, self.weight), self.bias)


class Linear(nn.Linear):
    """A linear layer of a block."""

    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias)
        self.scales: Tensor | None = None
        """`[outputs, 1]`, if the weight is stored in FP8. Each fused projection keeps its own."""
        self._wide_dtype: torch.dtype | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its results."""
        return self._wide_dtype or self.weight.dtype

    def store_in_fp8(self, dtype: torch.dtype) -> None:
        """Keep the weight in FP8, and give results in `dtype`. Call this before it is loaded."""
        self.weight = nn.Parameter(self.weight.to(torch.float8_e4m3fn), requires_grad=False)
        self._wide_dtype = dtype

    def forward(self, rows: Rows) -> Tensor:
        return selected().project(rows, self, self.bias)

    def activated(self, rows: Rows, gated: bool) -> Rows:
        """Project `rows`, without a bias, and apply the MLP's activation."""
        return selected().project_activate(rows, self, gated)


class LowRank(NamedTuple):
    """An adapter's update to one weight, which is `up @ down`."""

    up: Tensor
    down: Tensor


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """One rank's share of an adapter: the update of each layer that it changes."""

    updates: Mapping[nn.Module, LowRank]
    changes_text: bool
    """Whether any of those layers is in the text tower."""


@dataclass(frozen=True)
class Strategy(ABC):
    """How to multiply by a layer's weight, and with which adapter.

    The norm before a layer and the activation after it are included, because their kernels are
    fused with the multiplication or write its input format directly.
    """

    adapter: LoadedAdapter | None = None
    scale: float = 1

    @abstractmethod
    def add_norm(
        self, x: Tensor, update: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Rows]: ...

    @abstractmethod
    def project(self, rows: Any, layer: Linear, bias: Tensor | None) -> Tensor: ...

    @abstractmethod
    def project_activate(self, rows: Any, layer: Linear, gated: bool) -> Rows: ...

    def update_of(self, layer: nn.Module) -> LowRank | None:
        return self.adapter.updates.get(layer) if self.adapter else None

    def adapt(self, layer: nn.Module, weight: Tensor) -> Tensor:
        """Return `weight` plus the adapter's update, as a new tensor that lives for one call.

        A video has far more tokens than a weight has rows, so this moves fewer bytes than a second
        product with the input would, and the fused kernels still apply.
        """
        update = self.update_of(layer)
        return weight if update is None else torch.addmm(weight, *update, alpha=self.scale)


class Plain(Strategy):
    """Computes in the model's own dtype. An FP8 weight is widened for each call."""

    def add_norm(
        self, x: Tensor, update: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return ops.add_norm(x, update, gain, eps)

    def project(self, rows: Tensor, layer: Linear, bias: Tensor | None) -> Tensor:
        return F.linear(rows, self._weight_of(layer), bias)

    def project_activate(self, rows: Tensor, layer: Linear, gated: bool) -> Tensor:
        return ops.project_activate(rows, self._weight_of(layer), gated)

    def _weight_of(self, layer: Linear) -> Tensor:
        if layer.scales is None:
            return self.adapt(layer, layer.weight)
        return self.adapt(layer, layer.weight.to(layer.dtype).mul_(layer.scales))


class PlainInShortPasses(Plain):
    """`Plain` for a causal model. Its passes can be too short for the fused MLP's large tiles."""

    def project_activate(self, rows: Tensor, layer: Linear, gated: bool) -> Tensor:
        if len(rows) >= _LEAST_FUSED_ROWS:
            return super().project_activate(rows, layer, gated)
        return ops.activate(self.project(rows, layer, None), gated)


class Fp8(Strategy):
    """Multiplies in FP8. Each row of the input gets its own scale.

    A weight that is not stored in FP8 is rounded again at every call. That needs no second copy of
    it, and works the same for weights that are sharded or offloaded.
    """

    def add_norm(
        self, x: Tensor, update: Tensor | None, gain: Tensor, eps: float
    ) -> tuple[Tensor, Fp8Rows]:
        return ops.add_norm_fp8(x, update, gain, eps)

    def project(self, rows: Rows, layer: Linear, bias: Tensor | None) -> Tensor:
        x = rows if isinstance(rows, Fp8Rows) else ops.quantize(rows)
        dtype = layer.dtype
        if layer.scales is None:
            return multiply(x, ops.quantize(self.adapt(layer, layer.weight)), bias, dtype)
        out = multiply(x, Fp8Rows(layer.weight, layer.scales), bias, dtype)
        # Added to a weight that is in FP8 already, a small update would be rounded away again.
        if update := self.update_of(layer):
            narrow = F.linear(x.values.to(dtype), update.down).mul_(x.scales)
            out.addmm_(narrow, update.up.T, alpha=self.scale)
        return out

    def project_activate(self, rows: Rows, layer: Linear, gated: bool) -> Fp8Rows:
        return ops.activate_fp8(self.project(rows, layer, None), gated)


@dataclass(frozen=True)
class Fp8InShortPasses(Fp8):
    """`Fp8` for one causal job, whose passes are too short to repay rounding the weights again.

    Each weight has one scale, as in NVIDIA's FP8 checkpoints, and the rows get theirs after the
    product. cuBLAS has tiles for a few hundred rows only in that form, which is a third faster.
    """

    kept: dict[Linear, Fp8Rows] = field(default_factory=dict, compare=False)

    def project(self, rows: Rows, layer: Linear, bias: Tensor | None) -> Tensor:
        x = rows if isinstance(rows, Fp8Rows) else ops.quantize(rows)
        out = ops.scale_rows(self._unscaled_product(x, layer), x.scales)
        return out if bias is None else out + bias

    def project_activate(self, rows: Rows, layer: Linear, gated: bool) -> Fp8Rows:
        assert isinstance(rows, Fp8Rows)
        return ops.activate_fp8(self._unscaled_product(rows, layer), gated, rows.scales)

    def _unscaled_product(self, x: Fp8Rows, layer: Linear) -> Tensor:
        if layer not in self.kept:
            self.kept[layer] = _with_one_scale(self.adapt(layer, layer.weight))
        weight = self.kept[layer]
        return multiply(Fp8Rows(x.values, _one(x.values.device)), weight, None, layer.dtype)


def _with_one_scale(weight: Tensor) -> Fp8Rows:
    """Round a weight to FP8. Its scale is a power of two, so that dividing rounds nothing."""
    largest = torch.linalg.vector_norm(weight, torch.inf).float().clamp(min=1e-12)
    scale = (largest / ops.FP8_MAX).log2().ceil().exp2()
    return Fp8Rows((weight / scale).to(torch.float8_e4m3fn), scale.view(1, 1))


@functools.cache
def _one(device: torch.device) -> Tensor:
    return torch.ones(1, 1, device=device)


def multiply(x: Fp8Rows, weight: Fp8Rows, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return what `F.linear` does, for factors in FP8."""
    (a, a_scales), (b, b_scales) = x, weight
    if has_fp8(b.device, dtype) and not any(side % 16 for side in b.shape):
        return torch._scaled_mm(
            a, b.T, a_scales, b_scales.T, bias, out_dtype=dtype, use_fast_accum=True
        )
    return F.linear((a.float() * a_scales).to(dtype), (b.float() * b_scales).to(dtype), bias)


_DEFAULT: Strategy = Plain()
_selected = ContextVar("linear strategy", default=_DEFAULT)


@contextmanager
def using(strategy: Strategy) -> Iterator[None]:
    """Run this thread's linear layers with `strategy` until the `with` block ends."""
    token = _selected.set(strategy)
    try:
        yield
    finally:
        _selected.reset(token)


def selected() -> Strategy:
    """Return the strategy that `using` has selected in this thread."""
    return _selected.get()


class AddNorm(nn.Module):
    """Adds an update to the residual stream, and RMS-normalises the sum for a `Linear`."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor, update: Tensor | None) -> tuple[Tensor, Rows]:
        return selected().add_norm(x, update, self.weight, self.eps)


def has_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the device multiplies in FP8. If not, `Fp8` imitates the rounding, slowly."""
    return dtype == torch.bfloat16 and "fp8" not in ruled_out and _has_fp8_cores(device)


@functools.cache
def _has_fp8_cores(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= ops.FP8_CAPABILITY


def normal_parameter(*shape: int, std: float = 1.0) -> nn.Parameter:
    """Return a parameter drawn from a normal distribution.

    Nothing is drawn on the meta device, where that takes PyTorch two seconds of imports.
    """
    values = torch.empty(shape)
    return nn.Parameter(values if values.is_meta else values.normal_().mul_(std))
