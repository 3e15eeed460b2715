"""Detects this machine's NVIDIA driver, GPUs, memory and cores."""

import ctypes
import os
import runpy
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from uuid import UUID

from ..media import cgroup
from ..media.threads import usable_cores
from ..spec.errors import CannotServe

_LIBC = ctypes.CDLL(None)
_SUCCESS, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 0, 75, 76  # These are from cuda.h.
# The oldest driver that runs a build for each major version of CUDA.
_OLDEST_DRIVER = {12: 525, 13: 580}
_NO_DRIVER = (
    "No NVIDIA driver is installed. Install version 580 or newer or, in a container, pass the "
    "GPUs in with `--gpus all`"
)


@dataclass(frozen=True)
class Gpu:
    """One GPU, as the driver describes it."""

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
        """Whether another process uses it. An idle GPU has a few MiB in use, and CUDA takes
        hundreds."""
        return self.used > 256 << 20

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def is_hopper(self) -> bool:
        return self.capability[0] == 9


@dataclass(frozen=True)
class Driver:
    """The CUDA versions of the NVIDIA driver and of PyTorch, which must suit each other."""

    cuda: tuple[int, int]
    """The newest version of CUDA that it supports."""
    torch_cuda: str | None
    """The version of CUDA that PyTorch was built for, or None for a CPU build."""

    @property
    def mismatch(self) -> str | None:
        """Why this PyTorch cannot use this driver, with the remedy."""
        if self.torch_cuda is None:
            return "This PyTorch is a CPU build. Install reelq with constraints-gpu.txt"
        needed = int(self.torch_cuda.partition(".")[0])
        if needed <= self.cuda[0]:
            return None
        newer = f"version {_OLDEST_DRIVER[needed]}" if needed in _OLDEST_DRIVER else "a newer one"
        return (
            f"The NVIDIA driver supports only CUDA {self.cuda[0]}.{self.cuda[1]}, and this PyTorch "
            f"is built for CUDA {self.torch_cuda}. Upgrade the driver to {newer}, or install "
            f"PyTorch's build for CUDA {self.cuda[0]}, as the troubleshooting guide shows"
        )


@dataclass(frozen=True)
class Machine:
    """What this machine has for a worker to use."""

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
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            return f"CUDA_VISIBLE_DEVICES is {visible!r}. Unset it, or name a GPU that exists"
        return (
            "The driver finds no usable GPU. Look at `nvidia-smi`; after a driver upgrade, reboot, "
            "and on a node with NVSwitch, start nvidia-fabricmanager"
        )

    @classmethod
    def detect(cls, with_gpus: bool = True) -> "Machine":
        cuda = load_cuda() if with_gpus else None
        if cuda is None:
            return cls((), host_memory(), usable_cores())
        driver = _driver(cuda)
        gpus = () if driver.mismatch else _gpus(cuda)
        return cls(gpus, host_memory(), usable_cores(), driver)


def host_memory() -> int:
    """Return the machine's memory in bytes, or its cgroup's limit if that is lower."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for (limit,) in cgroup.limits("memory.max"):
        memory = min(memory, limit)
    return memory


def return_freed_memory() -> None:
    """Return freed heap memory to the system.

    glibc keeps what encoders and CPU tensors free, so without this a process keeps growing.
    """
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def load_cuda() -> ctypes.CDLL | None:
    """Load the driver's own library. Asking through PyTorch would add seconds to every start."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _driver(cuda: ctypes.CDLL) -> Driver:
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    return Driver((version.value // 1000, version.value % 1000 // 10), torch_cuda_version())


def torch_cuda_version() -> str | None:
    """Read `torch.version.cuda` without importing torch."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        raise ModuleNotFoundError("No module named 'torch'", name="torch")
    version: str | None = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    return version


def _gpus(cuda: ctypes.CDLL) -> tuple[Gpu, ...]:
    count = ctypes.c_int()
    if cuda.cuInit(0) != _SUCCESS or cuda.cuDeviceGetCount(ctypes.byref(count)) != _SUCCESS:
        return ()
    free = free_gpu_memory()
    return tuple(_gpu(cuda, index, free) for index in range(count.value))


def _gpu(cuda: ctypes.CDLL, index: int, free: Mapping[str, int]) -> Gpu:
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    memory = ctypes.c_size_t()
    statuses = (
        cuda.cuDeviceGet(ctypes.byref(device), index),
        cuda.cuDeviceGetName(name, len(name), device),
        cuda.cuDeviceGetUuid_v2(uuid, device),
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), device),
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device),
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device),
    )
    if error := max(statuses):
        raise CannotServe(f"GPU {index} answers with CUDA error {error}; look at `nvidia-smi`")
    used = memory.value - free.get(f"GPU-{UUID(bytes=uuid.raw)}", memory.value)
    return Gpu(name.value.decode(), memory.value, (major.value, minor.value), max(used, 0))


def free_gpu_memory() -> dict[str, int]:
    """Return the free bytes of each GPU by its UUID. Asking CUDA would leave a context on each."""
    query = "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"
    with suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.check_output(["nvidia-smi", *query], text=True, timeout=30)
        rows = (line.partition(", ") for line in listing.splitlines())
        return {uuid: int(mib) << 20 for uuid, _, mib in rows if mib.isdecimal()}
    return {}
