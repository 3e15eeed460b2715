"""Claims a folder for an export: it holds one batch, and one process writes it at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Literal, get_args

from filelock import FileLock, Timeout
from pydantic import BaseModel, ValidationError

from ...spec.batch import Batch
from ...spec.errors import InvalidRequest
from ..parquet import import_pyarrow
from .files import replacing

Format = Literal["videofolder", "webdataset", "lerobot"]

# A shard of this many clips is about a gigabyte at 720p.
DEFAULT_SHARD_SIZE = 200
_WRITTEN = ("clips", "metadata.jsonl", "left_out.csv", "SHA256SUMS", "train-*.tar")
_WRITTEN_FOR_LEROBOT = ("meta", "data", "videos")


class _Marker(BaseModel):
    batch: str
    created_at: datetime
    format: Format
    shard_size: int


def local_folder(destination: str | os.PathLike[str]) -> Path:
    """Refuses a URL, also one whose `//` a `Path` has reduced to `/`. `C:/` is a drive."""
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text := os.fspath(destination)):
        raise InvalidRequest(
            f"{text} is a URL, and an export goes into a local folder; export into one, and copy "
            "that there"
        )
    return Path(destination)


@contextmanager
def claim(folder: Path, batch: Batch, format: Format, shard_size: int | None) -> Iterator[int]:
    """Lock the folder, and yield the shard size that its first export chose."""
    if format not in get_args(Format):
        raise InvalidRequest(f"format: {format!r} is not one of {', '.join(get_args(Format))}")
    if shard_size is not None and (format != "webdataset" or shard_size < 1):
        raise InvalidRequest("shard_size: is a number of rows, and only for a webdataset")
    if format == "lerobot":
        import_pyarrow()  # Fail before the folder is marked as one of that format.
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".reelq-export.lock").acquire(timeout=0)
    except Timeout:
        raise InvalidRequest(f"Another export is writing to {folder}; wait for it") from None
    with lock:
        size = shard_size or DEFAULT_SHARD_SIZE
        new = _Marker(batch=batch.name, created_at=batch.created_at, format=format, shard_size=size)
        old = _read_or_write(folder, new)
        if (old.batch, old.created_at, old.format) != (new.batch, new.created_at, new.format):
            raise InvalidRequest(
                f"{folder} holds batch {old.batch} of {old.created_at:%Y-%m-%d %H:%M} as a "
                f"{old.format}; export into another folder"
            )
        if shard_size not in (None, old.shard_size):
            raise InvalidRequest(f"{folder} has shards of {old.shard_size} rows; keep that size")
        yield old.shard_size


def _read_or_write(folder: Path, new: _Marker) -> _Marker:
    path = folder / ".reelq-export.json"
    try:
        return _Marker.model_validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        pass
    names = _WRITTEN + (_WRITTEN_FOR_LEROBOT if new.format == "lerobot" else ())
    if found := next((file for name in names for file in folder.glob(name)), None):
        raise InvalidRequest(f"{found} would be overwritten; export into another folder")
    with replacing(path) as file:
        file.write(new.model_dump_json().encode())
    return new
