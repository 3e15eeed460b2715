"""The transformer's element-wise work, one pass over memory each. `engine.ops` defines them."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _add_norm(
    x: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    summed: tl.tensor,
    normed: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    column = tl.arange(0, block)
    inside = column < width
    at = tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(x + at, inside, other=0.0)
    if update is not None:
        added = row.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)
        row = added.to(row.dtype)
        tl.store(summed + at, row, inside)
    wide = row.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / width + eps)
    tl.store(normed + at, wide * scale * tl.load(gain + column, inside).to(tl.float32), inside)


def add_norm(x: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    x = x.contiguous()
    summed = x if update is None else torch.empty_like(x)
    normed = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _add_norm[(rows,)](x, update, gain, summed, normed, eps, width, block, num_warps=8)
    return summed, normed


@triton.jit
def _activate(
    x: tl.tensor, out: tl.tensor, gated: tl.constexpr, width: tl.constexpr, block: tl.constexpr
) -> None:
    program = tl.program_id(0).to(tl.int64)
    row = program // tl.cdiv(width, block)
    column = program % tl.cdiv(width, block) * block + tl.arange(0, block)
    inside = column < width
    if gated:
        gate = tl.load(x + row * 2 * width + column, inside).to(tl.float32)
        value = tl.load(x + row * 2 * width + width + column, inside).to(tl.float32)
        result = gate * tl.sigmoid(gate) * value
    else:
        positive = tl.maximum(tl.load(x + row * width + column, inside).to(tl.float32), 0.0)
        result = positive * positive
    tl.store(out + row * width + column, result, inside)


def activate(x: Tensor, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (2 if gated else 1)
    out = x.new_empty(rows, width)
    _activate[(rows * triton.cdiv(width, 1024),)](x, out, gated, width, 1024)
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


@triton.jit(do_not_specialize=["tokens", "stored_tokens", "text_tokens"])
def _norm_rotate(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    rotation: tl.tensor,
    text: tl.tensor,
    q: tl.tensor,
    kv: tl.tensor,
    tokens: int,
    stored_tokens: int,
    text_tokens: int,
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
        row = qkv + (sample * stored_tokens + token) * (q_width + 2 * k_width)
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
    stored_tokens = qkv.stride(0) // (heads * head_dim)  # more than `tokens` if padding was cut
    sizes = query_heads, key_heads, head_dim // 2
    _norm_rotate[(tokens + text_tokens, batch)](
        qkv,
        *gains,
        rotation,
        text,
        q,
        kv,
        tokens,
        stored_tokens,
        text_tokens,
        eps,
        *sizes,
        *map(triton.next_power_of_2, sizes),
    )
    return q, kv


@triton.jit
def _quantize(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor, width: tl.constexpr, block: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    values = tl.load(x + row * width + column, column < width, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-12) / 448.0
    tl.store(scales + row, scale)
    tl.store(out + row * width + column, (values * (1.0 / scale)).to(tl.float8e4nv), column < width)


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out = x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _quantize[(rows,)](
        x.contiguous(), out, scales, width, block, num_warps=16 if block > 4096 else 4
    )
    return out, scales
