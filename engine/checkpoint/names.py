"""Maps each of our parameters to the checkpoint tensors that it is made of.

Random weights are seeded by the checkpoint's names, so renaming one of ours changes no result.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from ...spec.architecture import TransformerConfig
from ..model.transformer import Block, TextBlock, Tower, blocks_of
from ..parallel.mesh import Axis
from ..parallel.tokens import own_heads
from .weights import TensorSlice

Sources = dict[str, list[TensorSlice]]
"""The tensors of each parameter. A fused parameter has several, which are joined by rows."""

ACTION_EMBEDDING = "action_modality_embed"

# The checkpoint's names for each part of a block: in the text tower, and in the generation tower.
_BLOCK = {
    "attention_norm": ("input_layernorm", "input_layernorm_moe_gen"),
    "q": ("self_attn.to_q", "self_attn.add_q_proj"),
    "k": ("self_attn.to_k", "self_attn.add_k_proj"),
    "v": ("self_attn.to_v", "self_attn.add_v_proj"),
    "q_norm": ("self_attn.norm_q", "self_attn.norm_added_q"),
    "k_norm": ("self_attn.norm_k", "self_attn.norm_added_k"),
    "k_norm_for_generation": ("self_attn.k_norm_und_for_gen", ""),
    "out": ("self_attn.to_out", "self_attn.to_add_out"),
    "mlp_norm": ("post_attention_layernorm", "post_attention_layernorm_moe_gen"),
    "gate": ("mlp.gate_proj", "mlp_moe_gen.gate_proj"),
    "up": ("mlp.up_proj", "mlp_moe_gen.up_proj"),
    "down": ("mlp.down_proj", "mlp_moe_gen.down_proj"),
}
# The checkpoint's name for each parameter or module outside the blocks.
_TOWER = {
    "embedding": "embed_tokens.weight",
    "norm": "norm_moe_gen.weight",
    "rig_embedding": "rig_view_embed.weight",
    "time_in": "time_embedder.linear_1",
    "time_out": "time_embedder.linear_2",
    "modalities.video.proj_in": "proj_in",
    "modalities.video.proj_out": "proj_out",
    "modalities.sound.proj_in": "audio_proj_in",
    "modalities.sound.proj_out": "audio_proj_out",
    "modalities.sound.modality": "audio_modality_embed",
    "modalities.actions.proj_in.weight": "action_proj_in.fc.weight",
    "modalities.actions.proj_in.bias": "action_proj_in.bias.weight",
    "modalities.actions.proj_out.weight": "action_proj_out.fc.weight",
    "modalities.actions.proj_out.bias": "action_proj_out.bias.weight",
    "modalities.actions.modality": ACTION_EMBEDDING,
}
_WEIGHT_NORM = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def all_sources(tower: Tower, tensor: Axis) -> Iterator[tuple[nn.Module, Sources]]:
    """Yield the tower and then each of its blocks, with the sources of their own parameters."""
    yield tower, tower_sources(tower)
    for layer, block in enumerate(blocks_of(tower)):
        yield block, block_sources(block, layer, tensor)


def tower_sources(tower: Tower) -> Sources:
    """Return the sources of a tower's parameters outside its blocks."""
    sources = {}
    for name, parameter in tower.named_parameters():
        if not name.startswith("blocks."):
            module, _, kind = name.rpartition(".")
            stored = _TOWER.get(name) or f"{_TOWER[module]}.{kind}"
            sources[name] = [TensorSlice(stored, tuple(parameter.shape))]
    return sources


def block_sources(block: Block, layer: int, tensor: Axis) -> Sources:
    """Return the sources of one block, cut down to this rank's share under tensor parallelism."""
    config = block.config
    tower = 0 if isinstance(block, TextBlock) else 1
    fused = {"qkv": ["q", "k", "v"], "up": ["gate", "up"] if config.gated else ["up"]}
    splits = _splits(config, tensor)

    def source(part: str, kind: str, shape: tuple[int, ...]) -> TensorSlice:
        name = f"layers.{layer}.{_BLOCK[part][tower]}.{kind}"
        if part in ("out", "down") and kind == "weight":
            whole, mine = splits[part]
            return TensorSlice(name, (shape[0], whole), (slice(None), mine))
        if part in ("q", "k", "v", "gate", "up"):
            whole, mine = splits[part]
            return TensorSlice(name, (whole, *shape[1:]), (mine,))
        return TensorSlice(name, shape)

    sources = {}
    for name, parameter in block.named_parameters():
        module, _, kind = name.removeprefix("attention.").removeprefix("mlp.").partition(".")
        parts = fused.get(module, [module])
        slices = (source(part, kind or "weight", tuple(parameter.shape)) for part in parts)
        in_fp8 = parameter.dtype == torch.float8_e4m3fn
        sources[name] = [replace(stored, fp8=in_fp8) for stored in slices]
    return sources


def codec_sources(codec: nn.Module, prefix: str) -> Sources:
    """Return the sources of the VAE's `encoder` or `decoder`, or of the sound's `decoder`."""
    sources = {}
    for name, parameter in codec.named_parameters():
        stored = name if "quant_conv" in name else f"{prefix}.{name}"
        for ours, theirs in _WEIGHT_NORM.items():
            stored = stored.replace(ours, theirs)
        sources[name] = [TensorSlice(stored, tuple(parameter.shape))]
    return sources


def _splits(config: TransformerConfig, tensor: Axis) -> dict[str, tuple[int, slice]]:
    """Return each projection's full size along the side that is split, and this rank's part."""

    def split(count: int, width: int) -> tuple[int, slice]:
        mine = own_heads(count, tensor)
        return count * width, slice(mine.start * width, mine.stop * width)

    queries = split(config.num_attention_heads, config.head_dim)
    keys = split(config.num_key_value_heads, config.head_dim)
    mlp = split(config.intermediate_size, 1)
    return {"q": queries, "out": queries, "k": keys, "v": keys, "gate": mlp, "up": mlp, "down": mlp}
