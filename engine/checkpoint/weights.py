"""Reads a checkpoint's tensors from safetensors files, or makes them up for a `random:` model."""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...spec.errors import CannotServe
from .source import read_json

_STEM = "diffusion_pytorch_model"


@dataclass(frozen=True)
class TensorSlice:
    """A checkpoint tensor, or the part of it that one rank holds."""

    name: str
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    part: tuple[slice, ...] = (slice(None),)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def require(self, slices: Iterable[TensorSlice]) -> None:
        """Raise `CannotServe` if a tensor is missing or has the wrong shape. Reads no data."""

    def read(self, wanted: TensorSlice, device: torch.device) -> Tensor:
        """The slice in its stored dtype, either on `device` or in host memory."""


def open_weights(folder: Path | None, component: str) -> Weights:
    return RandomWeights() if folder is None else FileWeights(folder / component)


class FileWeights:
    """One component's files. They are memory-mapped, so only the slices asked for are read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        index = folder / f"{_STEM}.safetensors.index.json"
        if index.exists():
            names = read_json(index).get("weight_map", {}).values()
            files = [folder / name for name in sorted(set(names))]
        else:
            files = sorted(folder.glob(f"{_STEM}-*.safetensors")) or [
                folder / f"{_STEM}.safetensors"
            ]
        self._tensors: dict[str, Any] = {}
        for path in files:
            try:
                file = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise CannotServe(f"{path} cannot be read ({error}); download it again") from None
            for name in file.keys():  # noqa: SIM118 - not a dict
                self._tensors[name.removeprefix("model.")] = file.get_slice(name)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def require(self, slices: Iterable[TensorSlice]) -> None:
        problems = []
        for wanted in slices:
            if (stored := self._tensors.get(wanted.name)) is None:
                problems.append(f"{wanted.name} is missing")
            elif (shape := stored.get_shape()) != list(wanted.shape):
                problems.append(f"{wanted.name} has shape {shape}, not {list(wanted.shape)}")
            elif stored.get_dtype() not in ("BF16", "F16", "F32"):
                problems.append(f"{wanted.name} is {stored.get_dtype()}, not BF16, F16 or F32")
        if problems:
            more = f"; and {len(problems) - 10} more" if len(problems) > 10 else ""
            raise CannotServe(
                f"The weights in {self._folder} do not match their config: "
                f"{'; '.join(problems[:10])}{more}"
            )

    def read(self, wanted: TensorSlice, device: torch.device) -> Tensor:
        tensor: Tensor = self._tensors[wanted.name][wanted.part]
        return tensor


class RandomWeights:
    """Draws any tensor on the device. The seed is its name, so every rank draws the same values."""

    def __contains__(self, name: str) -> bool:
        return True

    def require(self, slices: Iterable[TensorSlice]) -> None:
        pass

    def read(self, wanted: TensorSlice, device: torch.device) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(wanted.name.encode()))
        noise = torch.randn(wanted.shape, generator=generator, device=device)[wanted.part]
        fan_in = math.prod(wanted.shape[1:])
        if wanted.name.endswith(("bias", "bias.weight")):
            return noise.mul_(0.02)
        if wanted.name.endswith("fc.weight"):  # Each row is one domain's whole matrix.
            return noise.mul_(fan_in**-0.25)
        if wanted.name.endswith("weight_g"):  # Larger gains would clip the sound's waveform.
            return noise.mul_(0.05).add_(0.5)
        if fan_in == 1:  # This is a norm's gain.
            return noise.mul_(0.1).add_(1)
        return noise if wanted.name.startswith("embed_tokens") else noise.mul_(fan_in**-0.5)
