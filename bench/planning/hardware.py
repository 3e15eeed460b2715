"""The GPUs that the planner knows, as SXM modules on one NVLink board."""

from dataclasses import dataclass

_MIB = 1 << 20


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    speed: float
    """Sustained FLOP/s, as a multiple of an H100's."""
    memory_bandwidth: float
    """In bytes a second, from the data sheet."""
    link: float
    """The bandwidth to other GPUs in one direction, in bytes a second, from the data sheet."""


GPUS = {
    "h100": Gpu("H100", 81_559 * _MIB, 1.0, 3.35e12, 450e9),
    "h200": Gpu("H200", 143_771 * _MIB, 1.0, 4.8e12, 450e9),
    # NVIDIA's one-GPU times make a B200 1.8 to 2.0 times as fast, though its data sheet says 2.3.
    "b200": Gpu("B200", 183_359 * _MIB, 1.9, 8e12, 900e9),
}

# These are rules of thumb, which have not been measured with reelq.
LINK_EFFICIENCY = 0.8
COLLECTIVE_SECONDS = 20e-6
HOST_BANDWIDTH = 50e9
"""Bytes a second from pinned host memory to the GPU, over PCIe 5."""
