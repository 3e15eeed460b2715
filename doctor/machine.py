"""Checks of this machine: driver, GPUs, compiler, shared memory, disk and a collective."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..jobs.settings import Settings
from ..spec.layout import Layout
from ..spec.memory import GIB, gib
from ..spec.options import EngineOptions
from ..spec.plan import GroupPlan
from ..spec.presets import RANDOM_MODELS
from ..worker.hardware import Machine
from ..worker.ranks.group import RankGroup
from ..worker.ranks.processes import CollectiveFailed
from .findings import Concern, Fault, Finding, Skipped, run_check

SHARED_MEMORY = Path("/dev/shm")
# Docker's default of 64 MiB is too small for NCCL, and this is the usual advice.
MIN_SHARED_MEMORY = GIB


@dataclass(frozen=True)
class MachineChecks:
    machine: Machine
    options: EngineOptions
    settings: Settings

    def run(self) -> Iterator[Finding]:
        compiler = "Install gcc and Python's headers (python3-dev), or name a compiler in CC"
        shared_memory = "Give the container more: --shm-size=8g, or a Memory emptyDir at /dev/shm"
        disk = "Make room, or point TMPDIR, --data-dir or HF_HOME at another disk"
        yield run_check("driver", self._driver, "Look at the output of `nvidia-smi`")
        yield run_check("gpus", self._gpus, "Choose other GPUs with CUDA_VISIBLE_DEVICES")
        yield run_check("compiler", self._compiler, compiler)
        yield run_check("shared_memory", self._shared_memory, shared_memory)
        yield run_check("disk", self._disk, disk)
        yield run_check("collective", self._collective, CollectiveFailed.REMEDY)

    def _driver(self) -> str:
        if self.options.device == "cpu":
            raise Skipped("--device cpu needs no driver")
        driver = self.machine.driver
        if driver and self.machine.gpus:
            supported = ".".join(map(str, driver.cuda))
            return f"It supports CUDA {supported}, and PyTorch is built for {driver.torch_cuda}"
        cause, _, remedy = self.machine.why_no_gpu.partition(". ")
        if driver or self.options.device == "cuda":
            raise Fault(cause, remedy)
        raise Concern(f"{cause}, so this machine can run only the API and small models", remedy)

    def _gpus(self) -> str:
        gpus = self.machine.gpus
        if not gpus:
            raise Skipped("PyTorch sees no GPU")
        for index, gpu in enumerate(gpus):
            if not gpu.has_bfloat16 and self.options.dtype != "float32":
                raise Fault(
                    f"GPU {index}, a {gpu.name}, has no bfloat16",
                    "Use an Ampere GPU or a newer one, or add --dtype float32",
                )
        taken = [
            f"{gib(gpu.used)} of GPU {index}" for index, gpu in enumerate(gpus) if gpu.is_shared
        ]
        if taken:
            raise Concern(
                f"Other processes hold {', '.join(taken)}",
                "Stop those that `nvidia-smi` lists, or choose GPUs with CUDA_VISIBLE_DEVICES",
            )
        kinds = [f"{gpu.name} with {gib(gpu.memory)}" for gpu in gpus]
        return ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))

    def _compiler(self) -> str:
        """Find a C compiler as Triton does, and build a Python extension with it."""
        problem = Fault if self.machine.gpus else Concern
        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        if not (compiler and shutil.which(compiler)):
            raise problem(f"GPU kernels need a C compiler, and there is no {compiler or 'gcc'}")
        with tempfile.TemporaryDirectory(prefix="reelq-") as folder:
            flags = "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-o", f"{folder}/a.so"
            built = subprocess.run(
                [compiler, *flags, "-x", "c", "-"],
                input="#include <Python.h>\n",
                capture_output=True,
                text=True,
                timeout=120,
            )
        if built.returncode:
            cause = built.stderr.strip().partition("\n")[0] or f"status {built.returncode}"
            raise problem(f"{compiler} cannot build what GPU kernels need: {cause}")
        return f"{compiler} builds a Python extension"

    def _shared_memory(self) -> str:
        size = shutil.disk_usage(SHARED_MEMORY).total if SHARED_MEMORY.is_dir() else 0
        if len(self.machine.gpus) > 1 and size < MIN_SHARED_MEMORY:
            raise Fault(
                f"{SHARED_MEMORY} has {gib(size)}, and NCCL needs "
                f"{gib(MIN_SHARED_MEMORY)} to join several GPUs"
            )
        return f"{SHARED_MEMORY} has {gib(size)}"

    def _disk(self) -> str:
        from huggingface_hub.constants import HF_HUB_CACHE

        folders = {"temporary files": Path(tempfile.gettempdir())}
        if not (self.settings.database_url and self.settings.storage_url):
            folders["the data folder"] = self.settings.data_dir
        free = {use: _free_bytes(folder) for use, folder in folders.items()}
        least = self.settings.min_free_disk_mb
        for use, folder in folders.items():
            if free[use] < least * 10**6:
                raise Fault(f"{folder} has {gib(free[use])} free for {use}, and needs {least} MB")
        free["models"] = _free_bytes(Path(HF_HUB_CACHE))
        return ", ".join(f"{gib(count)} free for {use}" for use, count in free.items())

    def _collective(self) -> str:
        # A GPU that is in use is left alone, since NCCL's buffers could make its job fail.
        gpus = tuple(index for index, gpu in enumerate(self.machine.gpus) if not gpu.is_shared)
        ranks = len(gpus) if self.machine.gpus else self.options.layout.gpus
        if ranks < 2:
            raise Skipped("There are fewer than two idle GPUs")
        card, layout = RANDOM_MODELS["random:tiny"], Layout(ulysses=ranks)
        plan = GroupPlan(card, layout, "cuda" if gpus else "cpu", gpus=gpus)
        try:
            rate = RankGroup(plan).time_collective()
        except CollectiveFailed as error:
            raise Fault(error.problem) from None
        kind = "GPUs" if gpus else "CPU ranks"
        return f"{ranks} {kind} exchange data, each sending {rate / 1e9:.3g} GB/s"


def nearest_existing(folder: Path) -> Path:
    """Return the folder, or its nearest parent that exists."""
    folder = folder.resolve()
    return next(path for path in (folder, *folder.parents) if path.exists())


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free
