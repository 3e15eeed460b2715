"""The element-wise work between matrix products, in plain PyTorch.

These definitions run on a CPU and in training. For inference on a GPU, each is replaced by the
Triton kernel of the same name in this folder. Both versions compute in float32 and round once.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

FP8_CAPABILITY = (8, 9)
FP8_MAX = 448
# FP8 is as precise for small values as for large ones, so a scale that comes from a sample can
# leave room for values this many times as large.
_HEADROOM = 16


class Fp8Rows(NamedTuple):
    """`[rows, columns]` in FP8 E4M3, and the `[rows, 1]` float32 scales that restore them."""

    values: Tensor
    scales: Tensor


class Calibration(NamedTuple):
    """How attention's inputs are brought into FP8's range."""

    centres: Tensor
    """`[batch, key heads then value heads, head_dim]`: what is subtracted before rounding."""
    scales: Tensor
    """`[batch, 3, key heads]` in float32: the scales that restore queries, keys and values."""


class Fp8Heads(NamedTuple):
    """Attention's inputs in FP8 E4M3, shaped as `norm_rotate` gives them, but without the text."""

    q: Tensor
    kv: Tensor
    centres: Tensor
    scales: Tensor

    def sample(self, index: int) -> "Fp8Heads":
        return Fp8Heads(*(part[index] for part in self))


def _fused_in(
    module: str, capability: tuple[int, int] = (8, 0)
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Use the function's namesake in `module` on GPUs of at least this compute capability."""

    def decorate(plain: Callable[P, R]) -> Callable[P, R]:
        @functools.cache
        def for_gpu(device: torch.device) -> Any:
            if torch.cuda.get_device_capability(device) < capability or not find_spec("triton"):
                return plain
            return getattr(import_module(f".{module}", __package__), plain.__name__)

        @functools.wraps(plain)
        def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
            first: Any = args[0]
            fused = first.is_cuda and not torch.is_grad_enabled()
            return (for_gpu(first.device) if fused else plain)(*args, **kwargs)

        return dispatch

    return decorate


def _rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    x = x.float()
    return x if gain is None else F.rms_norm(x, x.shape[-1:], gain.float(), eps)


@_fused_in("transformer")
def add_norm(x: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return `x + update`, and the RMS norm of that sum. All are `[rows, hidden]`."""
    if update is not None:
        x = x + update
    return x, _rms_norm(x, gain, eps).to(x.dtype)


@_fused_in("transformer")
def activate(x: Tensor, gated: bool) -> Tensor:
    """Apply SwiGLU to rows that hold the gate and then the value, or squared ReLU if not
    `gated`."""
    if not gated:
        return x.float().relu().square().to(x.dtype)
    gate, value = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * value).to(x.dtype)


@_fused_in("matmul", (9, 0))
def project_activate(x: Tensor, weight: Tensor, gated: bool) -> Tensor:
    """Multiply by the MLP's first weight, and apply `activate`."""
    return activate(F.linear(x, weight), gated)


@_fused_in("transformer")
def norm_rotate(
    qkv: Tensor,
    key_heads: int,
    gains: tuple[Tensor | None, Tensor | None],
    eps: float,
    rotation: Tensor,
    text: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Apply the RMS norm and rotary embedding to queries and keys, ready for attention.

    `qkv` is `[batch, tokens, heads, head_dim]`: query heads, then key heads, then value heads.
    `rotation` is `[batch, tokens, head_dim]`: cosines, then sines. Returns the queries, and the
    key and value heads of these tokens followed by those of `text`.
    """
    q, k, v = qkv.split([qkv.shape[2] - 2 * key_heads, key_heads, key_heads], dim=2)
    cos, sin = rotation[:, :, None].chunk(2, dim=-1)

    def rotate(x: Tensor, gain: Tensor | None) -> Tensor:
        a, b = _rms_norm(x, gain, eps).chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)

    kv = torch.cat([rotate(k, gains[1]), v], dim=2)
    return rotate(q, gains[0]), kv if text is None else torch.cat([kv, text], dim=1)


@_fused_in("transformer", FP8_CAPABILITY)
def quantize(x: Tensor) -> Fp8Rows:
    """Round to FP8, with one scale for each row."""
    scales = x.abs().amax(dim=1, keepdim=True).float().clamp(min=1e-12) / FP8_MAX
    return Fp8Rows((x / scales).to(torch.float8_e4m3fn), scales)


@_fused_in("transformer", FP8_CAPABILITY)
def add_norm_fp8(
    x: Tensor, update: Tensor | None, gain: Tensor, eps: float
) -> tuple[Tensor, Fp8Rows]:
    x, normed = add_norm(x, update, gain, eps)
    return x, quantize(normed)


@_fused_in("transformer", FP8_CAPABILITY)
def activate_fp8(x: Tensor, gated: bool, row_scales: Tensor | None = None) -> Fp8Rows:
    """Activate and round `x`, after multiplying it by any `[rows, 1]` scales."""
    return quantize(activate(x if row_scales is None else x * row_scales, gated))


@_fused_in("transformer")
def scale_rows(x: Tensor, scales: Tensor) -> Tensor:
    """Multiply `[rows, columns]` by `[rows, 1]` in float32."""
    return (x * scales).to(x.dtype)


def calibrate(q: Tensor, kv: Tensor) -> Calibration:
    """Find centres and scales from a sample of tokens, as `norm_rotate` gives them.

    Trained keys and values have large offsets, which would use up FP8's three bits. Softmax
    ignores an offset of all keys, and one of all values can be added back, so any centre is exact.
    """
    key_heads = kv.shape[2] // 2
    parts = q.unflatten(2, (key_heads, -1)).flatten(3), kv
    largest = torch.cat([part.abs().amax((1, 3)) for part in parts], dim=1).float()
    scales = largest.clamp(min=1e-12) * (_HEADROOM / FP8_MAX)
    return Calibration(kv.mean(1), scales.view(-1, 3, key_heads))


def round_heads(q: Tensor, kv: Tensor, calibration: Calibration) -> Fp8Heads:
    """Centre the keys and values of the tokens of `q`, and round all three to FP8."""
    scales = calibration.scales
    q_units = scales[:, 0].repeat_interleave(q.shape[2] // scales.shape[2], dim=1)
    return Fp8Heads(
        _in_units(q, q_units), round_keys(kv[:, : q.shape[1]], calibration), *calibration
    )


def round_keys(kv: Tensor, calibration: Calibration) -> Tensor:
    """Centre keys and values, and round them to FP8."""
    centres, scales = calibration
    return _in_units(kv.float() - centres[:, None], scales[:, 1:].flatten(1))


def _in_units(x: Tensor, units: Tensor) -> Tensor:
    return (x / units[:, None, :, None]).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


@_fused_in("transformer", FP8_CAPABILITY)
def norm_rotate_fp8(
    qkv: Tensor,
    key_heads: int,
    gains: tuple[Tensor | None, Tensor | None],
    eps: float,
    rotation: Tensor,
    text: Tensor,
    calibration: Calibration,
) -> tuple[Tensor, Tensor, Fp8Heads]:
    """Return what `norm_rotate` does, and a copy of that in FP8."""
    q, kv = norm_rotate(qkv, key_heads, gains, eps, rotation, text)
    return q, kv, round_heads(q, kv, calibration)


@_fused_in("transformer")
def merge_attention(
    out: Tensor, log_sums: Tensor, centres: Tensor, other: Tensor, other_log_sums: Tensor
) -> None:
    """Combine the results of attending to two sets of keys, in `out`.

    Both results are `[tokens, heads, head_dim]`, and the log-sum-exps of their scores are
    `[heads, tokens]`. The values behind `out` lacked their `centres`, `[key heads, head_dim]`.
    """
    restored = out.float() + centres.repeat_interleave(out.shape[1] // len(centres), dim=0)
    share = (log_sums - other_log_sums).sigmoid().T[..., None]
    out.copy_(other.float().lerp(restored, share))


@_fused_in("transformer")
def merge_parts(
    parts: Tensor, log_sums: Tensor, centres: Tensor, other: Tensor, other_log_sums: Tensor
) -> Tensor:
    """Return what `merge_attention` makes of `other` and the results for several parts of the keys.

    `parts` is `[parts, rows, key heads, head_dim]`, with a row for each token and each of a key
    head's queries. `log_sums` is `[parts, key heads, rows]`.
    """
    tokens = len(other)
    restored = (parts.float() + centres).unflatten(1, (tokens, -1)).transpose(2, 3).flatten(2, 3)
    by_head = log_sums.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2, 3)
    shares = torch.cat([by_head, other_log_sums.T[None]]).softmax(0)[..., None]
    return (shares * torch.cat([restored, other[None]])).sum(0).to(other.dtype)


@_fused_in("vae")
def norm_silu(x: Tensor, bias: Tensor | None, gain: Tensor, out: Tensor) -> None:
    """Write SiLU of the channel-wise RMS norm of `x + bias` to `out`. Both are `[T, H, W, C]`."""
    y = x.float() if bias is None else x.float() + bias
    out.copy_(F.silu(F.normalize(y, dim=-1) * (gain.flatten().float() * x.shape[-1] ** 0.5)))


@_fused_in("vae")
def add_bias(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    """Return `x + bias + skip`, for `[T, H, W, C]`."""
    return (x.float() + bias + skip).to(x.dtype)


@_fused_in("vae")
def interleave_phases(phases: Tensor, bias: Tensor, skip: Tensor, time_factor: int) -> Tensor:
    """Interleave an upsampling convolution's four phases and add the up-block's shortcut.

    Each input pixel (i, j) becomes four output pixels, one for each phase (a, b). `phases` is
    `[T, H + 1, W + 1, 4 * C]`, and holds that pixel's phase (a, b) at (i + a, j + b). The shortcut
    spreads the channels of `skip` over the new pixels and frames, as a pixel shuffle does.
    """
    frames, rows, columns = len(phases), skip.shape[1], skip.shape[2]
    channels = len(bias)
    spread = skip.repeat_interleave(channels * time_factor * 4 // skip.shape[-1], dim=-1)
    spread = spread.unflatten(-1, (channels, time_factor, 2, 2))
    # [t, h, w, c, dt, a, b] -> [t, dt, h, a, w, b, c]; a clip's first frame is not doubled.
    out: Tensor = spread.permute(0, 4, 1, 5, 2, 6, 3).flatten(0, 1)[-frames:].float() + bias
    for phase, part in enumerate(phases.chunk(4, dim=-1)):
        a, b = divmod(phase, 2)
        out[:, :, a, :, b] += part[:, a : a + rows, b : b + columns]
    return out.reshape(frames, 2 * rows, 2 * columns, channels).to(phases.dtype)
