"""The GPUs that the planner knows, as SXM modules on one NVLink board."""

from dataclasses import dataclass

_MIB = 1 << 20


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    speed: float
    """Sustained arithmetic, over an H100's."""
    memory_bandwidth: float
    """Bytes a second from the data sheet, as is `link`, in one direction."""
    link: float


GPUS = {
    "h100": Gpu("H100", 81_559 * _MIB, 1.0, 3.35e12, 450e9),
    "h200": Gpu("H200", 143_771 * _MIB, 1.0, 4.8e12, 450e9),
    # NVIDIA's one-GPU times for Nano and Super give 1.8 to 2.0, where the data sheet says 2.3.
    "b200": Gpu("B200", 183_359 * _MIB, 1.9, 8e12, 900e9),
}

# Rules of thumb, which reelq has not measured.
LINK_EFFICIENCY = 0.8
COLLECTIVE_SECONDS = 20e-6
HOST_BANDWIDTH = 50e9
"""From pinned memory, over PCIe 5."""
