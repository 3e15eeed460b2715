"""Setting a process up for the device that it computes on."""

import resource
import sys

import torch

from ..spec.plan import GroupPlan


def take_device(plan: GroupPlan, rank: int = 0) -> torch.device:
    torch.set_num_threads(plan.threads)
    if plan.device == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", plan.gpus[rank])
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32
    if plan.memory_limit is not None:
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, plan.memory_limit / total), device)
    return device


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def peak_memory(device: torch.device) -> int:
    """The most that PyTorch has held of a GPU; on a CPU, the process's peak resident size."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
