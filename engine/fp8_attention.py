"""`speedup: fp8_attention`: which steps attend in FP8, and the check that each layer must pass.

A layer first attends from a sample of its rows, both in FP8 and in BF16. If the two differ too
much, the layer stays in BF16 for that step. So nothing but the tally outlasts a step.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..spec.architecture import StepPolicy, TransformerConfig
from .guard import Guard, OwnBranches
from .kernels.ops import Fp8Heads
from .model.attention import LayerAttention, attend_fp8, backend
from .parallel.mesh import Mesh

TOLERANCE = 0.2
"""The largest error of a key head, as a share of how much its result varies between rows."""
LEAST_TOKENS = 8192
"""With fewer tokens, rounding and checking take longer than FP8 saves."""
_CHECKED_ROWS = 128
# So few rows fill a GPU only if their keys are split. The FP8 sample's keys are not split, since
# it has to round its sums as the whole call will.
_SPLITS = 4
# A result that barely varies would fail by BF16's own rounding, so its spread counts as at least
# this share of its size.
_LEAST_SPREAD = 1 / 32


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    return backend(device, dtype) == "flash-attention-3"


def inner_steps(steps: int) -> list[int]:
    """Return the steps that may attend in FP8. The outer ones stay in BF16, as under `fp8`."""
    return [step for step in range(steps) if StepPolicy().is_fp8(step, steps)]


class GuardedFp8Attention:
    """The FP8 attention of one generation, which it uses at these `steps`."""

    def __init__(self, config: TransformerConfig, steps: Sequence[int], mesh: Mesh) -> None:
        self.steps = steps
        self.guard = Guard(config, mesh, TOLERANCE)

    def guarded(
        self, attention: LayerAttention, branches: OwnBranches, step: int
    ) -> LayerAttention:
        """Wrap `attention`, so that it gets a layer's FP8 heads only if they pass the check."""
        return partial(self._attend, attention, branches, step)

    def _attend(
        self,
        attention: LayerAttention,
        branches: OwnBranches,
        step: int,
        layer: int,
        control: int,
        q: Tensor,
        kv: Tensor,
        lengths: Sequence[int],
        fp8: Fp8Heads | None,
    ) -> Tensor:
        assert fp8 is not None
        errors = errors_of(q, kv, lengths, fp8, checked_rows(q.shape[1], step))
        accepted = self.guard.accepts(errors.unbind(), branches, q.shape[1] ** 2)
        return attention(layer, control, q, kv, lengths, fp8 if accepted else None)


def checked_rows(tokens: int, turn: int) -> slice:
    """Return a sample of rows from all over the clip, which differs at each `turn`."""
    # An odd stride seldom divides a frame's width, which would sample only a few of its columns.
    stride = math.ceil(tokens / _CHECKED_ROWS) | 1
    return slice(turn % stride, None, stride)


def errors_of(q: Tensor, kv: Tensor, lengths: Sequence[int], fp8: Fp8Heads, rows: slice) -> Tensor:
    """Return `[batch, key heads]`: FP8's RMS error in these rows, over their standard deviation.

    The size of the result would be a lax measure, since most of it can be the values' offset.
    """
    sample, key_heads = q[:, rows].contiguous(), kv.shape[2] // 2
    exact = torch.empty_like(sample)
    for index, length in enumerate(lengths):
        own = slice(index, index + 1)
        k, v = kv[own, :length].chunk(2, dim=2)
        torch.ops.fa3_fwd.fwd(sample[own], k, v, out=exact[own], num_splits=_SPLITS)
    rounded = attend_fp8(sample, kv, lengths, fp8._replace(q=fp8.q[:, rows]))
    return errors_between(rounded, exact, key_heads)


def errors_between(rounded: Tensor, exact: Tensor, key_heads: int) -> Tensor:
    """Return what `errors_of` does, from the two results."""

    def by_key_head(x: Tensor) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(x.view(*x.shape[:2], key_heads, -1), dim=(1, 3))
        return norms

    exact = exact.float()
    spread = by_key_head(exact - exact.mean(1, keepdim=True))
    return by_key_head(rounded - exact) / spread.maximum(_LEAST_SPREAD * by_key_head(exact))
