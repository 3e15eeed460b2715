"""The Oobleck decoder from sound latents to a waveform. Modules have the checkpoint's names."""

import math
from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from ...spec.architecture import SoundConfig


class WeightNorm(nn.Module):
    """Keeps a weight as a gain and a direction for each row.

    PyTorch's own version computes the gains while the module is built. On the meta device, that
    takes two seconds of imports.
    """

    def forward(self, gain: Tensor, direction: Tensor) -> Tensor:
        return torch._weight_norm(direction, gain, 0)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones(len(weight), 1, 1), weight


def weight_norm(conv: nn.Module) -> nn.Module:
    return register_parametrization(conv, "weight", WeightNorm(), unsafe=True)


class Snake(nn.Module):
    """A periodic activation, with frequency and strength stored as logarithms."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.zeros(1, channels, 1))
        self.beta = nn.Parameter(torch.zeros(1, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + torch.sin(self.alpha.exp() * x).square() / (self.beta.exp() + 1e-9)


class ResidualUnit(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.snake1 = Snake(channels)
        self.conv1 = weight_norm(nn.Conv1d(channels, channels, 7, 1, 3 * dilation, dilation))
        self.snake2 = Snake(channels)
        self.conv2 = weight_norm(nn.Conv1d(channels, channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        update: Tensor = self.conv2(self.snake2(self.conv1(self.snake1(x))))
        return x + update


class SoundDecoder(nn.Module):
    def __init__(self, config: SoundConfig) -> None:
        super().__init__()
        widths = [config.dec_dim * factor for factor in (*config.dec_c_mults[::-1], 1)]
        levels = zip(pairwise(widths), config.dec_strides[::-1], strict=True)
        self.conv1 = weight_norm(nn.Conv1d(config.vocoder_input_dim, widths[0], 7, padding=3))
        self.block = nn.Sequential(*(_up_block(*pair, stride) for pair, stride in levels))
        self.snake1 = Snake(widths[-1])
        self.conv2 = weight_norm(
            nn.Conv1d(widths[-1], config.dec_out_channels, 7, 1, 3, bias=False)
        )

    def forward(self, latents: Tensor) -> Tensor:
        """Decode `[latent channels, frames]` to float32 `[audio channels, samples]` in [-1, 1]."""
        x = self.block(self.conv1(latents[None].to(self.snake1.alpha.dtype)))
        waveform: Tensor = self.conv2(self.snake1(x))
        return waveform[0].float().clamp(-1, 1)


def _up_block(entering: int, leaving: int, stride: int) -> nn.Module:
    up = nn.ConvTranspose1d(
        entering, leaving, 2 * stride, stride, math.ceil(stride / 2), stride % 2
    )
    units = {f"res_unit{n + 1}": ResidualUnit(leaving, 3**n) for n in range(3)}
    return nn.Sequential(OrderedDict(snake1=Snake(entering), conv_t1=weight_norm(up), **units))
