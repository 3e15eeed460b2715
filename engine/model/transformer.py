"""Cosmos 3's transformer, as two towers.

The text tower reads the prompt causally and never sees the video, so it runs once a prompt.
The generation tower runs at every step; each of its blocks attends to the video and to the keys
and values of the matching text block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...spec.architecture import TransformerConfig
from ..kernels import ops
from ..parallel.tokens import TokenSplit
from ..sampling.step_cache import StepCache
from . import rotary
from .attention import attend
from .linear import Linear

TIME_FEATURES = 256


@dataclass(frozen=True)
class Conditioning:
    """What the generation tower needs of a batch of prompts. The same at every step."""

    text: Tensor
    """`[layers, batch, longest prompt, key and value heads, head_dim]`"""
    text_lengths: tuple[int, ...]
    rotation: Tensor
    """`[batch, tokens, head_dim]`: the video's tokens, then the sound's."""
    noisy: Tensor | None = None
    """`[batch or 1, tokens, 1]`: false for the tokens of given frames. None if there are none."""

    def first(self) -> "Conditioning":
        return Conditioning(self.text[:, :1], self.text_lengths[:1], self.rotation[:1], self.noisy)


class Block(nn.Module):
    """What both towers' blocks share. Tokens are rows: `[batch * tokens, hidden]`.

    A block takes and returns the residual stream together with an update not yet added to it,
    so that the addition happens in the same pass as the next norm.
    """

    def __init__(self, config: TransformerConfig, qk_norm: bool) -> None:
        super().__init__()
        self.config = config
        hidden, head, bias = config.hidden_size, config.head_dim, config.attention_bias
        queries, keys = config.num_attention_heads, config.num_key_value_heads
        self.attention_norm = _gain(hidden)
        self.qkv = Linear(hidden, (queries + 2 * keys) * head, bias)
        self.q_norm = _gain(head) if qk_norm else None
        self.k_norm = _gain(head) if qk_norm else None
        self.out = Linear(queries * head, hidden, bias)
        self.mlp_norm = _gain(hidden)
        self.up = Linear(hidden, (2 if config.gated else 1) * config.intermediate_size, False)
        self.down = Linear(config.intermediate_size, hidden, False)

    def before_attention(
        self, x: Tensor, update: Tensor | None, fp8: bool = False
    ) -> tuple[Tensor, Tensor]:
        add_norm = ops.add_norm_fp8 if fp8 else ops.add_norm
        x, normed = add_norm(x, update, self.attention_norm, self.config.rms_norm_eps)
        return x, self.qkv(normed).unflatten(-1, (-1, self.config.head_dim))

    def after_attention(
        self, x: Tensor, attended: Tensor, fp8: bool = False
    ) -> tuple[Tensor, Tensor]:
        add_norm = ops.add_norm_fp8 if fp8 else ops.add_norm
        update = self.out(ops.quantize(attended.flatten(-2)) if fp8 else attended.flatten(-2))
        x, normed = add_norm(x, update, self.mlp_norm, self.config.rms_norm_eps)
        return x, self.down(self.up.activated(normed, self.config.gated))


class TextBlock(Block):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, qk_norm=config.qk_norm_for_text)
        # Edge leaves its text keys raw for the text, and normalises those that the video reads.
        apart = config.use_und_k_norm_for_gen and not config.qk_norm_for_text
        self.k_norm_for_video = _gain(config.head_dim) if apart else None

    def forward(
        self, x: Tensor, update: Tensor | None, rotation: Tensor, split: TokenSplit
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, qkv = self.before_attention(x, update)
        qkv = split.by_head(qkv)
        keys, eps = split.key_heads, self.config.rms_norm_eps
        q, kv = ops.norm_rotate(qkv, keys, (self.q_norm, self.k_norm), eps, rotation)
        attended = attend(q, kv, [split.tokens] * split.batch, causal=True)
        if self.k_norm_for_video is not None:
            _, kv = ops.norm_rotate(qkv, keys, (None, self.k_norm_for_video), eps, rotation)
        return *self.after_attention(x, split.by_token(attended)), kv


class GenerationBlock(Block):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, qk_norm=True)

    def forward(
        self,
        x: Tensor,
        update: Tensor | None,
        layer: int,
        conditioning: Conditioning,
        split: TokenSplit,
        fp8: bool,
    ) -> tuple[Tensor, Tensor]:
        x, qkv = self.before_attention(x, update, fp8)
        q, kv = ops.norm_rotate(
            split.by_head(qkv),
            split.key_heads,
            (self.q_norm, self.k_norm),
            self.config.rms_norm_eps,
            conditioning.rotation,
            conditioning.text[layer],
        )
        attended = attend(q, kv, [split.tokens + length for length in conditioning.text_lengths])
        del qkv, q, kv  # The MLP is the peak of memory.
        return self.after_attention(x, split.by_token(attended), fp8)


class TextTower(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Parameter(torch.randn(config.vocab_size, config.hidden_size))
        self.blocks = nn.ModuleList(TextBlock(config) for _ in range(config.num_hidden_layers))

    def forward(self, ids: Tensor, split: TokenSplit) -> Tensor:
        """From `[batch, tokens]` to `[layers, batch, tokens, key and value heads, head_dim]`."""
        positions = rotary.text_positions(split.tokens, ids.device)
        rotation = rotary.rotation(self.config, positions.repeat(split.batch, 1, 1))
        # Under offload the table stays on the host.
        embedded = F.embedding(ids.to(self.embedding.device), self.embedding).to(ids.device)
        x, update, layers = split.scatter(embedded), None, []
        for block in self.blocks:
            x, update, kv = block(x, update, rotation, split)
            layers.append(kv)
        return torch.stack(layers)


class SoundProjections(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.proj_in = nn.Linear(channels, hidden)
        self.modality = nn.Parameter(torch.zeros(hidden))
        self.proj_out = nn.Linear(hidden, channels)


class GenerationTower(nn.Module):
    def __init__(self, config: TransformerConfig, sound_channels: int | None = None) -> None:
        super().__init__()
        self.config = config
        hidden = config.hidden_size
        self.proj_in = nn.Linear(config.patch_latent_dim, hidden)
        self.time_in = nn.Linear(TIME_FEATURES, hidden)
        self.time_out = nn.Linear(hidden, hidden)
        self.blocks = nn.ModuleList(
            GenerationBlock(config) for _ in range(config.num_hidden_layers)
        )
        self.norm = _gain(hidden)
        self.proj_out = nn.Linear(hidden, config.patch_latent_dim)
        self.sound = SoundProjections(sound_channels, hidden) if sound_channels else None

    def forward(
        self,
        latents: Sequence[Tensor],
        timesteps: Tensor,
        conditioning: Conditioning,
        split: TokenSplit,
        fp8: bool = False,
        cache: StepCache | None = None,
    ) -> list[Tensor]:
        """The velocity of each of `latents` at `[batch]` timesteps.

        They are the video, `[batch, channels, frames, rows, columns]`, then any sound, `[batch,
        channels, tokens]`. A batch of one stands for all, as the guidance branches share theirs.
        """
        embedded = self.embed(latents, timesteps, conditioning.noisy)
        x = split.scatter(embedded.expand(split.batch, -1, -1))
        del embedded
        if cache is not None and cache.skips:
            return self.unembed(x + cache.extrapolate(), latents, split)
        if cache is not None:
            cache.note_input(x)
        update = None
        for layer, block in enumerate(self.blocks):
            x, update = block(x, update, layer, conditioning, split, fp8)
        _, normed = ops.add_norm(x, update, self.norm, self.config.rms_norm_eps)
        if cache is not None:
            cache.note_output(normed)
        return self.unembed(normed, latents, split)

    def embed(self, latents: Sequence[Tensor], timesteps: Tensor, noisy: Tensor | None) -> Tensor:
        video, *sound = (each.to(self.proj_in.weight.dtype) for each in latents)
        x: Tensor = self.proj_in(patchify(video, self.config.latent_patch_size))
        if sound and self.sound is not None:
            x = torch.cat([x, self.sound.proj_in(sound[0].mT) + self.sound.modality], dim=1)
        time = self.embed_time(timesteps).to(x.dtype)[:, None]
        return x + (time if noisy is None else time * noisy)

    def unembed(self, x: Tensor, latents: Sequence[Tensor], split: TokenSplit) -> list[Tensor]:
        video, *sound = latents
        patches, sound_tokens = split.gather(self.proj_out(x)), sound[0].shape[-1] if sound else 0
        patches = patches[:, : split.tokens - sound_tokens]
        velocities = [unpatchify(patches, video.shape, self.config.latent_patch_size)]
        if sound and self.sound is not None:
            velocities.append(split.gather(self.sound.proj_out(x))[:, -sound_tokens:].mT)
        return velocities

    def embed_time(self, timesteps: Tensor) -> Tensor:
        """In float32 whatever the model's dtype, as it was trained."""
        half = TIME_FEATURES // 2
        exponents = -math.log(10_000) * torch.arange(half, device=timesteps.device) / half
        angles = (timesteps * self.config.timestep_scale)[:, None] * exponents.exp()
        features = torch.cat([angles.cos(), angles.sin()], dim=-1)
        embedded: Tensor = self.time_out(F.silu(self.time_in(features)))
        return embedded


def patchify(latents: Tensor, patch: int) -> Tensor:
    """To `[batch, tokens, patch * patch * channels]`. Odd sides are padded with zeros."""
    batch, channels, frames, rows, columns = latents.shape
    x = F.pad(latents, (0, -columns % patch, 0, -rows % patch))
    x = x.reshape(batch, channels, frames, x.shape[3] // patch, patch, x.shape[4] // patch, patch)
    return torch.einsum("bcthpwq->bthwpqc", x).reshape(batch, -1, patch * patch * channels)


def unpatchify(patches: Tensor, shape: torch.Size, patch: int) -> Tensor:
    _, channels, frames, rows, columns = shape
    x = patches.reshape(len(patches), frames, -(-rows // patch), -1, patch, patch, channels)
    x = torch.einsum("bthwpqc->bcthpwq", x).flatten(5, 6).flatten(3, 4)
    return x[..., :rows, :columns]


def _gain(size: int) -> nn.Parameter:
    return nn.Parameter(torch.ones(size))
