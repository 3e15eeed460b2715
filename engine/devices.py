"""Sets a process up for its device, copies to and from it, and reports its name and peak memory."""

import resource
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..spec.plan import GroupPlan


def take_device(plan: GroupPlan, rank: int = 0) -> torch.device:
    """Set this process's threads, GPU and memory limit from the plan, and return its device."""
    torch.set_num_threads(plan.threads)
    if plan.device == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", plan.gpus[rank])
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False  # Otherwise cuDNN rounds float32 inputs to TF32.
    if plan.memory_limit is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, plan.memory_limit / total), device)
    return device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Queue a copy to the device. One from unpinned memory would wait for all queued work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Outbox:
    """Copies pieces to the host, one ahead, so that the device works while the caller does."""

    def __init__(self) -> None:
        self._copying = deque[tuple[Tensor, torch.Event | None]]()

    @torch.no_grad()
    def send(self, pieces: Iterable[Tensor], is_last: bool = True) -> Iterator[NDArray[Any]]:
        """Yield the pieces in order. Unless `is_last`, the final one is left to the next call."""
        for piece in pieces:
            on_host = piece.to("cpu", non_blocking=True)
            copied = torch.accelerator.current_stream().record_event() if piece.is_cuda else None
            self._copying.append((on_host, copied))
            if len(self._copying) > 1:
                yield self._oldest()
        if is_last:
            yield self._oldest()

    def _oldest(self) -> NDArray[Any]:
        on_host, copied = self._copying.popleft()
        if copied is not None:
            copied.synchronize()
        return on_host.numpy()


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def peak_memory(device: torch.device) -> int:
    """Return the most bytes of GPU memory that PyTorch has reserved, or on a CPU the peak RSS."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB.
