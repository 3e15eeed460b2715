"""Reads every byte of a checkpoint, to find the damage that loading it would not notice."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open

from ..engine.checkpoint.loading import require_weights
from ..engine.checkpoint.source import weight_files
from ..engine.text.tokenizer import open_tokenizer
from ..spec.card import ModelCard
from ..spec.memory import gib
from .findings import Fault

_MAX_NAMED = 5


def check_files(card: ModelCard, folder: Path) -> str:
    """Return a sentence about a sound checkpoint, or raise `Fault` with its damage."""
    require_weights(card, folder)
    open_tokenizer(folder, card.architecture.transformer.vocab_size)
    files = [path for path in weight_files(card, folder) if path.suffix == ".safetensors"]
    with ThreadPoolExecutor(8) as threads:
        problems = [problem for found in threads.map(_damage, files) for problem in found]
    if problems:
        named = problems[:_MAX_NAMED]
        if len(problems) > _MAX_NAMED:
            named.append(f"and {len(problems) - _MAX_NAMED} more")
        raise Fault("; ".join(named))
    size = gib(sum(path.stat().st_size for path in files))
    hashed = ", and match the hub's checksums" if all(map(_hub_checksum, files)) else ""
    return f"{len(files)} files of {size} in all have every tensor, with finite values{hashed}"


def _damage(path: Path) -> list[str]:
    place = f"{path.parent.name}/{path.name}"
    if expected := _hub_checksum(path):
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                return [f"{place} does not match the hub's checksum (it is {path.resolve()})"]
    with safe_open(path, framework="pt") as tensors:
        flaws = {name: _flaw(name, tensors.get_tensor(name)) for name in tensors.keys()}  # noqa: SIM118
    return [f"{name} in {place} {flaw}" for name, flaw in flaws.items() if flaw]


def _flaw(name: str, tensor: torch.Tensor) -> str | None:
    if not (tensor.is_floating_point() and tensor.numel()):
        return None
    low, high = (tensor.bfloat16() if tensor.itemsize == 1 else tensor).aminmax()
    if not (low.isfinite() and high.isfinite()):
        return "holds NaN or infinity"
    # An interrupted copy leaves zeros. Other tensors may be zero in a sound checkpoint.
    is_projection = "layers." in name and ".lora_" not in name and tensor.ndim == 2
    return "is all zeros" if is_projection and low == high == 0 else None


def _hub_checksum(path: Path) -> str | None:
    """Return the SHA-256 of a file in the hub's cache, which links to a blob of that name."""
    target = path.readlink().as_posix() if path.is_symlink() else ""
    blob = re.fullmatch(r"(?:\.\./)+blobs/([0-9a-f]{64})", target)
    return blob[1] if blob else None
