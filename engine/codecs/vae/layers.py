"""The layers that the encoder and the decoder share."""

from dataclasses import dataclass, field
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....spec.architecture import VaeConfig
from ...kernels import ops
from ...parallel.strips import Strip

Histories = dict[nn.Module, Tensor]
"""The last input frames of each causal convolution. It is empty at the start of a clip."""


@dataclass(frozen=True)
class ChunkState:
    """What one encode or decode carries from chunk to chunk."""

    strip: Strip
    history: Histories = field(default_factory=dict)


def chunks_of(frames: int, step: int, state: ChunkState) -> list[slice]:
    """Split frames into chunks of `step`. The first frame of a clip is a chunk of its own."""
    bounds = [*range(0, frames, step)] if state.history else [0, *range(1, frames, step)]
    return [slice(start, end) for start, end in pairwise([*bounds, frames])]


def statistics_of(config: VaeConfig, device: torch.device) -> Tensor:
    """Return the means of the latent channels, and their standard deviations."""
    return torch.tensor([config.latents_mean, config.latents_std], device=device)


class Norm(nn.Module):
    """The gain of an RMS norm, which the layer after it applies."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(shape))


class CausalConv(nn.Conv3d):
    """A 3D convolution that sees only the present frame and the two before it."""

    bias: Tensor

    def apply_to(
        self,
        x: Tensor,
        state: ChunkState,
        norm: Norm | None = None,
        pending_bias: Tensor | None = None,
    ) -> Tensor:
        """Convolve `x`, or SiLU of `norm(x + pending_bias)`. The caller adds this layer's bias.

        The norm writes straight into the convolution's input, after the two frames kept from the
        previous chunk. Leaving the bias to the caller lets the next kernel add it for free.
        """
        frames, rows, columns, channels = x.shape
        reach = self.kernel_size[1] // 2
        halo = state.strip.halo * reach
        window = x.new_empty(2 + frames, rows + 2 * halo, columns, channels)
        window[:2] = state.history.pop(self, 0)
        fresh = window[2:, halo : halo + rows]
        if norm is None:
            fresh.copy_(x)
        else:
            ops.norm_silu(x, pending_bias, norm.gamma, fresh)
        if halo:
            state.strip.fill_halo(window[2:])
        state.history[self] = window[-2:].clone()
        y = F.conv3d(window[None].movedim(-1, 1), self.weight, padding=(0, reach - halo, reach))
        return y[0].movedim(0, -1).contiguous()


def pointwise(x: Tensor, conv: nn.Conv2d | nn.Conv3d) -> Tensor:
    """Apply a convolution with a kernel of one pixel to channels-last activations."""
    return F.linear(x, conv.weight.flatten(1), conv.bias)


class Residual(nn.Module):
    def __init__(self, entering: int, leaving: int) -> None:
        super().__init__()
        self.norm1 = Norm(entering, 1, 1, 1)
        self.conv1 = CausalConv(entering, leaving, 3)
        self.norm2 = Norm(leaving, 1, 1, 1)
        self.conv2 = CausalConv(leaving, leaving, 3)
        self.conv_shortcut = nn.Conv3d(entering, leaving, 1) if entering != leaving else None

    def forward(self, x: Tensor, state: ChunkState) -> Tensor:
        y = self.conv1.apply_to(x, state, self.norm1)
        y = self.conv2.apply_to(y, state, self.norm2, self.conv1.bias)
        skip = x if self.conv_shortcut is None else pointwise(x, self.conv_shortcut)
        return ops.add_bias(y, self.conv2.bias, skip)


class FrameAttention(nn.Module):
    """Single-head attention among the pixels of each frame."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = Norm(channels, 1, 1)
        self.to_qkv = nn.Conv2d(channels, 3 * channels, 1)
        self.proj = nn.Conv2d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        gain = self.norm.gamma.flatten().float() * x.shape[-1] ** 0.5
        normed = (F.normalize(x.float(), dim=-1) * gain).to(x.dtype)
        q, k, v = pointwise(normed, self.to_qkv).flatten(1, 2)[:, None].chunk(3, dim=-1)
        return x + pointwise(F.scaled_dot_product_attention(q, k, v).reshape(x.shape), self.proj)


class MidBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(Residual(channels, channels) for _ in range(2))
        self.attentions = nn.ModuleList([FrameAttention(channels)])

    def forward(self, x: Tensor, state: ChunkState) -> Tensor:
        y: Tensor = self.resnets[1](self.attentions[0](self.resnets[0](x, state)), state)
        return y


def to_channels_last(module: nn.Module) -> None:
    """Store the weights channels-last like the activations, so that cuDNN need not transpose."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.weight.data = layer.weight.movedim(1, -1).contiguous().movedim(-1, 1)
