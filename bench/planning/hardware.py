"""The GPUs that the planner knows, with the links by which a node usually joins them."""

from dataclasses import dataclass

_MIB = 1 << 20


@dataclass(frozen=True)
class GpuSpec:
    """What the planner assumes of one kind of GPU."""

    name: str
    memory: int
    speed: float
    """Sustained FLOP/s, as a multiple of an H100's."""
    memory_bandwidth: float
    """In bytes a second, from the data sheet."""
    link: float
    """The bandwidth to other GPUs in one direction, in bytes a second, from the data sheet."""
    host_link: float = 50e9
    """Bytes a second from pinned host memory. The default is a rule of thumb for PCIe 5."""
    hopper: bool = False
    fp8: bool = True


GPUS = {
    # These four are SXM modules on NVLink. The A100's speed is the ratio of the data sheets.
    "a100": GpuSpec("A100", 81_920 * _MIB, 0.32, 2.04e12, 300e9, host_link=25e9, fp8=False),
    "h100": GpuSpec("H100", 81_559 * _MIB, 1.0, 3.35e12, 450e9, hopper=True),
    "h200": GpuSpec("H200", 143_771 * _MIB, 1.0, 4.8e12, 450e9, hopper=True),
    # NVIDIA's one-GPU times make a B200 1.8 to 2.0 times as fast, though its data sheet says 2.3.
    "b200": GpuSpec("B200", 183_359 * _MIB, 1.9, 8e12, 900e9),
    # These two have only PCIe, of generations 4 and 5. The L40S's speed is from the data sheets,
    # and the RTX PRO 6000's from NVIDIA's one-GPU times.
    "l40s": GpuSpec("L40S", 46_068 * _MIB, 0.37, 0.864e12, 32e9, host_link=25e9),
    "rtx-pro-6000": GpuSpec("RTX PRO 6000", 97_887 * _MIB, 0.55, 1.6e12, 64e9),
}

# These are rules of thumb, which have not been measured with reelq.
LINK_EFFICIENCY = 0.8
COLLECTIVE_SECONDS = 20e-6
