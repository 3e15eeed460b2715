"""The engine flags of a command, as given."""

from dataclasses import dataclass, field
from typing import Literal

from .layout import Layout
from .presets import DEFAULT_MODEL
from .speedups import Speedups

Device = Literal["cuda", "cpu"]
Dtype = Literal["bfloat16", "float32"]


@dataclass(frozen=True)
class EngineOptions:
    model: str = DEFAULT_MODEL
    served_names: tuple[str, ...] = ()
    """Other names by which requests may ask for the model."""
    revision: str | None = None
    base_model: str | None = None
    """The model that supplies all but the transformer, if `model` is the framework's export."""
    adapters: tuple[tuple[str, str], ...] = ()
    """The name of each LoRA adapter, and its file, folder or hub id."""
    device: Device | None = None
    """If None, CUDA is used where there is a GPU."""
    dtype: Dtype | None = None
    """bfloat16 on a GPU and float32 on a CPU if None."""
    replicas: int = 1
    layout: Layout = field(default_factory=Layout)
    mix: tuple[tuple[int, Layout], ...] = ()
    """How many replicas have each layout. It takes the place of `replicas` and `layout`."""
    elastic: bool = False
    """Whether the replicas, of one GPU each, form teams for interactive jobs."""
    max_batch: int = 1
    """How many small jobs may share their steps on one replica."""
    max_gpu_memory: float | None = None
    """GiB that a rank may use of its GPU; all that is free if None."""
    init_timeout: float = 1800
    guardrails: bool = True
    """False turns them off for a model that has them."""
    require_guardrails: bool = False
    """True turns them on for any model, and lets no request opt out."""
    speedup: Speedups = "none"
    """The approximations for requests that name none."""
    negative_prompt: str = ""
    """The negative prompt for requests that have none."""

    @property
    def groups(self) -> tuple[tuple[int, Layout], ...]:
        return self.mix or ((self.replicas, self.layout),)

    @property
    def ranks(self) -> int:
        return sum(count * layout.gpus for count, layout in self.groups)
