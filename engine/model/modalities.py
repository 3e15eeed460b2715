"""How each kind of latents enters the generation tower as tokens, and how its velocity leaves."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...spec.architecture import TransformerConfig
from .linear import Projection, normal_parameter


@dataclass(frozen=True)
class ActionDomain:
    """The modality of one robot's or vehicle's actions."""

    id: int | Tensor
    """The domain of all the actions, or `[actions]` with that of each."""


Modality = Literal["video", "sound"] | ActionDomain


class VideoProjections(nn.Module):
    """Projects latents of `[batch, channels, frames, rows, columns]`. A token is a frame's
    patch."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.patch = config.latent_patch_size
        self.proj_in = Projection(config.patch_latent_dim, config.hidden_size)
        self.proj_out = Projection(config.hidden_size, config.patch_latent_dim)

    def to_tokens(self, latents: Tensor) -> Tensor:
        tokens: Tensor = self.proj_in(self.to_patches(latents))
        return tokens

    def to_patches(self, latents: Tensor) -> Tensor:
        """Cut the latents into `[batch, tokens, values]`. A partial patch is padded with zeros."""
        batch, channels, frames, rows, columns = latents.shape
        p = self.patch
        x = F.pad(latents.to(self.proj_in.weight.dtype), (0, -columns % p, 0, -rows % p))
        x = x.reshape(batch, channels, frames, x.shape[3] // p, p, x.shape[4] // p, p)
        return torch.einsum("bcthpwq->bthwpqc", x).reshape(batch, -1, p * p * channels)

    def to_latents(self, outputs: Tensor, shape: torch.Size) -> Tensor:
        """Arrange the outputs of `proj_out` like latents of `shape`."""
        _, channels, frames, rows, columns = shape
        p = self.patch
        x = outputs.reshape(len(outputs), frames, math.ceil(rows / p), -1, p, p, channels)
        x = torch.einsum("bthwpqc->bcthpwq", x).flatten(5, 6).flatten(3, 4)
        return x[..., :rows, :columns]


class SoundProjections(nn.Module):
    """Projects latents of `[batch, channels, frames]`. A token is one frame."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.proj_in = Projection(channels, hidden)
        self.modality = nn.Parameter(torch.zeros(hidden))
        self.proj_out = Projection(hidden, channels)

    def to_tokens(self, latents: Tensor) -> Tensor:
        tokens: Tensor = self.proj_in(latents.to(self.proj_in.weight.dtype).mT)
        return tokens + self.modality

    def to_latents(self, outputs: Tensor, shape: torch.Size) -> Tensor:
        return outputs.mT


class DomainLinear(nn.Module):
    """A linear layer with other weights for each domain. Each is stored as `[inputs, outputs]`."""

    def __init__(self, domains: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = normal_parameter(domains, inputs * outputs, std=inputs**-0.5)
        self.bias = nn.Parameter(torch.zeros(domains, outputs))

    def forward(self, x: Tensor, domain: int | Tensor) -> Tensor:
        if isinstance(domain, Tensor):
            weights = self.weight[domain].view(len(domain), x.shape[-1], -1)
            return torch.einsum("bti,tio->bto", x, weights) + self.bias[domain]
        return F.linear(x, self.weight[domain].view(x.shape[-1], -1).mT, self.bias[domain])


class ActionWeights(nn.Module):
    """The parameters for the actions of every domain."""

    def __init__(self, domains: int, channels: int, hidden: int) -> None:
        super().__init__()
        self.channels = channels
        self.proj_in = DomainLinear(domains, channels, hidden)
        self.modality = nn.Parameter(torch.zeros(hidden))
        self.proj_out = DomainLinear(domains, hidden, channels)


@dataclass(frozen=True)
class ActionProjections:
    """Projects latents of `[batch, values, actions]`. A token is one action, padded with zeros."""

    weights: ActionWeights
    domain: int | Tensor

    def to_tokens(self, latents: Tensor) -> Tensor:
        weights = self.weights
        x = F.pad(latents.to(weights.modality.dtype).mT, (0, weights.channels - latents.shape[1]))
        tokens: Tensor = weights.proj_in(x, self.domain)
        return tokens + weights.modality

    def proj_out(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.weights.proj_out(x, self.domain)
        return outputs

    def to_latents(self, outputs: Tensor, shape: torch.Size) -> Tensor:
        return outputs.mT[:, : shape[1]]


class Modalities(nn.Module):
    """The projections of every modality that a model has."""

    def __init__(self, config: TransformerConfig, sound_channels: int | None) -> None:
        super().__init__()
        self.video = VideoProjections(config)
        if sound_channels:
            self.sound = SoundProjections(sound_channels, config.hidden_size)
        self.actions: ActionWeights | None = None
        if channels := config.action_channels:
            domains = config.num_embodiment_domains
            self.actions = ActionWeights(domains, channels, config.hidden_size)

    def __getitem__(
        self, modality: Modality
    ) -> VideoProjections | SoundProjections | ActionProjections:
        if isinstance(modality, ActionDomain):
            assert self.actions is not None
            return ActionProjections(self.actions, modality.id)
        projections: VideoProjections | SoundProjections = getattr(self, modality)
        return projections
