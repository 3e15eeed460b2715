"""Which checkpoint tensors make up each of our parameters. Several are joined row after row."""

from torch import nn

from ...spec.architecture import TransformerConfig
from ..model.transformer import Block, GenerationTower, TextBlock, TextTower
from ..parallel.mesh import Axis
from ..parallel.tokens import own_heads
from .weights import Piece

Sources = dict[str, list[Piece]]

# Ours: the text tower's, the generation tower's.
_BLOCK = {
    "attention_norm": ("input_layernorm", "input_layernorm_moe_gen"),
    "q": ("self_attn.to_q", "self_attn.add_q_proj"),
    "k": ("self_attn.to_k", "self_attn.add_k_proj"),
    "v": ("self_attn.to_v", "self_attn.add_v_proj"),
    "q_norm": ("self_attn.norm_q", "self_attn.norm_added_q"),
    "k_norm": ("self_attn.norm_k", "self_attn.norm_added_k"),
    "k_norm_for_video": ("self_attn.k_norm_und_for_gen", ""),
    "out": ("self_attn.to_out", "self_attn.to_add_out"),
    "mlp_norm": ("post_attention_layernorm", "post_attention_layernorm_moe_gen"),
    "gate": ("mlp.gate_proj", "mlp_moe_gen.gate_proj"),
    "up": ("mlp.up_proj", "mlp_moe_gen.up_proj"),
    "down": ("mlp.down_proj", "mlp_moe_gen.down_proj"),
}
_TOWER = {
    "embedding": "embed_tokens.weight",
    "norm": "norm_moe_gen.weight",
    "time_in": "time_embedder.linear_1",
    "time_out": "time_embedder.linear_2",
    "sound.proj_in": "audio_proj_in",
    "sound.proj_out": "audio_proj_out",
    "sound.modality": "audio_modality_embed",
}
_WEIGHT_NORM = {
    "parametrizations.weight.original0": "weight_g",
    "parametrizations.weight.original1": "weight_v",
}


def tower_sources(tower: TextTower | GenerationTower) -> Sources:
    """For the parameters outside the blocks."""
    sources = {}
    for name, parameter in tower.named_parameters():
        if not name.startswith("blocks."):
            module, _, kind = name.rpartition(".")
            stored = _TOWER.get(name) or f"{_TOWER.get(module, module)}.{kind}"
            sources[name] = [Piece(stored, tuple(parameter.shape))]
    return sources


def block_sources(block: Block, layer: int, tensor: Axis) -> Sources:
    """For one block, as far as this rank of the tensor axis holds it."""
    config, tower = block.config, 0 if isinstance(block, TextBlock) else 1
    joined = {"qkv": ["q", "k", "v"], "up": ["gate", "up"] if config.gated else ["up"]}
    splits = _splits(config, tensor)

    def piece(module: str, kind: str, shape: tuple[int, ...]) -> Piece:
        name = f"layers.{layer}.{_BLOCK[module][tower]}.{kind}"
        if module in ("out", "down") and kind == "weight":
            whole, mine = splits[module]
            return Piece(name, (shape[0], whole), (slice(None), mine))
        if module in ("q", "k", "v", "gate", "up"):
            whole, mine = splits[module]
            return Piece(name, (whole, *shape[1:]), (mine,))
        return Piece(name, shape)

    sources = {}
    for name, parameter in block.named_parameters():
        module, _, kind = name.partition(".")
        parts = joined.get(module, [module])
        sources[name] = [piece(part, kind or "weight", tuple(parameter.shape)) for part in parts]
    return sources


def codec_sources(codec: nn.Module, prefix: str) -> Sources:
    """For the VAE's `encoder` or `decoder`, or the sound tokenizer's `decoder`."""
    sources = {}
    for name, parameter in codec.named_parameters():
        stored = name if "quant_conv" in name else f"{prefix}.{name}"
        for ours, theirs in _WEIGHT_NORM.items():
            stored = stored.replace(ours, theirs)
        sources[name] = [Piece(stored, tuple(parameter.shape))]
    return sources


def _splits(config: TransformerConfig, tensor: Axis) -> dict[str, tuple[int, slice]]:
    """Each projection's full size along the side that is split, and this rank's part of it."""

    def split(count: int, width: int) -> tuple[int, slice]:
        mine = own_heads(count, tensor)
        return count * width, slice(mine.start * width, mine.stop * width)

    queries = split(config.num_attention_heads, config.head_dim)
    keys = split(config.num_key_value_heads, config.head_dim)
    mlp = split(config.intermediate_size, 1)
    return {"q": queries, "out": queries, "k": keys, "v": keys, "gate": mlp, "up": mlp, "down": mlp}
