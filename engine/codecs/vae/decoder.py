"""The VAE's decoder, from latents to frames."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....spec.architecture import VaeConfig
from ...kernels import ops
from ...parallel.mesh import Axis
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

# The latent pixels in a chunk: one 720p frame, or several smaller ones so as to fill the GPU.
CHUNK_PIXELS = 3600


class Upsample(nn.Module):
    """Doubles rows and columns, and frames too if it has a `time_conv`."""

    def __init__(self, channels: int, doubles_frames: bool) -> None:
        super().__init__()
        self.time_conv = CausalConv(channels, 2 * channels, (3, 1, 1)) if doubles_frames else None
        self.resample = nn.ModuleDict({"1": nn.Conv2d(channels, channels, 3)})

    def fold(self) -> None:
        """Fold the nearest-neighbour upsampling into the convolution, which saves 5/9 of its work.

        A 3x3 window on a doubled image covers only 2x2 pixels of the original, with sums of taps
        that depend on the parity of the output's row and column. That gives four 2x2 kernels, which
        are the phases of `ops.interleave_phases`.
        """
        conv = self.resample["1"]
        weight = conv.get_parameter("weight")
        taps = torch.tensor(
            [[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]], device=weight.device
        )
        folded = torch.einsum("aiy,bjx,ocyx->abocij", taps, taps, weight.float()).flatten(0, 2)
        weight.data = folded.to(weight.dtype)

    def forward(self, x: Tensor, skip: Tensor, state: ChunkState, first: bool) -> Tensor:
        if self.time_conv is not None and not first:
            pairs = self.time_conv.apply_to(x, state) + self.time_conv.bias
            x = pairs.unflatten(-1, (2, -1)).movedim(-2, 1).flatten(0, 1).contiguous()
        weight, bias = self.resample["1"].parameters()
        padded = state.strip.with_halo(x).movedim(-1, 1)
        phases = F.conv2d(padded, weight, padding=(1 - state.strip.halo, 1)).movedim(1, -1)
        return ops.interleave_phases(phases, bias, skip, 1 if self.time_conv is None else 2)


class UpBlock(nn.Module):
    def __init__(self, entering: int, leaving: int, depth: int, upsampler: Upsample | None) -> None:
        super().__init__()
        widths = [entering] + [leaving] * depth
        self.resnets = nn.ModuleList(Residual(*pair) for pair in pairwise(widths))
        self.upsampler = upsampler

    def forward(self, x: Tensor, state: ChunkState, first: bool) -> Tensor:
        y = x
        for resnet in self.resnets:
            y = resnet(y, state)
        return y if self.upsampler is None else self.upsampler(y, x, state, first)


class Decoder(nn.Module):
    def __init__(self, config: VaeConfig, ranks: Axis) -> None:
        """Build the decoder for one of `ranks`, each of which decodes one strip of rows."""
        super().__init__()
        self.config, self.ranks = config, ranks
        widths, doubles = config.decoder_widths, config.temperal_downsample[::-1]
        self.post_quant_conv = nn.Conv3d(config.z_dim, config.z_dim, 1)
        self.conv_in = CausalConv(config.z_dim, widths[0], 3)
        self.mid_block = MidBlock(widths[0])
        self.up_blocks = nn.ModuleList(
            UpBlock(
                entering,
                leaving,
                config.num_res_blocks + 1,
                Upsample(leaving, doubles[level]) if level < len(widths) - 2 else None,
            )
            for level, (entering, leaving) in enumerate(pairwise(widths))
        )
        self.norm_out = Norm(widths[-1], 1, 1, 1)
        self.conv_out = CausalConv(widths[-1], config.out_channels, 3)

    def prepare(self) -> None:
        """Rearrange the loaded weights for speed. Call once, before `forward`."""
        # Tensor cores need the output channels to be a multiple of eight.
        spare = -self.config.out_channels % 8
        self.conv_out.weight.data = F.pad(self.conv_out.weight, (0, 0) * 4 + (0, spare))
        for module in self.modules():
            if isinstance(module, Upsample):
                module.fold()
        to_channels_last(self)
        self.statistics = statistics_of(self.config, self.conv_in.weight.device)

    def forward(
        self, latents: Tensor, unrounded: int = 0, history: Histories | None = None
    ) -> Iterator[Tensor]:
        """Decode `[channels, frames, rows, columns]` to chunks of uint8 `[frames, H, W, 3]`.

        The chunks that hold the last `unrounded` frames are float32 instead, from 0 to 255. Calls
        that share a `history` continue one clip.
        """
        config = self.config
        mean, std = self.statistics
        z = (latents.movedim(0, -1) * std + mean).to(self.conv_in.weight.dtype)
        z = pointwise(z, self.post_quant_conv)
        _, rows, columns, _ = z.shape
        # The mid-block attends over the whole frame, so every rank runs all of it.
        whole = ChunkState(Strip(rows), {} if history is None else history)
        split = replace(whole, strip=Strip(rows, self.ranks))
        step = max(1, CHUNK_PIXELS // (rows * columns))
        for chunk in chunks_of(len(z), step, whole):
            is_first = not whole.history
            x = self.conv_in.apply_to(z[chunk], whole) + self.conv_in.bias
            x = split.strip.cut(self.mid_block(x, whole))
            for block in self.up_blocks:
                x = block(x, split, first=is_first)
            x = self.conv_out.apply_to(x, split, self.norm_out)[..., : config.out_channels]
            rounded = (len(z) - chunk.stop) * config.scale_factor_temporal >= unrounded
            pixels = _to_pixels(x.float() + self.conv_out.bias, config.patch_size or 1, rounded)
            yield split.strip.join(pixels, config.scale_factor_spatial)


def _to_pixels(x: Tensor, patch: int, rounded: bool) -> Tensor:
    levels = (x / 2 + 0.5).clamp(0, 1) * 255
    if rounded:
        levels = levels.round().to(torch.uint8)
    patches = levels.unflatten(-1, (-1, patch, patch))
    return torch.einsum("thwcqp->thpwqc", patches).flatten(3, 4).flatten(1, 2)
