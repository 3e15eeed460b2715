"""Builds one rank's modules, and loads their weights onto the device one tensor at a time."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from ...spec.architecture import Architecture
from ...spec.card import ModelCard
from ...spec.plan import GroupPlan
from ..codecs.sound import SoundDecoder
from ..codecs.vae.decoder import Decoder
from ..codecs.vae.encoder import Encoder
from ..model.linear import Linear
from ..model.sharding import split_tower
from ..model.transformer import Block, GenerationTower, TextTower, Tower, blocks_of
from ..parallel.mesh import Axis, Mesh
from ..parallel.offload import Slots, StreamedBlocks, blocks_to_stream
from ..parallel.tokens import TokenSplit
from . import purpose
from .names import (
    ACTION_EMBEDDING,
    Sources,
    all_sources,
    block_sources,
    codec_sources,
    tower_sources,
)
from .weights import TensorSlice, Weights, open_transformer, open_weights


@dataclass(frozen=True)
class LoadedModel:
    """One rank's share of the towers and codecs."""

    architecture: Architecture
    device: torch.device
    text: TextTower
    generation: GenerationTower
    video_encoder: Encoder
    video_decoder: Decoder
    sound_decoder: SoundDecoder | None

    def split_over(self, mesh: Mesh) -> "LoadedModel":
        """Return a whole model's twin for CFG and Ulysses parallelism, on the same weights."""
        # Adapters find a layer by its identity, so only the modules that hold layers are copied.
        layers = [module for module in self.generation.modules() if not any(module.children())]
        shared = {id(part): part for part in (*layers, *self.generation.parameters())}
        tower = copy.deepcopy(self.generation, shared)
        split_tower(tower, TokenSplit(tower.config, ulysses=mesh.ulysses))
        decoder = copy.copy(self.video_decoder)
        decoder.ranks = mesh.world
        return replace(self, generation=tower, video_decoder=decoder)


@torch.no_grad()
def load_model(
    plan: GroupPlan, folder: Path | None, mesh: Mesh, device: torch.device
) -> LoadedModel:
    """Check and load this rank's weights from `folder`, or draw random ones if that is None."""
    model = _empty_model(plan.card.architecture, mesh, device)
    dtype = getattr(torch, plan.dtype)
    towers: list[Tower] = [model.text, model.generation]
    if plan.card.architecture.fp8:
        for layer in (*model.text.modules(), *model.generation.modules()):
            if isinstance(layer, Linear):
                layer.store_in_fp8(dtype)
    weights = open_transformer(plan.card, folder)
    # A fine-tune may lack the weights for actions, though it keeps its base's config.
    if ACTION_EMBEDDING not in weights:
        model.generation.modalities.actions = None
    slices = [part for tower in towers for part in _all_slices(tower, mesh.tensor)]
    weights.require(slices)
    own_folder = Path(plan.card.name) if plan.card.base else folder
    ignored = purpose.ignored(own_folder) if own_folder else []
    weights.refuse_others({part.name for part in slices}, ignored)
    _load_codecs(model, folder, dtype)
    for tower in towers:
        _fill(tower, tower_sources(tower), weights, dtype, device)

    def loaded_blocks(tower: Tower) -> Iterator[Block]:
        """Load lazily, so that each block is sharded or offloaded before the next one arrives."""
        for layer, block in enumerate(blocks_of(tower)):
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
            streamed = blocks_to_stream(len(tower.blocks), kept)
            tower.blocks = StreamedBlocks(loaded_blocks(tower), streamed, slots)
    else:
        for tower in towers:
            tower.blocks = nn.ModuleList(loaded_blocks(tower))
    return model


def require_weights(card: ModelCard, folder: Path) -> None:
    """Raise `CannotServe` if loading would. On the meta device, this copies no weights."""
    load_model(GroupPlan(card), folder, Mesh(), torch.device("meta"))


def _empty_model(architecture: Architecture, mesh: Mesh, device: torch.device) -> LoadedModel:
    """Build this rank's modules on the meta device, where they have shapes but take no memory."""
    config, sound = architecture.transformer, architecture.sound
    rig_rows = architecture.rig.num_embeddings if architecture.rig else 0
    with torch.device("meta"):
        model = LoadedModel(
            architecture,
            device,
            TextTower(config),
            GenerationTower(config, sound.vocoder_input_dim if sound else None, rig_rows),
            Encoder(architecture.vae),
            Decoder(architecture.vae, mesh.world),
            SoundDecoder(sound) if sound else None,
        )
        # The text tower runs only once for a prompt, so Ulysses does not split it.
        split_tower(model.text, TokenSplit(config, mesh.tensor))
        split_tower(model.generation, TokenSplit(config, mesh.tensor, mesh.ulysses))
    return model


def _all_slices(tower: Tower, tensor: Axis) -> Iterator[TensorSlice]:
    for _, sources in all_sources(tower, tensor):
        for slices in sources.values():
            yield from slices


def _load_codecs(model: LoadedModel, folder: Path | None, dtype: torch.dtype) -> None:
    def load(codec: nn.Module, prefix: str, weights: Weights) -> None:
        sources = codec_sources(codec, prefix)
        weights.require(only for (only,) in sources.values())
        _fill(codec, sources, weights, dtype, model.device)

    vae = open_weights(folder, "vae")
    load(model.video_encoder, "encoder", vae)
    load(model.video_decoder, "decoder", vae)
    model.video_encoder.prepare()
    model.video_decoder.prepare()
    if model.sound_decoder is not None:
        load(model.sound_decoder, "decoder", open_weights(folder, "sound_tokenizer"))


def _fill(
    module: nn.Module, sources: Sources, weights: Weights, dtype: torch.dtype, device: torch.device
) -> None:
    """Replace each meta parameter in `sources` with its checkpoint tensors, joined by rows."""
    for name, slices in sources.items():
        if slices[0].fp8:
            kept = torch.float8_e4m3fn
        elif name.startswith(("time_in.", "time_out.")):
            kept = torch.float32
        else:
            kept = dtype
        value = torch.empty(module.get_parameter(name).shape, dtype=kept, device=device)
        row = 0
        for source in slices:
            part = weights.read(source, device)
            value[row : row + len(part)] = part
            row += len(part)
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        setattr(owner, attribute, nn.Parameter(value, requires_grad=False))
        if slices[0].fp8:  # The scales are so small that they are neither sharded nor offloaded.
            scales = [torch.full((source.rows, 1), weights.scale_of(source)) for source in slices]
            owner.scales = torch.cat(scales).to(device)
