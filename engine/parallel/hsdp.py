"""HSDP: each rank stores a shard of every block, and FSDP2 gathers a block just before it runs.

Ranks that share weights must run the same blocks in the same order, or they hang.
"""

from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from .mesh import Axis


def shard_tower(
    tower: nn.Module, blocks: Iterable[nn.Module], axis: Axis, device: torch.device
) -> None:
    """Shard `blocks` as they are loaded, so that only one is ever whole in memory."""
    assert axis.group is not None
    mesh = DeviceMesh.from_group(axis.group, device.type)
    sharded = [fully_shard(block, mesh=mesh, reshard_after_forward=True) for block in blocks]
    # FSDP2 needs a root module. The parameters outside the blocks are small, and stay unsharded.
    whole = {weight for name, weight in tower.named_parameters() if not name.startswith("blocks.")}
    fully_shard(tower, mesh=mesh, ignored_params=whole)
    for block, following in pairwise(sharded):
        block.set_modules_to_forward_prefetch([following])
