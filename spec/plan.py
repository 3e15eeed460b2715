"""The engine options of one replica, once every choice has been made."""

from dataclasses import dataclass, field

from .card import Capacity, ModelCard
from .layout import Layout
from .memory import Residency
from .options import Device, Dtype


@dataclass(frozen=True)
class GroupPlan:
    card: ModelCard
    layout: Layout = field(default_factory=Layout)
    device: Device = "cpu"
    dtype: Dtype = "float32"
    gpus: tuple[int, ...] = ()
    """Each rank's index among the visible GPUs."""
    threads: int = 1
    """CPU threads for each rank."""
    memory_limit: int | None = None
    """Bytes that a rank may allocate on its GPU."""
    resident: Residency | None = None
    """Under offload, the number of blocks that stay on the GPU."""
    capacity: Capacity | None = None
    max_batch: int = 1
    """How many small jobs may share their steps."""
    init_timeout: float = 1800
    elastic_ranks: int = 0
    """On an elastic node, how many ranks there are. Each is a replica, and all share this plan."""

    @property
    def ranks(self) -> int:
        """How many rank processes start together."""
        return self.elastic_ranks or self.layout.gpus
