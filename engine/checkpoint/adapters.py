"""Loads one rank's share of a pool's adapters, which then stay on the device."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from ...spec.errors import CannotServe
from ...spec.plan import GroupPlan
from ..model.linear import Linear, LoadedAdapter, LowRank
from ..model.transformer import Tower
from ..parallel.mesh import Axis
from .adapter_files import Factors, digest_of, read_adapter
from .loading import LoadedModel
from .names import all_sources
from .weights import TensorSlice, read_factors


def load_adapters(plan: GroupPlan, model: LoadedModel, tensor: Axis) -> dict[str, LoadedAdapter]:
    """Load the card's adapters, and return them by their SHA-256."""
    loaded = {}
    for adapter in plan.card.adapters:
        factors = read_adapter(Path(adapter.path), model.architecture)
        text = _updates(model.text, factors, tensor, model.device)
        generation = _updates(model.generation, factors, tensor, model.device)
        # Ranks restart after a fault, by when training may have saved another adapter there.
        if digest_of(factors) != adapter.sha256:
            raise CannotServe(
                f"--lora {adapter.name}: {adapter.path} has changed since the worker started; "
                "put it back, or restart the worker with --rebind"
            )
        loaded[adapter.sha256] = LoadedAdapter(text | generation, changes_text=bool(text))
    return loaded


def _updates(
    tower: Tower, factors: Mapping[str, Factors], tensor: Axis, device: torch.device
) -> dict[nn.Module, LowRank]:
    """Return the update of each of the tower's layers that the adapter changes."""
    updates = {}
    for owner, sources in all_sources(tower, tensor):
        for name, slices in sources.items():
            if not any(part.layer in factors for part in slices):
                continue
            layer = owner.get_submodule(name.removesuffix(".weight"))
            dtype = layer.dtype if isinstance(layer, Linear) else owner.get_parameter(name).dtype
            up, down = _fuse(slices, factors)
            updates[layer] = LowRank(up.to(device, dtype), down.to(device, dtype))
    return updates


def _fuse(slices: list[TensorSlice], factors: Mapping[str, Factors]) -> LowRank:
    """Return one update for a fused layer, in which each projection changes only its own rows."""
    ups, downs = [], []
    for part in slices:
        if part.layer in factors:
            up, down = read_factors(factors[part.layer], part)
            ups.append(up)
            downs.append(down)
        else:
            ups.append(torch.empty(part.rows, 0))
    return LowRank(torch.block_diag(*ups), torch.cat(downs))
