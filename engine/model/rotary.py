"""Positions on three axes (time, row, column) and the rotations that encode them."""

import functools

import torch
from torch import Tensor

from ...spec.architecture import Architecture, TransformerConfig


def text_positions(tokens: int, device: torch.device) -> Tensor:
    """`[tokens, 3]`: text counts up on all three axes."""
    return torch.arange(tokens, dtype=torch.float32, device=device)[:, None].expand(-1, 3)


def generation_positions(
    model: Architecture,
    latent_shape: tuple[int, int, int],
    fps: float,
    text_tokens: int,
    sound_tokens: int = 0,
) -> Tensor:
    """`[tokens, 3]`, video then sound. Time starts a margin after the text, whose length varies."""
    config, stride = model.transformer, model.vae.scale_factor_temporal
    start = text_tokens + config.unified_3d_mrope_temporal_modality_margin
    corner = 0 if config.unified_3d_mrope_reset_spatial_ids else start

    def grid(frames: int, rows: int, columns: int, rate: float, base_rate: float) -> Tensor:
        time, row, column = (torch.arange(n, dtype=torch.float32) for n in (frames, rows, columns))
        if config.enable_fps_modulation:
            # The order of these float32 operations matters: near 15,000 one rounding is 0.001 rad.
            time = time / rate * base_rate
        return torch.cartesian_prod(time + start, row + corner, column + corner)

    rows, columns = (-(-side // config.latent_patch_size) for side in latent_shape[1:])
    video = grid(latent_shape[0], rows, columns, fps / stride, config.base_fps / stride)
    return torch.cat([video, grid(sound_tokens, 1, 1, config.sound_latent_fps, config.base_fps)])


def rotation(config: TransformerConfig, positions: Tensor) -> Tensor:
    """`[..., head_dim]` in float32: the cosines of each position's angles, then their sines."""
    frequencies, axes = _frequencies(config, positions.device)
    angles = positions.index_select(-1, axes) * frequencies
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


@functools.cache
def _frequencies(config: TransformerConfig, device: torch.device) -> tuple[Tensor, Tensor]:
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies = 1.0 / config.rope_theta**exponents
    # Frequencies are dealt to time, row and column in turn; time takes what is left.
    axes = torch.zeros(len(frequencies), dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * config.rope_axes_dim[axis] : 3] = axis
    return frequencies.to(device), axes.to(device)
