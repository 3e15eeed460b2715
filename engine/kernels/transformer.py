"""Triton kernels for the transformer's operations in `ops.py`, each one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .ops import Fp8Rows


@triton.jit
def _store_row(
    out: tl.tensor, scale: tl.tensor, values: tl.tensor, column: tl.tensor, inside: tl.tensor
) -> None:
    """Store `values` unchanged, or in FP8 if `scale` points to where their scale should go."""
    if scale is None:
        tl.store(out + column, values, inside)
    else:
        unit = tl.maximum(tl.max(tl.where(inside, tl.abs(values), 0.0)), 1e-12) / 448.0
        tl.store(scale, unit)
        tl.store(out + column, (values * (1.0 / unit)).to(tl.float8e4nv), inside)


def _empty_fp8(x: Tensor, width: int) -> Fp8Rows:
    values = x.new_empty(len(x), width, dtype=torch.float8_e4m3fn)
    return Fp8Rows(values, x.new_empty(len(x), 1, dtype=torch.float32))


def _whole_row(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"width": width, "block": block, "num_warps": 16 if block > 8192 else 8}


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    values = tl.load(x + row * width + column, column < width).to(tl.float32)
    _store_row(out + row * width, scales + row, values, column, column < width)


def quantize(x: Tensor) -> Fp8Rows:
    out = _empty_fp8(x, x.shape[1])
    _quantize[(len(x),)](x.contiguous(), *out, **_whole_row(x.shape[1]))
    return out


@triton.jit
def _add_norm(
    x: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    scales: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    inside, at = column < width, row * width + column
    stream = tl.load(x + at, inside, other=0.0)
    if update is not None:
        added = stream.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)
        stream = added.to(stream.dtype)
        tl.store(summed + at, stream, inside)
    wide = stream.to(tl.float32)
    wide *= tl.rsqrt(tl.sum(wide * wide) / width + eps)
    wide *= tl.load(gain + column, inside).to(tl.float32)
    _store_row(normed + row * width, None if scales is None else scales + row, wide, column, inside)


def add_norm(x: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    summed, normed = x if update is None else torch.empty_like(x), torch.empty_like(x)
    _add_norm[(len(x),)](x, update, gain, summed, normed, None, eps, **_whole_row(len(gain)))
    return summed, normed


def add_norm_fp8(
    x: Tensor, update: Tensor | None, gain: Tensor, eps: float
) -> tuple[Tensor, Fp8Rows]:
    summed, normed = x if update is None else torch.empty_like(x), _empty_fp8(x, len(gain))
    _add_norm[(len(x),)](x, update, gain, summed, *normed, eps, **_whole_row(len(gain)))
    return summed, normed


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    gated: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(width, block)
    column = (program % tl.cdiv(width, block)).to(tl.int32) * block + tl.arange(0, block)
    inside = column < width
    if gated:
        gate = tl.load(x + row * 2 * width + column, inside).to(tl.float32)
        value = tl.load(x + row * 2 * width + width + column, inside).to(tl.float32)
        result = gate * tl.sigmoid(gate) * value
    else:
        positive = tl.maximum(tl.load(x + row * width + column, inside).to(tl.float32), 0.0)
        result = positive * positive
    _store_row(out + row * width, None if scales is None else scales + row, result, column, inside)


def activate(x: Tensor, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty(rows, width)
    _activate[(rows * triton.cdiv(width, 1024),)](x, out, None, gated, width, 1024)
    return out


def activate_fp8(x: Tensor, gated: bool) -> Fp8Rows:
    width = x.shape[1] // (2 if gated else 1)
    out = _empty_fp8(x, width)
    _activate[(len(x),)](x, *out, gated, **_whole_row(width))
    return out


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    gain: tl.tensor,
    rotation: tl.tensor,
    eps: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    head_block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    head = tl.arange(0, head_block)[:, None]
    pair = tl.arange(0, half_block)[None, :]
    inside = (head < heads) & (pair < half)
    at = head * 2 * half + pair
    a = tl.load(source + at, inside, other=0.0).to(tl.float32)
    b = tl.load(source + at + half, inside, other=0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, axis=1) / (2 * half) + eps)[:, None]
        a = a * scale * tl.load(gain + pair, pair < half).to(tl.float32)
        b = b * scale * tl.load(gain + half + pair, pair < half).to(tl.float32)
    cos = tl.load(rotation + pair, pair < half)
    sin = tl.load(rotation + half + pair, pair < half)
    tl.store(target + at, a * cos - b * sin, inside)
    tl.store(target + at + half, b * cos + a * sin, inside)


@triton.jit(do_not_specialize=["tokens", "text_tokens", "sample_stride", "token_stride"])
def _norm_rotate(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    rotation: tl.tensor,
    text: tl.tensor,
    q: tl.tensor,
    kv: tl.tensor,
    tokens: int,
    text_tokens: int,
    sample_stride: int,
    token_stride: int,
    eps: tl.constexpr,
    q_heads: tl.constexpr,
    k_heads: tl.constexpr,
    half: tl.constexpr,
    q_block: tl.constexpr,
    k_block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    token, sample = tl.program_id(0), tl.program_id(1).to(tl.int64)
    q_width: tl.constexpr = q_heads * 2 * half
    k_width: tl.constexpr = k_heads * 2 * half
    keys = kv + (sample * (tokens + text_tokens) + token) * 2 * k_width
    column = tl.arange(0, k_block * 2 * half_block)
    inside = column < k_width
    if token < tokens:
        row = qkv + (sample * sample_stride + token * token_stride) * (q_width + 2 * k_width)
        angles = rotation + (sample * tokens + token) * 2 * half
        queries = q + (sample * tokens + token) * q_width
        _rotate_heads(row, queries, q_gain, angles, eps, q_heads, half, q_block, half_block)
        _rotate_heads(row + q_width, keys, k_gain, angles, eps, k_heads, half, k_block, half_block)
        tl.store(keys + k_width + column, tl.load(row + q_width + k_width + column, inside), inside)
    elif text is not None:
        cached = text + (sample * text_tokens + token - tokens) * 2 * k_width
        tl.store(keys + column, tl.load(cached + column, inside), inside)
        tl.store(keys + k_width + column, tl.load(cached + k_width + column, inside), inside)


def norm_rotate(
    qkv: Tensor,
    key_heads: int,
    gains: tuple[Tensor | None, Tensor | None],
    eps: float,
    rotation: Tensor,
    text: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, head_dim = qkv.shape
    query_heads, text_tokens = heads - 2 * key_heads, 0 if text is None else text.shape[1]
    q = qkv.new_empty(batch, tokens, query_heads, head_dim)
    kv = qkv.new_empty(batch, tokens + text_tokens, 2 * key_heads, head_dim)
    # Under Ulysses, `qkv` can be a sliced or transposed view, so pass its strides, in rows.
    strides = (qkv.stride(axis) // (heads * head_dim) for axis in (0, 1))
    sizes = query_heads, key_heads, head_dim // 2
    _norm_rotate[(tokens + text_tokens, batch)](
        qkv,
        *gains,
        rotation,
        text,
        q,
        kv,
        tokens,
        text_tokens,
        *strides,
        eps,
        *sizes,
        *map(triton.next_power_of_2, sizes),
    )
    return q, kv
