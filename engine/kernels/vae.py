"""Triton kernels for the VAE's operations in `ops.py`, each one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 4096


def _tile(channels: int) -> tuple[int, int]:
    """Return how many pixels and channels one Triton program handles."""
    block = triton.next_power_of_2(channels)
    return max(1, _TILE // block), block


@triton.jit(do_not_specialize=["pixels", "out_pixels"])
def _norm_silu(
    x: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    pixels: int,
    out_pixels: int,
    channels: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    frame = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    channel = tl.arange(0, block)[None, :]
    inside = (pixel < pixels) & (channel < channels)
    y = tl.load(x + (frame * pixels + pixel) * channels + channel, inside, other=0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + channel, channel < channels, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.maximum(tl.sum(y * y, axis=1), 1e-24) / channels)[:, None]
    y = y * scale * tl.load(gain + channel, channel < channels).to(tl.float32)
    tl.store(out + (frame * out_pixels + pixel) * channels + channel, y * tl.sigmoid(y), inside)


def norm_silu(x: Tensor, bias: Tensor | None, gain: Tensor, out: Tensor) -> None:
    x = x.contiguous()
    frames, rows, columns, channels = x.shape
    tile, block = _tile(channels)
    _norm_silu[(triton.cdiv(rows * columns, tile), frames)](
        x, bias, gain, out, rows * columns, out.stride(0) // channels, channels, tile, block
    )


@triton.jit(do_not_specialize=["pixels"])
def _add_bias(
    x: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    pixels: int,
    channels: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * tile + tl.arange(0, tile)[:, None]
    channel = tl.arange(0, block)[None, :]
    inside = (pixel < pixels) & (channel < channels)
    at = pixel * channels + channel
    y = tl.load(x + at, inside).to(tl.float32) + tl.load(skip + at, inside).to(tl.float32)
    tl.store(out + at, y + tl.load(bias + channel, channel < channels).to(tl.float32), inside)


def add_bias(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    x, skip, channels = x.contiguous(), skip.contiguous(), len(bias)
    pixels, (tile, block) = x.numel() // channels, _tile(channels)
    out = torch.empty_like(x)
    _add_bias[(triton.cdiv(pixels, tile),)](x, bias, skip, out, pixels, channels, tile, block)
    return out


@triton.jit(do_not_specialize=["rows", "columns", "dropped"])
def _interleave_phases(
    phases: tl.tensor,
    bias: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    rows: int,
    columns: int,
    dropped: int,
    time_factor: tl.constexpr,
    skip_channels: tl.constexpr,
    channels: tl.constexpr,
    tile: tl.constexpr,
    block: tl.constexpr,
) -> None:
    frame = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * tile + tl.arange(0, tile)[:, None]
    channel = tl.arange(0, block)[None, :]
    inside = (pixel < 4 * rows * columns) & (channel < channels)
    y, x = pixel // (2 * columns), pixel % (2 * columns)
    i, a, j, b = y // 2, y % 2, x // 2, x % 2
    phase = 2 * a + b

    at = ((frame * (rows + 1) + i + a) * (columns + 1) + j + b) * 4 + phase
    value = tl.load(phases + at * channels + channel, inside).to(tl.float32)
    value += tl.load(bias + channel, channel < channels).to(tl.float32)

    before, half = (frame + dropped) // time_factor, (frame + dropped) % time_factor
    repeats: tl.constexpr = channels * time_factor * 4 // skip_channels
    dealt = ((channel * time_factor + half.to(tl.int32)) * 4 + phase) // repeats
    shortcut = skip + ((before * rows + i) * columns + j) * skip_channels + dealt
    value += tl.load(shortcut, inside).to(tl.float32)
    tl.store(out + (frame * 4 * rows * columns + pixel) * channels + channel, value, inside)


def interleave_phases(phases: Tensor, bias: Tensor, skip: Tensor, time_factor: int) -> Tensor:
    frames, channels = len(phases), len(bias)
    skip_frames, rows, columns, skip_channels = skip.shape
    out = phases.new_empty(frames, 2 * rows, 2 * columns, channels)
    tile, block = _tile(channels)
    _interleave_phases[(triton.cdiv(4 * rows * columns, tile), frames)](
        phases.contiguous(),
        bias,
        skip.contiguous(),
        out,
        rows,
        columns,
        skip_frames * time_factor - frames,
        time_factor,
        skip_channels,
        channels,
        tile,
        block,
        num_warps=8,
    )
    return out
