"""Reads a checkpoint's tensors from safetensors files, or makes them up for a `random:` model."""

import math
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ...spec.card import ModelCard
from ...spec.errors import CannotServe
from .adapter_files import Factors, read_adapter
from .files import WIDE_DTYPES, StoredTensor, open_safetensors, refuse_any, shards
from .framework import diffusers_name, export_files

_FP8 = "F8_E4M3"
# Generating video uses none of these tensors.
_HARMLESS = (
    r"lm_head\..*|norm\.weight",  # They make text.
    r"(visual|vision_encoder|projector)\..*",  # They let the reasoner see pictures.
    r".*\.(input_scale|weight_scale|(input|weight)_quantizer\._(amax|scale))",  # FP8 has scales.
    r".*\binv_freq|action_pos_embed\..*",  # The rotary positions are computed.
    r"(audio|action)_(proj_in\..*|proj_out\..*|modality_embed)",  # A config may turn these off.
    r"lidar_proj_(in|out)\..*",  # reelq makes no LiDAR.
)


@dataclass(frozen=True)
class TensorSlice:
    """A checkpoint tensor, or the part of it that one rank holds."""

    name: str
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    part: tuple[slice, ...] = (slice(None),)
    fp8: bool = False
    """Whether it is wanted in FP8, as it is stored, with its scale apart."""

    @property
    def layer(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def rows(self) -> int:
        return len(range(self.shape[0])[self.part[0]])


class Weights(Protocol):
    """The tensors of one component of a checkpoint, by name."""

    def __contains__(self, name: str) -> bool: ...

    def require(self, slices: Iterable[TensorSlice]) -> None:
        """Raise `CannotServe` if a tensor is missing or has the wrong shape. Reads no data."""

    def refuse_others(self, used: Collection[str], ignored: Collection[str]) -> None:
        """Raise `CannotServe` for a tensor that is neither used nor harmless nor `ignored`."""

    def read(self, wanted: TensorSlice, device: torch.device) -> Tensor:
        """Return the slice in any dtype, either on `device` or in host memory."""

    def scale_of(self, wanted: TensorSlice) -> float:
        """Return what the values of an FP8 weight are to be multiplied by."""


def open_transformer(card: ModelCard, folder: Path | None) -> Weights:
    """Open the transformer's weights. An export's come with its own adapter merged in."""
    if card.base:
        export = Path(card.name)
        merged = read_adapter(export, card.architecture)
        return FileWeights(export_files(export), diffusers_name, merged)
    return open_weights(folder, "transformer", diffusers_name)


def open_weights(
    folder: Path | None,
    component: str,
    rename: Callable[[str], str] = lambda name: name.removeprefix("model."),
) -> Weights:
    """Open the weights in one of the checkpoint's subfolders, or random ones without a `folder`."""
    if folder is None:
        return RandomWeights()
    return FileWeights(shards(folder / component, "diffusion_pytorch_model"), rename, {})


def read_factors(factors: Factors, wanted: TensorSlice) -> tuple[Tensor, Tensor]:
    """Return the two float32 matrices whose product an adapter adds to that slice of a weight."""

    def read(stored: StoredTensor) -> Tensor:
        dtype = getattr(torch, WIDE_DTYPES[stored.dtype])
        values = torch.frombuffer(bytearray(stored.read()), dtype=dtype).float()
        if not values.isfinite().all():
            raise CannotServe(f"{stored.name} in {stored.path} holds NaN or infinity")
        return values.view(stored.shape)

    rows = wanted.part[0]
    columns = wanted.part[1] if len(wanted.part) > 1 else slice(None)
    return read(factors.up)[rows] * factors.gain, read(factors.down)[:, columns]


class FileWeights:
    """One component's files. They are memory-mapped, so only the slices asked for are read."""

    def __init__(
        self, files: list[Path], rename: Callable[[str], str], merged: Mapping[str, Factors]
    ) -> None:
        """Open the files. `merged` is an adapter that is part of the model, and is added on
        reading."""
        self._folder, self._merged = files[0].parent, merged
        self._tensors: dict[str, Any] = {}
        for path in files:
            file = open_safetensors(path, "pt")
            for name in file.keys():  # noqa: SIM118 - not a dict
                self._tensors[rename(name)] = file.get_slice(name)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def require(self, slices: Iterable[TensorSlice]) -> None:
        problems = (problem for wanted in slices for problem in self._problems(wanted))
        refuse_any(f"The weights in {self._folder} do not match their config", problems)

    def refuse_others(self, used: Collection[str], ignored: Collection[str]) -> None:
        merged = {
            diffusers_name(half.name)
            for up, down, _ in self._merged.values()
            for half in (up, down)
        }
        unknown = [
            name
            for name in sorted(self._tensors.keys() - {*used, *merged})
            if not any(re.fullmatch(pattern, name) for pattern in _HARMLESS)
            if not any(fnmatchcase(name, pattern) for pattern in ignored)
        ]
        refuse_any(
            f"reelq would not use these tensors in {self._folder}; if they are harmless, list them "
            "under ignore in reelq.json",
            unknown,
        )

    def read(self, wanted: TensorSlice, device: torch.device) -> Tensor:
        stored = self._tensors[wanted.name]
        tensor: Tensor = stored[wanted.part]
        if stored.get_dtype() == _FP8 and not wanted.fp8:
            return tensor.float() * self.scale_of(wanted)
        if factors := self._merged.get(wanted.layer):
            up, down = read_factors(factors, wanted)
            return torch.addmm(tensor.to(device).float(), up.to(device), down.to(device))
        return tensor

    def scale_of(self, wanted: TensorSlice) -> float:
        return float(self._tensors[f"{wanted.layer}.weight_scale"][...])

    def _problems(self, wanted: TensorSlice) -> Iterator[str]:
        dtypes = [_FP8] if wanted.fp8 else list(WIDE_DTYPES)
        stored = self._tensors.get(wanted.name)
        if stored is None:
            yield f"{wanted.name} is missing"
        elif stored.get_shape() != list(wanted.shape):
            yield f"{wanted.name} has shape {stored.get_shape()}, not {list(wanted.shape)}"
        elif stored.get_dtype() not in dtypes:
            yield f"{wanted.name} is {stored.get_dtype()}, not {' or '.join(dtypes)}"
        elif wanted.fp8:
            scale = self._tensors.get(f"{wanted.layer}.weight_scale")
            if scale is None or math.prod(scale.get_shape()) != 1:
                yield f"{wanted.layer}.weight_scale is missing, or is not one number"
            if f"{wanted.layer}.pre_quant_scale" in self:
                yield f"{wanted.layer}.pre_quant_scale is for SmoothQuant, which reelq does not run"


class RandomWeights:
    """Draws any tensor on the device. The seed is its name, so every rank draws the same values."""

    def __contains__(self, name: str) -> bool:
        return True

    def require(self, slices: Iterable[TensorSlice]) -> None:
        pass

    def refuse_others(self, used: Collection[str], ignored: Collection[str]) -> None:
        pass

    def read(self, wanted: TensorSlice, device: torch.device) -> Tensor:
        values = self._draw(wanted, device)
        if wanted.fp8:
            return values.div_(self.scale_of(wanted)).clamp_(-448, 448).to(torch.float8_e4m3fn)
        return values

    def scale_of(self, wanted: TensorSlice) -> float:
        """Return the scale at which the largest FP8 value, 448, is six standard deviations."""
        return 6 / math.sqrt(wanted.shape[1]) / 448

    def _draw(self, wanted: TensorSlice, device: torch.device) -> Tensor:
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
        return (
            noise
            if wanted.name.startswith(("embed_tokens", "rig_view_embed"))
            else noise.mul_(fan_in**-0.5)
        )
