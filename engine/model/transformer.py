"""Cosmos 3's transformer, as two towers.

The text tower reads the prompt causally and never sees the video, so it runs once for each prompt.
The generation tower runs at every denoising step. Each of its blocks attends to its own tokens,
and to the keys and values of the text block at the same depth.

Inside a tower, every token of the batch is one row of a `[batch * tokens, hidden]` matrix. A block
takes and returns the residual stream `x` together with an `update` that has not been added to it
yet, so that the addition is fused with the next norm. On one GPU, `split` only reshapes; see
`sharding.py` for several.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...spec.architecture import TIME_FEATURES, TransformerConfig
from ..kernels import ops
from ..kernels.ops import Calibration, Fp8Heads
from ..parallel.tokens import TokenSplit
from . import rotary
from .attention import LayerAttention, attend, attend_per_control, dense
from .linear import AddNorm, Linear, Projection, Rows, normal_parameter
from .modalities import Modalities, Modality

# FP8 attention takes its centres and scales from one token in this many. The number is prime, so
# that the sample covers a frame's columns.
_CALIBRATION_STRIDE = 61


@dataclass(frozen=True)
class Conditioning:
    """What the generation tower reads besides latents and timesteps, and how it attends."""

    streams: tuple[tuple[Modality, int], ...]
    """The modality and token count of each stream, in the order in which their tokens follow."""
    noisy: Tensor
    """`[batch or 1, tokens, 1]`: true for a token that is being denoised, false for a given one."""
    rotation: Tensor
    """`[batch, tokens, head_dim]`: the rotary embedding of each token's position."""
    text: Tensor
    """`[layers, batch, longest prompt, key and value heads, head_dim]`, from the text tower."""
    text_lengths: tuple[int, ...]
    control_weights: tuple[float, ...] = ()
    """The weight of each control. These are the first streams, and only the video follows them."""
    attention: LayerAttention = dense
    fp8_heads: bool = False
    """Whether `attention` also gets the queries, keys and values in FP8."""
    calibrations: Sequence[Calibration] = ()
    """How each layer rounds those. Without them, every call finds its own from a sample."""
    rig_rows: Tensor | None = None
    """`[batch]`, if the samples are the cameras of one branch: their rows in the rig embedding.

    The tokens in `streams` are then one camera's, and latents hold the cameras' frames in turn.
    """

    @property
    def shape(self) -> torch.Size:
        """The sizes `[batch, tokens]`."""
        return self.rotation.shape[:2]

    def select(self, samples: slice) -> Self:
        """Return the conditioning for a part of the batch. The samples must share `noisy`."""
        text, lengths = self.text[:, samples], self.text_lengths[samples]
        return replace(self, rotation=self.rotation[samples], text=text, text_lengths=lengths)


class Attention(nn.Module):
    """The parameters of grouped-query attention, which both towers have."""

    def __init__(self, config: TransformerConfig, qk_norm: bool) -> None:
        super().__init__()
        hidden, head, bias = config.hidden_size, config.head_dim, config.attention_bias
        queries, keys = config.num_attention_heads, config.num_key_value_heads
        self.qkv = Linear(hidden, (queries + 2 * keys) * head, bias)
        self.q_norm = _gain(head) if qk_norm else None
        self.k_norm = _gain(head) if qk_norm else None
        self.out = Linear(queries * head, hidden, bias)
        self.eps = config.rms_norm_eps
        self.split = TokenSplit(config)


class TextAttention(Attention):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config, qk_norm=config.qk_norm_for_text)
        # Cosmos3-Edge normalises the text's keys only in the copy that the generation tower reads.
        separate = config.use_und_k_norm_for_gen and not config.qk_norm_for_text
        self.k_norm_for_generation = _gain(config.head_dim) if separate else None

    def forward(self, x: Rows, rotation: Tensor) -> tuple[Tensor, Tensor]:
        """Return the update, and the keys and values for the generation tower."""
        (batch, tokens, _), keys = rotation.shape, self.split.key_heads
        qkv = self.split.by_head(self.qkv(x), batch, tokens)
        q, kv = ops.norm_rotate(qkv, keys, (self.q_norm, self.k_norm), self.eps, rotation)
        attended = attend(q, kv, [tokens] * batch, causal=True)
        gain = self.k_norm_for_generation
        if gain is not None:
            _, kv = ops.norm_rotate(qkv, keys, (None, gain), self.eps, rotation)
        return self.out(self.split.by_token(attended)), kv


class GenerationAttention(Attention):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__(config, qk_norm=True)
        self.layer = layer

    def forward(self, x: Rows, conditioning: Conditioning) -> Tensor:
        q, kv, fp8 = self._heads(x, conditioning)
        attention, lengths = partial(conditioning.attention, self.layer), conditioning.text_lengths
        weights = conditioning.control_weights
        if len(weights) > 1:
            attended = attend_per_control(attention, q, kv, fp8, lengths, weights)
        else:
            attended = attention(0, q, kv, [q.shape[1] + length for length in lengths], fp8)
        update: Tensor = self.out(self.split.by_token(attended))
        return update

    def _heads(self, x: Rows, conditioning: Conditioning) -> tuple[Tensor, Tensor, Fp8Heads | None]:
        """Return the queries, the keys and values with the text's, and their FP8 copy if wanted."""
        qkv = self.split.by_head(self.qkv(x), *conditioning.shape)
        norms = self.split.key_heads, (self.q_norm, self.k_norm), self.eps
        rotation, text = conditioning.rotation, conditioning.text[self.layer]
        if not conditioning.fp8_heads:
            return *ops.norm_rotate(qkv, *norms, rotation, text), None
        if conditioning.calibrations:
            calibration = conditioning.calibrations[self.layer]
            return ops.norm_rotate_fp8(qkv, *norms, rotation, text, calibration)
        few = slice(None, None, _CALIBRATION_STRIDE)
        sample = ops.norm_rotate(qkv[:, few], *norms, rotation[:, few].contiguous())
        return ops.norm_rotate_fp8(qkv, *norms, rotation, text, ops.calibrate(*sample))


class MLP(nn.Module):
    """SwiGLU, with gate and value in one matrix; or squared ReLU, in Cosmos3-Edge."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        hidden, inner, self.gated = config.hidden_size, config.intermediate_size, config.gated
        self.up = Linear(hidden, 2 * inner if self.gated else inner, bias=False)
        self.down = Linear(inner, hidden, bias=False)

    def forward(self, x: Rows) -> Tensor:
        update: Tensor = self.down(self.up.activated(x, self.gated))
        return update


class Block(nn.Module):
    def __init__(self, config: TransformerConfig, attention: Attention) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = AddNorm(config.hidden_size, config.rms_norm_eps)
        self.attention = attention
        self.mlp_norm = AddNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)


class TextBlock(Block):
    def forward(
        self, x: Tensor, update: Tensor | None, rotation: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, normed = self.attention_norm(x, update)
        update, kv = self.attention(normed, rotation)
        x, normed = self.mlp_norm(x, update)
        return x, self.mlp(normed), kv


class GenerationBlock(Block):
    def forward(
        self, x: Tensor, update: Tensor | None, conditioning: Conditioning
    ) -> tuple[Tensor, Tensor]:
        x, normed = self.attention_norm(x, update)
        x, normed = self.mlp_norm(x, self.attention(normed, conditioning))
        return x, self.mlp(normed)


class TextTower(nn.Module):
    """Reads a prompt, and gives each block's keys and values."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, self.split = config, TokenSplit(config)
        self.embedding = normal_parameter(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(
            TextBlock(config, TextAttention(config)) for _ in range(config.num_hidden_layers)
        )

    def forward(self, ids: Tensor) -> Tensor:
        """Encode `[batch, tokens]` as `[layers, batch, tokens, key and value heads, head_dim]`."""
        positions = rotary.text_positions(ids.shape[1], ids.device)
        rotation = rotary.rotation(self.config, positions.repeat(len(ids), 1, 1))
        # Under offload, the embedding table stays in host memory.
        embedded = F.embedding(ids.to(self.embedding.device), self.embedding).to(ids.device)
        x, update, layers = self.split.scatter(embedded), None, []
        for block in self.blocks:
            x, update, kv = block(x, update, rotation)
            layers.append(kv)
        return torch.stack(layers)


class GenerationTower(nn.Module):
    """Predicts velocities in three stages: `embed`, `forward` and `unembed`.

    The stages are separate calls so that the step cache can skip the middle one.
    """

    def __init__(
        self, config: TransformerConfig, sound_channels: int | None = None, rig_rows: int = 0
    ) -> None:
        super().__init__()
        self.config, self.split = config, TokenSplit(config)
        self.modalities = Modalities(config, sound_channels)
        if rig_rows:
            self.rig_embedding = normal_parameter(rig_rows, config.hidden_size)
        self.time_in = Projection(TIME_FEATURES, config.hidden_size)
        self.time_out = Projection(config.hidden_size, config.hidden_size)
        self.blocks = nn.ModuleList(
            GenerationBlock(config, GenerationAttention(config, layer))
            for layer in range(config.num_hidden_layers)
        )
        self.norm = _gain(config.hidden_size)

    def embed(
        self, latents: Sequence[Tensor], timesteps: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Turn each stream's latents into tokens, and add the timestep to the noisy ones.

        Latents and timesteps with a batch size of one are shared by the whole batch.
        """
        if conditioning.rig_rows is not None:
            return self._embed_cameras(latents, timesteps, conditioning)
        streams = zip(conditioning.streams, latents, strict=True)
        x = torch.cat(
            [self.modalities[kind].to_tokens(values) for (kind, _), values in streams], dim=1
        )
        x = x + self.embed_time(timesteps).to(x.dtype)[:, None] * conditioning.noisy
        return self.split.scatter(x.expand(*conditioning.shape, -1))

    def _embed_cameras(
        self, latents: Sequence[Tensor], timestep: Tensor, conditioning: Conditioning
    ) -> Tensor:
        """Embed only this rank's rows, since the tokens of all cameras can take gigabytes."""
        assert conditioning.rig_rows is not None
        video, scatter, shape = self.modalities.video, self.split.scatter, conditioning.shape
        patches = [video.to_patches(values)[0].unflatten(0, (shape[0], -1)) for values in latents]
        x: Tensor = video.proj_in(scatter(torch.cat(patches, dim=1)))
        x += self.rig_embedding[scatter(conditioning.rig_rows[:, None].expand(shape))]
        noisy = scatter(conditioning.noisy.expand(*shape, 1))
        return x.addcmul_(self.embed_time(timestep).to(x.dtype), noisy.to(x.dtype))

    def forward(self, x: Tensor, conditioning: Conditioning) -> Tensor:
        update = None
        for block in self.blocks:
            x, update = block(x, update, conditioning)
        return ops.add_norm(x, update, self.norm, self.config.rms_norm_eps)[1]

    def unembed(
        self, x: Tensor, latents: Sequence[Tensor], conditioning: Conditioning
    ) -> list[Tensor]:
        """Return each stream's velocity for each sample of the batch, shaped like its latents."""
        velocities, end = [], 0
        for (kind, tokens), values in zip(conditioning.streams, latents, strict=True):
            projections = self.modalities[kind]
            start, end = end, end + tokens
            # Projecting before gathering sends far fewer bytes between ranks.
            outputs = self.split.gather(projections.proj_out(x), *conditioning.shape)
            own = outputs[:, start:end]
            if conditioning.rig_rows is not None:
                own = own.flatten(0, 1)[None]
            velocities.append(projections.to_latents(own, values.shape))
        return velocities

    def embed_time(self, timesteps: Tensor) -> Tensor:
        """Embed the timesteps, in float32 whatever the model's dtype, as in training."""
        half = TIME_FEATURES // 2
        exponents = -math.log(10_000) * torch.arange(half, device=timesteps.device) / half
        angles = (timesteps * self.config.timestep_scale)[:, None] * exponents.exp()
        features = torch.cat([angles.cos(), angles.sin()], dim=-1)
        embedded: Tensor = self.time_out(F.silu(self.time_in(features)))
        return embedded


Tower = TextTower | GenerationTower


def blocks_of(tower: Tower) -> list[Block]:
    """Return a tower's blocks, without starting the copies that iterating does under offload."""
    return [block for block in tower.blocks.children() if isinstance(block, Block)]


def _gain(size: int) -> nn.Parameter:
    return nn.Parameter(torch.ones(size))
