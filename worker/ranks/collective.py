"""Inside a rank: joins the other ranks, and proves that data passes between them.

On some PCIe nodes the first collective hangs or garbles its data. Trying one before the weights
load lets the worker give it a short deadline of its own.
"""

import time

import torch

from ...engine.devices import take_device
from ...engine.parallel.mesh import ALONE, Axis, Mesh, connect, join_teams
from ...spec.errors import CannotServe
from ...spec.layout import Layout
from ...spec.teams import team_layouts
from .messages import Channel, Load

_VALUES = {"cuda": 8 << 20, "cpu": 1 << 16}


def join_ranks(load: Load, channel: Channel) -> dict[Layout, Mesh]:
    """Connect to the other ranks, and return this one's mesh in each layout of several ranks.

    This answers the worker twice: when the rank has its device, and with the measured bandwidth.
    """
    plan = load.plan
    if plan.ranks == 1:
        return {}
    device = take_device(plan, load.rank)
    channel.send(None)
    channel.receive()
    connect(plan, load.rank, load.port, load.listener)
    if plan.elastic_ranks:
        meshes = join_teams(team_layouts(plan.ranks, plan.card.architecture))
    else:
        meshes = {plan.layout: Mesh.join(plan.layout)}
    widest = ALONE
    for mesh in meshes.values():
        widest = mesh.world
        for axis in (mesh.world, mesh.tensor, mesh.ulysses, mesh.cfg, mesh.shard):
            check_exchange(axis, device)  # The first use of each group opens its connections.
    channel.send(check_exchange(widest, device))
    channel.receive()
    return meshes


def check_exchange(axis: Axis, device: torch.device) -> float:
    """Run an all-to-all and an all-gather, and return the bytes a second that this rank sent."""
    count = _VALUES[device.type] // axis.size
    expected = torch.arange(axis.size * count, dtype=torch.int32, device=device).view(-1, count)
    own = expected[axis.rank].repeat(axis.size, 1)
    started = time.perf_counter()
    received = axis.all_to_all(own), axis.gather(own[:1])
    if not all(torch.equal(values, expected) for values in received):
        raise CannotServe("the data that it received is not what the other ranks sent")
    return 2 * own[1:].nbytes / (time.perf_counter() - started)
