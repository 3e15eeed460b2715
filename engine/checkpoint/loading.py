"""Building one rank's modules and filling them, a tensor at a time, where they will live."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from torch import nn

from ...spec.plan import GroupPlan
from ..codecs.sound import SoundDecoder
from ..codecs.vae.decoder import Decoder
from ..codecs.vae.encoder import Encoder
from ..model.tensor_parallel import split_block
from ..model.transformer import Block, GenerationTower, TextTower
from ..parallel.mesh import Axis, Mesh
from ..parallel.offload import Slots, StreamedBlocks, spread
from .names import Sources, block_sources, codec_sources, tower_sources
from .weights import Piece, Weights, open_weights

Tower = TextTower | GenerationTower


@dataclass(frozen=True)
class Model:
    text: TextTower
    generation: GenerationTower
    encoder: Encoder
    decoder: Decoder
    sound: SoundDecoder | None


@torch.no_grad()
def load_model(plan: GroupPlan, folder: Path | None, mesh: Mesh, device: torch.device) -> Model:
    architecture, dtype = plan.card.architecture, getattr(torch, plan.dtype)
    config, sound = architecture.transformer, architecture.sound
    with torch.device("meta"):
        model = Model(
            TextTower(config),
            GenerationTower(config, sound.vocoder_input_dim if sound else None),
            Encoder(architecture.vae),
            Decoder(architecture.vae),
            SoundDecoder(sound) if sound else None,
        )
        towers: list[Tower] = [model.text, model.generation]
        if mesh.tensor.size > 1:
            for tower in towers:
                for block in _blocks(tower):
                    split_block(block, mesh.tensor)

    weights = open_weights(folder, "transformer")
    weights.require(piece for tower in towers for piece in _pieces(tower, mesh.tensor))
    _load_codec(model.encoder, "encoder", open_weights(folder, "vae"), dtype, device)
    _load_codec(model.decoder, "decoder", open_weights(folder, "vae"), dtype, device)
    model.encoder.prepare()
    model.decoder.prepare()
    if model.sound is not None:
        _load_codec(model.sound, "decoder", open_weights(folder, "sound_tokenizer"), dtype, device)
    for tower in towers:
        _fill(tower, tower_sources(tower), weights, dtype, device)

    def loaded_blocks(tower: Tower) -> Iterator[Block]:
        for layer, block in enumerate(_blocks(tower)):
            _fill(block, block_sources(block, layer, mesh.tensor), weights, dtype, device)
            yield block

    if mesh.shard.group is not None:
        from ..parallel.hsdp import shard_tower  # FSDP takes a second to import.

        for tower in towers:
            shard_tower(tower, loaded_blocks(tower), mesh.shard, device)
    elif plan.resident is not None:
        if not plan.resident.text:
            model.text.embedding = nn.Parameter(model.text.embedding.cpu(), requires_grad=False)
        slots = Slots([tower.blocks[0] for tower in towers], dtype, device)
        for tower, kept in zip(towers, (plan.resident.text, plan.resident.generation), strict=True):
            streamed = spread(config.num_hidden_layers, kept)
            tower.blocks = StreamedBlocks(loaded_blocks(tower), streamed, slots)
    else:
        for tower in towers:
            tower.blocks = nn.ModuleList(loaded_blocks(tower))
    return model


def _blocks(tower: Tower) -> list[Block]:
    return cast(list[Block], list(tower.blocks))


def _pieces(tower: Tower, tensor: Axis) -> Iterator[Piece]:
    blocks = (block_sources(block, layer, tensor) for layer, block in enumerate(_blocks(tower)))
    for sources in (tower_sources(tower), *blocks):
        for pieces in sources.values():
            yield from pieces


def _load_codec(
    codec: nn.Module, prefix: str, weights: Weights, dtype: torch.dtype, device: torch.device
) -> None:
    sources = codec_sources(codec, prefix)
    weights.require(piece for (piece,) in sources.values())
    _fill(codec, sources, weights, dtype, device)


def _fill(
    module: nn.Module, sources: Sources, weights: Weights, dtype: torch.dtype, device: torch.device
) -> None:
    for name, pieces in sources.items():
        stays_wide = name.startswith(("time_in.", "time_out."))
        shape = module.get_parameter(name).shape
        value = torch.empty(shape, dtype=torch.float32 if stays_wide else dtype, device=device)
        row = 0
        for piece in pieces:
            part = weights.read(piece, device)
            value[row : (row := row + len(part))] = part
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, nn.Parameter(value, requires_grad=False))
