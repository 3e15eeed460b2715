"""The VAE's encoder, from an input's frames to latents. It is not split over ranks."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....spec.architecture import VaeConfig
from ...parallel.strips import Strip
from .layers import (
    CausalConv,
    ChunkState,
    Histories,
    MidBlock,
    Norm,
    Residual,
    chunks_of,
    pointwise,
    statistics_of,
    to_channels_last,
)


class Downsample(nn.Module):
    """Halves rows and columns, and frames too if it has a `time_conv`."""

    def __init__(self, channels: int, halves_frames: bool) -> None:
        super().__init__()
        self.resample = nn.ModuleDict({"1": nn.Conv2d(channels, channels, 3, stride=2)})
        halving = nn.Conv3d(channels, channels, (3, 1, 1), stride=(2, 1, 1))
        self.time_conv = halving if halves_frames else None

    def forward(self, x: Tensor, state: ChunkState) -> Tensor:
        padded = F.pad(x, (0, 0, 0, 1, 0, 1)).movedim(-1, 1)
        y: Tensor = self.resample["1"](padded).movedim(1, -1)
        if self.time_conv is not None:
            before = state.history.get(self)
            state.history[self] = y[-1:]
            if before is not None:  # A clip's first frame is not merged with another.
                y = self.time_conv(torch.cat([before, y])[None].movedim(-1, 1))[0].movedim(0, -1)
        return y.contiguous()


class DownBlock(nn.Module):
    def __init__(
        self, entering: int, leaving: int, depth: int, downsampler: Downsample | None
    ) -> None:
        super().__init__()
        widths = [entering] + [leaving] * depth
        self.resnets = nn.ModuleList(Residual(*pair) for pair in pairwise(widths))
        self.downsampler = downsampler

    def forward(self, x: Tensor, state: ChunkState) -> Tensor:
        y = x
        for resnet in self.resnets:
            y = resnet(y, state)
        if self.downsampler is None:
            return y + _shrink(x, y.shape, 1)
        halved: Tensor = self.downsampler(y, state)
        return halved + _shrink(x, halved.shape, 1 if self.downsampler.time_conv is None else 2)


class Encoder(nn.Module):
    def __init__(self, config: VaeConfig) -> None:
        super().__init__()
        self.config = config
        widths, halves = config.encoder_widths, config.temperal_downsample
        self.conv_in = CausalConv(config.in_channels, widths[0], 3)
        self.down_blocks = nn.ModuleList(
            DownBlock(
                entering,
                leaving,
                config.num_res_blocks,
                Downsample(leaving, halves[level]) if level < len(widths) - 2 else None,
            )
            for level, (entering, leaving) in enumerate(pairwise(widths))
        )
        self.mid_block = MidBlock(widths[-1])
        self.norm_out = Norm(widths[-1], 1, 1, 1)
        self.conv_out = CausalConv(widths[-1], 2 * config.z_dim, 3)
        self.quant_conv = nn.Conv3d(2 * config.z_dim, 2 * config.z_dim, 1)

    def prepare(self) -> None:
        """Rearrange the loaded weights for speed. Call once, before `forward`."""
        to_channels_last(self)
        self.statistics = statistics_of(self.config, self.conv_in.weight.device)

    def forward(self, frames: Tensor, history: Histories | None = None) -> Tensor:
        """Encode `[4k + 1 frames, H, W, 3]`, from 0 to 255, as float32 `[channels, k + 1, h,
        w]`. Calls that share a `history` continue one clip, with 4k frames after the first."""
        config, weight = self.config, self.conv_in.weight
        state = ChunkState(Strip(frames.shape[1]), {} if history is None else history)
        means = []
        for chunk in chunks_of(len(frames), config.scale_factor_temporal, state):
            x = _from_pixels(frames[chunk].to(weight.device), config.patch_size or 1)
            x = self.conv_in.apply_to(x.to(weight.dtype), state) + self.conv_in.bias
            for block in self.down_blocks:
                x = block(x, state)
            x = self.conv_out.apply_to(self.mid_block(x, state), state, self.norm_out)
            means.append(pointwise(x + self.conv_out.bias, self.quant_conv)[..., : config.z_dim])
        z = torch.cat(means).float()
        mean, std = self.statistics
        return torch.movedim((z - mean) / std, -1, 0)


def _from_pixels(frames: Tensor, patch: int) -> Tensor:
    count, height, width, _ = frames.shape
    patches = (frames / 127.5 - 1).view(count, height // patch, patch, width // patch, patch, -1)
    return torch.einsum("thpwqc->thwcqp", patches).flatten(3)


def _shrink(x: Tensor, shape: torch.Size, time_factor: int) -> Tensor:
    """Fold pixels and frames into channels and average them in groups, as a block's shortcut."""
    frames, rows, columns, _ = shape
    x = F.pad(x, (0, 0, 0, 0, 0, 0, -len(x) % time_factor, 0))
    x = x.view(frames, time_factor, rows, x.shape[1] // rows, columns, -1, x.shape[-1])
    return torch.einsum("tdhawbc->thwcdab", x).reshape(*shape, -1).mean(dim=-1)
