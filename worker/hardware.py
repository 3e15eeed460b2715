"""Detects this machine's NVIDIA driver, GPUs, memory and cores."""

import ctypes
import os
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..media.threads import usable_cores

_LIBC = ctypes.CDLL(None)
# The oldest driver that runs a build for each major version of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}
_NO_DRIVER = (
    "No NVIDIA driver is installed. Install version 580 or newer or, in a container, pass the "
    "GPUs in with `--gpus all`"
)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    capability: tuple[int, int] = (9, 0)
    used: int = 0
    """The bytes of `memory` that other processes hold."""

    @property
    def free(self) -> int:
        return self.memory - self.used

    @property
    def is_shared(self) -> bool:
        """An idle GPU has a few MiB in use, and any CUDA process takes hundreds."""
        return self.used > 256 << 20

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


@dataclass(frozen=True)
class Driver:
    cuda: tuple[int, int]
    """The newest version of CUDA that it supports."""
    torch_cuda: str | None
    """The version of CUDA that PyTorch was built for, or None for a CPU build."""

    @property
    def mismatch(self) -> str | None:
        """Why this PyTorch cannot use this driver, with the remedy."""
        if self.torch_cuda is None:
            return "This PyTorch is a CPU build. Install reelq with constraints-gpu.txt"
        if (needed := int(self.torch_cuda.partition(".")[0])) <= self.cuda[0]:
            return None
        newer = f"version {_OLDEST_DRIVER[needed]}" if needed in _OLDEST_DRIVER else "a newer one"
        return (
            f"The NVIDIA driver supports only CUDA {self.cuda[0]}.{self.cuda[1]}, and this PyTorch "
            f"is built for CUDA {self.torch_cuda}. Upgrade the driver to {newer}, or install "
            f"PyTorch's build for CUDA {self.cuda[0]}, as the troubleshooting guide shows"
        )


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    """The GPUs that CUDA_VISIBLE_DEVICES makes visible, in its order."""
    memory: int
    cores: int
    driver: Driver | None = None

    @property
    def why_no_gpu(self) -> str:
        """The likely cause if `gpus` is empty, with the remedy."""
        if self.driver is None:
            return _NO_DRIVER
        if self.driver.mismatch:
            return self.driver.mismatch
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"CUDA_VISIBLE_DEVICES is {visible!r}. Unset it, or name a GPU that exists"
        return (
            "The driver finds no usable GPU. Look at `nvidia-smi`; after a driver upgrade, reboot, "
            "and on a node with NVSwitch, start nvidia-fabricmanager"
        )

    @classmethod
    def detect(cls, with_gpus: bool = True) -> "Machine":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(OSError, ValueError):  # A container may have a lower limit.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        driver = _driver() if with_gpus else None
        return cls(_gpus() if driver else (), memory, usable_cores(), driver)


def return_freed_memory() -> None:
    """glibc keeps what encoders and CPU tensors free, so without this a process keeps growing."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def _driver() -> Driver | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None  # Without a driver, spare the seconds that torch takes to import.
    import torch

    return Driver((version.value // 1000, version.value % 1000 // 10), torch.version.cuda)


def _gpus() -> tuple[Gpu, ...]:
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    free = _free_memory()
    return tuple(
        Gpu(
            card.name,
            card.total_memory,
            (card.major, card.minor),
            used=max(0, card.total_memory - free.get(f"GPU-{card.uuid}", card.total_memory)),
        )
        for card in cards
    )


def _free_memory() -> dict[str, int]:
    """Free bytes by GPU UUID. Asking PyTorch would leave a CUDA context on every GPU."""
    query = "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=30)
        rows = (line.partition(", ") for line in listing.splitlines())
        return {uuid: int(mib) << 20 for uuid, _, mib in rows if mib.isdecimal()}
    return {}
