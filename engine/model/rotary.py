"""Token positions on three axes (time, row, column), and their rotary embeddings (3D mRoPE)."""

import functools
import math

import torch
from torch import Tensor

from ...spec.architecture import Architecture, TransformerConfig


def text_positions(tokens: int, device: torch.device) -> Tensor:
    """Return `[tokens, 3]`. A text token has its index as its position on all three axes."""
    return torch.arange(tokens, dtype=torch.float32, device=device)[:, None].expand(-1, 3)


def video_positions(
    model: Architecture, latent_shape: tuple[int, int, int], fps: float, first: int = 0
) -> Tensor:
    """Return `[tokens, 3]` for latent frames, rows and columns, from the latent frame `first`."""
    config, stride = model.transformer, model.vae.scale_factor_temporal
    rows, columns = (math.ceil(side / config.latent_patch_size) for side in latent_shape[1:])
    sizes = latent_shape[0], rows, columns
    return _grid(config, sizes, fps / stride, config.base_fps / stride, first)


def sound_positions(config: TransformerConfig, tokens: int) -> Tensor:
    """Return `[tokens, 3]`, counted from the start of the clip."""
    return _grid(config, (tokens, 1, 1), config.sound_latent_fps, config.base_fps)


def action_positions(model: Architecture, frames: range, fps: float) -> Tensor:
    """Return `[tokens, 3]` for the actions that lead to these frames of the clip."""
    config = model.transformer
    base_rate = config.base_fps / model.vae.scale_factor_temporal
    return _grid(config, (len(frames), 1, 1), fps, base_rate, frames.start)


def after_text(config: TransformerConfig, positions: Tensor, text_tokens: int) -> Tensor:
    """Shift a clip's positions so that they begin a fixed margin after the prompt's."""
    start = text_tokens + config.unified_3d_mrope_temporal_modality_margin
    corner = 0 if config.unified_3d_mrope_reset_spatial_ids else start
    return positions + positions.new_tensor([start, corner, corner])


def rotation(config: TransformerConfig, positions: Tensor) -> Tensor:
    """Return `[..., head_dim]` in float32: the cosines of each position's angles, then the
    sines."""
    frequencies, axes = _frequencies(config, positions.device)
    angles = positions.index_select(-1, axes) * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def _grid(
    config: TransformerConfig,
    sizes: tuple[int, int, int],
    rate: float,
    base_rate: float,
    first: int = 0,
) -> Tensor:
    time, row, column = (torch.arange(size, dtype=torch.float32) for size in sizes)
    time += first
    if config.enable_fps_modulation:
        # Keep diffusers' order of operations. Positions end up near 15,000, where one float32
        # rounding already changes an angle by 0.001 rad.
        time = time / rate * base_rate
    return torch.cartesian_prod(time, row, column)


@functools.cache
def _frequencies(config: TransformerConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each rotary frequency, and the axis whose position it encodes."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    # The frequencies go to time, row and column in turn. Time gets those that are left over.
    axes = torch.zeros(len(frequencies), dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * config.rope_axes_dim[axis] : 3] = axis
    return frequencies.to(device), axes.to(device)
