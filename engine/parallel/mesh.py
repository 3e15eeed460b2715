"""The ranks of a replica, grouped along named axes, and the collectives that they run."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from ...spec.layout import Layout
from ...spec.plan import GroupPlan

# The worker that starts the ranks detects hangs, so torch's own timeout should never fire.
_NO_DEADLINE = timedelta(days=7)
# torch 2.13 has new names for these, and warns about the old ones.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_Groups = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Axis:
    """The ranks along one axis of the mesh. With only one, each collective returns its input."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def gather(self, x: Tensor) -> Tensor:
        """Return every rank's `x`, joined along the first dimension."""
        if self.group is None:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(out, x.contiguous(), self.group)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Sum every rank's `x`, and return this rank's share of the first dimension."""
        if self.group is None:
            return x
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(out, x, group=self.group)
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        """Send `x[i]` to rank i; what rank i sent arrives at index i."""
        if self.group is None:
            return x
        x = x.contiguous()
        out = torch.empty_like(x)
        dist.all_to_all_single(out, x, group=self.group)
        return out


ALONE = Axis()


@dataclass(frozen=True)
class Mesh:
    """This rank's place on each axis of the layout. The default is a single rank."""

    tensor: Axis = ALONE
    ulysses: Axis = ALONE
    cfg: Axis = ALONE
    shard: Axis = ALONE
    """The ranks that share one copy of the weights under HSDP."""
    world: Axis = ALONE

    @classmethod
    def join(cls, layout: Layout) -> "Mesh":
        """Form the groups. Every rank of an initialised default group must call this."""
        return _mesh(layout, Axis(dist.get_rank(), layout.gpus, dist.group.WORLD), _axis)


def join_teams(layouts: Sequence[Layout]) -> dict[Layout, Mesh]:
    """Form the groups of an elastic node, and return this rank's mesh in each layout.

    Every rank must call this. One that is left over by a layout's teams gets no mesh in it.
    """
    axis = cache(_axis)  # Axes of the same ranks share a communicator, which takes GPU memory.
    meshes = {
        layout: _mesh(layout, axis(_groups(_ranks_in(layout).flatten(1))), axis)
        for layout in layouts
    }
    return {layout: mesh for layout, mesh in meshes.items() if mesh.world is not ALONE}


def connect(plan: GroupPlan, rank: int, port: int, listener: int | None) -> None:
    """Form the default group. Rank 0 hosts the rendezvous on `listener`, a loopback socket."""
    size = plan.ranks
    store = dist.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", port, size, rank == 0, timeout=_NO_DEADLINE, master_listen_fd=listener
    )
    nccl = plan.device == "cuda"
    if nccl and len(set(plan.gpus)) < size:
        # NCCL lets ranks share a GPU only if they claim to be on different hosts.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group(
        "nccl" if nccl else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=_NO_DEADLINE,
        device_id=torch.device("cuda", plan.gpus[rank]) if nccl else None,
    )


def _mesh(layout: Layout, world: Axis, axis: Callable[[_Groups], Axis]) -> Mesh:
    ranks = _ranks_in(layout)
    return Mesh(
        tensor=axis(_groups(ranks)),
        ulysses=axis(_groups(ranks.movedim(2, -1))),
        cfg=axis(_groups(ranks.movedim(1, -1))),
        shard=axis(_groups(ranks.view(-1, layout.hsdp))),
        world=world,
    )


def _ranks_in(layout: Layout) -> Tensor:
    """Arrange the ranks as `[teams, cfg, ulysses, tensor]`. A fixed replica is one team."""
    teams = dist.get_world_size() // layout.gpus
    # Tensor parallelism sends the most data, so it gets neighbouring GPUs.
    return torch.arange(teams * layout.gpus).view(teams, layout.cfg, layout.ulysses, layout.tensor)


def _groups(ranks: Tensor) -> _Groups:
    """List the ranks along the last dimension, for every index of the others."""
    return tuple(map(tuple, ranks.flatten(0, -2).tolist()))


def _axis(groups: _Groups) -> Axis:
    size = len(groups[0])
    if size == 1:
        return ALONE
    group, _ = dist.new_subgroups_by_enumeration(list(map(list, groups)), timeout=_NO_DEADLINE)
    return ALONE if group is None else Axis(dist.get_rank(group), size, group)
