"""Positions on three axes (time, row, column) and the rotations that encode them."""

import torch
from torch import Tensor

from ..spec.architecture import Architecture, TransformerConfig


def text_positions(tokens: int) -> Tensor:
    """`[tokens, 3]`: text counts up on all three axes."""
    return torch.arange(tokens, dtype=torch.float32)[:, None].expand(-1, 3)


def video_positions(
    model: Architecture, latent_shape: tuple[int, int, int], fps: float, text_tokens: int
) -> Tensor:
    """`[tokens, 3]`. Time starts a margin after the text, so each prompt length has its own."""
    config, stride = model.transformer, model.vae.scale_factor_temporal
    frames, rows, columns = latent_shape
    start = text_tokens + config.unified_3d_mrope_temporal_modality_margin
    time = torch.arange(frames, dtype=torch.float32)
    if config.enable_fps_modulation:
        # The order of these float32 operations matters: near 15,000 one rounding is 0.001 rad.
        time = time / (fps / stride) * (config.base_fps / stride)
    corner = 0 if config.unified_3d_mrope_reset_spatial_ids else start
    row, column = (
        torch.arange(-(-side // config.latent_patch_size), dtype=torch.float32) + corner
        for side in (rows, columns)
    )
    return torch.cartesian_prod(time + start, row, column)


def rotation(config: TransformerConfig, positions: Tensor) -> Tensor:
    """`[..., head_dim]` in float32: the cosines of each position's angles, then their sines."""
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    # Frequencies are dealt to time, row and column in turn; time takes what is left.
    axes = torch.zeros(len(frequencies), dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * config.rope_axes_dim[axis] : 3] = axis
    angles = positions[..., axes.to(positions.device)] * frequencies.to(positions.device)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)
