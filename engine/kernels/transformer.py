"""Triton kernels for the transformer's operations in `ops.py`, each one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .ops import Calibration, Fp8Heads, Fp8Rows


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
    row_scales: tl.tensor,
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
        if row_scales is not None:
            unit = tl.load(row_scales + row)
            gate, value = gate * unit, value * unit
        result = gate * tl.sigmoid(gate) * value
    else:
        positive = tl.maximum(tl.load(x + row * width + column, inside).to(tl.float32), 0.0)
        if row_scales is not None:
            positive *= tl.load(row_scales + row)
        result = positive * positive
    _store_row(out + row * width, None if scales is None else scales + row, result, column, inside)


def activate(x: Tensor, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty(rows, width)
    _activate[(rows * triton.cdiv(width, 1024),)](x, out, None, None, gated, width, 1024)
    return out


def activate_fp8(x: Tensor, gated: bool, row_scales: Tensor | None = None) -> Fp8Rows:
    width = x.shape[1] // (2 if gated else 1)
    out = _empty_fp8(x, width)
    _activate[(len(x),)](x, *out, row_scales, gated, **_whole_row(width))
    return out


@triton.jit
def _scale_rows(
    x: tl.tensor, scales: tl.tensor, out: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    inside, at = column < width, row * width + column
    tl.store(out + at, tl.load(x + at, inside).to(tl.float32) * tl.load(scales + row), inside)


def scale_rows(x: Tensor, scales: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _scale_rows[(len(x),)](x, scales, out, **_whole_row(x.shape[1]))
    return out


@triton.jit
def _store_rounded(
    out: tl.tensor,
    centres: tl.tensor,
    scales: tl.tensor,
    values: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
) -> None:
    """Store `values` in FP8, less any `centres`. Those beyond the scale's range saturate."""
    if centres is not None:
        values -= tl.load(centres + at, inside).to(tl.float32)
    tl.store(out + at, (values * (1.0 / scales)).to(tl.float8e4nv), inside)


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
    rounded: tl.tensor = None,
    centres: tl.tensor = None,
    scales: tl.tensor = None,
    heads_per_scale: tl.constexpr = 1,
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
    low = a * cos - b * sin
    tl.store(target + at, low, inside)
    high = b * cos + a * sin
    tl.store(target + at + half, high, inside)
    if rounded is not None:
        units = tl.load(scales + head // heads_per_scale, head < heads, other=1.0)
        _store_rounded(rounded, centres, units, low, at, inside)
        _store_rounded(rounded, centres, units, high, at + half, inside)


@triton.jit(do_not_specialize=["tokens", "text_tokens", "sample_stride", "token_stride"])
def _norm_rotate(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    rotation: tl.tensor,
    text: tl.tensor,
    q: tl.tensor,
    kv: tl.tensor,
    q_fp8: tl.tensor,
    kv_fp8: tl.tensor,
    centres: tl.tensor,
    scales: tl.tensor,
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
        if q_fp8 is None:
            own_q, own_kv, own_centres, q_scales, k_scales = None, None, None, None, None
        else:
            own_q = q_fp8 + (sample * tokens + token) * q_width
            own_kv = kv_fp8 + (sample * tokens + token) * 2 * k_width
            own_centres = centres + sample * 2 * k_width
            q_scales = scales + sample * 3 * k_heads
            k_scales = q_scales + k_heads
        _rotate_heads(
            *(row, queries, q_gain, angles, eps, q_heads, half, q_block, half_block),
            *(own_q, None, q_scales, q_heads // k_heads),
        )
        _rotate_heads(
            *(row + q_width, keys, k_gain, angles, eps, k_heads, half, k_block, half_block),
            *(own_kv, own_centres, k_scales),
        )
        values = tl.load(row + q_width + k_width + column, inside)
        tl.store(keys + k_width + column, values, inside)
        if q_fp8 is not None:
            units = tl.load(k_scales + k_heads + column // (2 * half), inside, other=1.0)
            _store_rounded(
                own_kv, own_centres, units, values.to(tl.float32), k_width + column, inside
            )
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
    fp8: Fp8Heads | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `ops.norm_rotate`, and also write the result into `fp8` if that is given."""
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
        *(fp8 or [None] * 4),
        tokens,
        text_tokens,
        *strides,
        eps,
        *sizes,
        *map(triton.next_power_of_2, sizes),
    )
    return q, kv


def norm_rotate_fp8(
    qkv: Tensor,
    key_heads: int,
    gains: tuple[Tensor | None, Tensor | None],
    eps: float,
    rotation: Tensor,
    text: Tensor,
    calibration: Calibration,
) -> tuple[Tensor, Tensor, Fp8Heads]:
    batch, tokens, heads, head_dim = qkv.shape
    q, kv = (
        qkv.new_empty(batch, tokens, count, head_dim, dtype=torch.float8_e4m3fn)
        for count in (heads - 2 * key_heads, 2 * key_heads)
    )
    fp8 = Fp8Heads(q, kv, *calibration)
    return *norm_rotate(qkv, key_heads, gains, eps, rotation, text, fp8), fp8


# A sample's log-sum-exps start at any address, depending on the number of tokens.
@triton.jit(do_not_specialize=["tokens", "log_sums", "other_log_sums"])
def _merge_attention(
    out: tl.tensor,
    log_sums: tl.tensor,
    centres: tl.tensor,
    other: tl.tensor,
    other_log_sums: tl.tensor,
    tokens: int,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    head_dim: tl.constexpr,
    head_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = tl.arange(0, head_block)
    own = tl.load(log_sums + row * tokens + token, row < heads)
    share = tl.sigmoid(own - tl.load(other_log_sums + row * tokens + token, row < heads))
    head, dim = row[:, None], tl.arange(0, dim_block)[None, :]
    inside, at = (head < heads) & (dim < head_dim), (token * heads + head) * head_dim + dim
    centre = tl.load(centres + head // (heads // key_heads) * head_dim + dim, inside)
    restored = tl.load(out + at, inside).to(tl.float32) + centre.to(tl.float32)
    rest = tl.load(other + at, inside).to(tl.float32)
    tl.store(out + at, rest + share[:, None] * (restored - rest), inside)


def merge_attention(
    out: Tensor, log_sums: Tensor, centres: Tensor, other: Tensor, other_log_sums: Tensor
) -> None:
    tokens, heads, head_dim = out.shape
    _merge_attention[(tokens,)](
        out,
        log_sums,
        centres,
        other,
        other_log_sums,
        tokens,
        heads,
        len(centres),
        head_dim,
        *map(triton.next_power_of_2, (heads, head_dim)),
    )


@triton.jit(do_not_specialize=["tokens"])
def _merge_parts(
    parts: tl.tensor,
    log_sums: tl.tensor,
    centres: tl.tensor,
    other: tl.tensor,
    other_log_sums: tl.tensor,
    out: tl.tensor,
    tokens: int,
    count: tl.constexpr,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    head_dim: tl.constexpr,
    head_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    group: tl.constexpr = heads // key_heads
    token = tl.program_id(0).to(tl.int64)
    head, dim = tl.arange(0, head_block)[:, None], tl.arange(0, dim_block)[None, :]
    inside, at = (head < heads) & (dim < head_dim), (token * heads + head) * head_dim + dim
    key_head, row, rows = head // group, token * group + head % group, tokens * group
    centre = tl.load(centres + key_head * head_dim + dim, inside).to(tl.float32)
    merged = tl.load(other + at, inside).to(tl.float32)
    so_far = tl.load(other_log_sums + head * tokens + token, head < heads)
    for part in tl.static_range(count):
        own = tl.load(log_sums + (part * key_heads + key_head) * rows + row, head < heads)
        source = parts + ((part * rows + row) * key_heads + key_head) * head_dim + dim
        restored = tl.load(source, inside).to(tl.float32) + centre
        merged += tl.sigmoid(own - so_far) * (restored - merged)
        so_far = tl.maximum(own, so_far) + tl.log(1 + tl.exp(-tl.abs(own - so_far)))
    tl.store(out + at, merged, inside)


def merge_parts(
    parts: Tensor, log_sums: Tensor, centres: Tensor, other: Tensor, other_log_sums: Tensor
) -> Tensor:
    (tokens, heads, head_dim), out = other.shape, torch.empty_like(other)
    _merge_parts[(tokens,)](
        parts,
        log_sums,
        centres,
        other,
        other_log_sums,
        out,
        tokens,
        len(parts),
        heads,
        len(centres),
        head_dim,
        *map(triton.next_power_of_2, (heads, head_dim)),
        num_warps=8,
    )
    return out
