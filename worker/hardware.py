"""Detects this machine's GPUs, memory and cores."""

import ctypes
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: int
    has_bfloat16: bool = True


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...]
    """The GPUs that CUDA_VISIBLE_DEVICES makes visible, in its order."""
    memory: int
    cores: int

    @classmethod
    def detect(cls, with_gpus: bool = True) -> "Machine":
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        with suppress(OSError, ValueError):  # A container may have a lower limit.
            memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        return cls(_gpus() if with_gpus else (), memory, cores)


def return_freed_memory() -> None:
    """glibc keeps what encoders and CPU tensors free, so without this a process keeps growing."""
    if trim := getattr(_LIBC, "malloc_trim", None):
        trim(0)


def _gpus() -> tuple[Gpu, ...]:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()  # Without a driver, spare the seconds that torch takes to import.
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = map(torch.cuda.get_device_properties, range(count))
    return tuple(Gpu(card.name, card.total_memory, card.major >= 8) for card in cards)
