"""A training loop that runs for a set time, and can resume.

The models are so small that launching kernels would dominate, so each step is a CUDA graph.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from .optimizer import Optimizer

Loss = Callable[[], Tensor]
"""A function that draws a batch, and returns the model's loss on it."""

_SAVE_SECONDS = 15


def parse_arguments(description: str | None, seconds: float) -> argparse.Namespace:
    """Parse the flags that both trainers take, and seed PyTorch."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--output", type=Path, default=Path("engine/demo"), help="the checkpoint's folder"
    )
    parser.add_argument(
        "--state", type=Path, default=Path("build/training"), help="where progress is saved"
    )
    parser.add_argument("--start", type=Path, help="a checkpoint whose weights to start from")
    parser.add_argument("--seconds", type=float, default=seconds, help="total training time")
    parser.add_argument("--batch", type=float, default=1, help="a factor on the batch size")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    torch.manual_seed(arguments.seed)
    torch.set_float32_matmul_precision("high")
    torch.backends.cudnn.benchmark, torch.backends.cudnn.benchmark_limit = True, 4
    return arguments


def train(model: nn.Module, losses: Sequence[Loss], seconds: float, state: Path) -> None:
    """Minimise `losses` in turn for `seconds` in total, resuming from `state` if it exists."""
    optimizer, device = Optimizer(model), next(model.parameters()).device
    spent, count = 0.0, 0
    if state.exists():
        saved = torch.load(state, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        spent, count = saved["seconds"], saved["steps"]
        torch.manual_seed(torch.initial_seed() + count)  # Do not repeat the first batches.
        print(f"Resuming after {count} steps and {spent:.0f} s")
    optimizer.set_progress(0)
    steps = {loss: _step(loss, optimizer, device) for loss in dict.fromkeys(losses)}
    while spent < seconds:
        started, values = time.monotonic() - spent, []
        until = min(seconds, spent + _SAVE_SECONDS)
        while spent < until:
            optimizer.set_progress(spent / seconds)
            values.append(steps[losses[count % len(losses)]]().item())
            spent, count = time.monotonic() - started, count + 1
        print(f"{spent:4.0f} s, step {count}: loss {sum(values) / len(values):.5f}", flush=True)
        state.parent.mkdir(parents=True, exist_ok=True)
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(saved | {"seconds": spent, "steps": count}, state.with_suffix(".part"))
        state.with_suffix(".part").replace(state)


def _step(loss: Loss, optimizer: Optimizer, device: torch.device) -> Loss:
    """Return a function that takes one training step, which on a GPU is a CUDA graph."""
    on_gpu = device.type == "cuda"

    def step() -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            value = loss()
        optimizer.step(value)
        return value.detach()

    if not on_gpu:
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # Libraries initialise on first use, which they cannot do during graph capture.
    with torch.cuda.graph(graph, stream=stream):
        value = step()

    def replay() -> Tensor:
        graph.replay()
        return value

    return replay
