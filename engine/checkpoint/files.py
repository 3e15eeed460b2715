"""Reads a checkpoint's configs, and the tables of contents of its safetensors files."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ...spec.errors import CannotServe

WIDE_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
"""The dtypes of weights that are not quantized, with PyTorch's names for them."""
_MOST_NAMED = 10


class StoredTensor(NamedTuple):
    """A tensor's place in a file. Reading it this way needs no torch, and works for any dtype."""

    name: str
    dtype: str
    shape: list[int]
    path: Path
    offset: int
    size: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            return os.pread(file.fileno(), self.size, self.offset)


def open_safetensors(path: Path, framework: str) -> Any:
    try:
        return safe_open(path, framework=framework)
    except (OSError, SafetensorError) as error:
        raise CannotServe(f"{path} cannot be read ({error}); download it again") from None


def stored_tensors(path: Path) -> list[StoredTensor]:
    """List the tensors of a safetensors file, from its header alone."""
    names = open_safetensors(path, "numpy").keys()  # Opening has checked the header.
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
        data_start = file.tell()
    found = []
    for name in names:
        entry = header[name]
        start, end = entry["data_offsets"]
        offset, size = data_start + start, end - start
        found.append(StoredTensor(name, entry["dtype"], entry["shape"], path, offset, size))
    return found


def shards(folder: Path, stem: str) -> list[Path]:
    """Return the files that hold one model's tensors."""
    index = folder / f"{stem}.safetensors.index.json"
    if index.exists():
        names = read_json(index).get("weight_map", {}).values()
        return [folder / name for name in sorted(set(names))]
    return sorted(folder.glob(f"{stem}-*.safetensors")) or [folder / f"{stem}.safetensors"]


def is_folder(name: str) -> bool:
    with suppress(OSError):
        return bool(name) and Path(name).is_dir()
    return False


def read_json(path: Path) -> dict[str, Any]:
    """Read a checkpoint's JSON object, or raise `CannotServe` with the cause."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CannotServe(
            f"{path} is missing: this is not a Cosmos 3 checkpoint in diffusers' layout"
        ) from None
    except (OSError, ValueError) as error:
        raise CannotServe(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise CannotServe(f"{path} does not hold a JSON object")
    return value


def optional_json(path: Path) -> dict[str, Any]:
    """Read a checkpoint's JSON object, or return an empty one if the file is missing."""
    return read_json(path) if path.exists() else {}


def refuse_any(what: str, problems: Iterable[str]) -> None:
    """Raise `CannotServe` with the first few problems, if there are any."""
    if found := list(problems):
        more = f"; and {len(found) - _MOST_NAMED} more" if len(found) > _MOST_NAMED else ""
        raise CannotServe(f"{what}: {'; '.join(found[:_MOST_NAMED])}{more}")
