"""Sets a process up for its device, and reports the device's name and peak memory."""

import resource
import sys

import torch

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


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def peak_memory(device: torch.device) -> int:
    """Return the most bytes of GPU memory that PyTorch has reserved, or on a CPU the peak RSS."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # Linux counts in KiB.
