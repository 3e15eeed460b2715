"""The ranks of a replica, grouped along named axes, and the collectives that they run."""

import os
from dataclasses import dataclass
from datetime import timedelta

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
        # Tensor parallelism sends the most data, so it gets neighbouring GPUs.
        ranks = torch.arange(layout.gpus).view(layout.cfg, layout.ulysses, layout.tensor)
        return cls(
            tensor=_axis(ranks.flatten(0, 1)),
            ulysses=_axis(ranks.movedim(1, -1).flatten(0, 1)),
            cfg=_axis(ranks.movedim(0, -1).flatten(0, 1)),
            shard=_axis(ranks.view(-1, layout.hsdp)),
            world=Axis(dist.get_rank(), layout.gpus, dist.group.WORLD),
        )


def connect(plan: GroupPlan, rank: int, port: int, listener: int | None) -> None:
    """Form the default group. Rank 0 hosts the rendezvous on `listener`, a loopback socket."""
    size = plan.layout.gpus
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


def _axis(groups: Tensor) -> Axis:
    size = groups.shape[1]
    if size == 1:
        return ALONE
    group, _ = dist.new_subgroups_by_enumeration(groups.tolist(), timeout=_NO_DEADLINE)
    return Axis(dist.get_rank(group), size, group)
