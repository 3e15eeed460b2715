"""A generation's state as named tensors, and as a file. Neither depends on the layout.

Raise `STATE_VERSION` in spec/recipe.py whenever a name or its meaning changes.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ..spec.tally import Tally

State = dict[str, Any]
"""A tree of named tensors. An empty branch does not survive in a file.

Nothing changes these tensors in place, so a state stays valid while its generation goes on.
"""


def to_host(state: State) -> dict[str, Tensor]:
    """Queue a copy of each tensor to the host. Synchronize the device before reading them."""
    return {name: tensor.to("cpu", non_blocking=True) for name, tensor in _flatten(state)}


def write(file: BinaryIO, on_host: Mapping[str, Tensor]) -> None:
    """Write a state as an `.npz` file. NumPy lets other threads run meanwhile, so the steps go
    on."""
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in on_host.items()}
    np.savez(file, **arrays)


def read(path: Path, device: torch.device) -> State:
    """Read a file that `write` made, onto the device."""
    state: State = {}
    with np.load(path, allow_pickle=False) as arrays:
        for name, array in arrays.items():
            *parents, leaf = name.split("/")
            node = state
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = torch.tensor(array, device=device)
    return state


def tally_to_tensor(tally: Tally) -> Tensor:
    return torch.tensor(tally, dtype=torch.float64)


def tally_from_tensor(saved: Tensor) -> Tally:
    work, approximated, error, fallbacks = saved.tolist()
    return Tally(work, approximated, error, int(fallbacks))


def _flatten(state: State, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in state.items():
        if isinstance(value, Tensor):
            yield prefix + name, value
        else:
            yield from _flatten(value, f"{prefix}{name}/")
