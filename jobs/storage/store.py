"""Keeps clips in an S3 bucket or a folder. Both raise `StoreUnavailable` or `StoreBroken`."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import unquote, urlsplit

from ..errors import StoreBroken, StoreUnavailable
from ..settings import Settings
from .s3 import S3Store

_PERMANENT = {errno.EACCES, errno.EPERM, errno.EFBIG, errno.EISDIR, errno.ENOTDIR}
_COPY_BYTES = 1 << 20


def attempt_prefix(job_id: str, attempt: int) -> str:
    """Return the start of the keys of an attempt's files, which no other attempt shares."""
    return f"jobs/{job_id[-2:]}/{job_id}-{attempt}."


def states_prefix(job_id: str) -> str:
    """Return the start of the keys of a job's saved states, which outlive their attempts."""
    return f"jobs/{job_id[-2:]}/{job_id}-state."


class FolderStore:
    """A store in a folder, which may be on a shared mount."""

    call_seconds = 0
    """A folder has no timeouts of its own, so a call to a lost mount may hang for ever."""

    def __init__(self, root: Path) -> None:
        self._root = root.expanduser().resolve()
        self.location = str(self._root)

    def path(self, key: str) -> Path:
        return self._root / key

    def create(self) -> None:
        with self._translating_errors():
            self._root.mkdir(parents=True, exist_ok=True)

    def put(self, key: str, source: BinaryIO, content_type: str) -> None:
        """Store a file. It is on disk when this returns, and is never visible in part."""
        target = self.path(key)
        partial = target.with_name(f"{target.name}.{os.getpid()}.part")
        with self._translating_errors():
            # A missing root may be a lost mount: a new one would hold clips that nobody sees.
            for folder in reversed(Path(key).parents[:-1]):
                (self._root / folder).mkdir(exist_ok=True)
            try:
                with partial.open("wb") as file:
                    shutil.copyfileobj(source, file, _COPY_BYTES)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
            descriptor = os.open(target.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def get(self, key: str, target: BinaryIO) -> bool:
        """Copy an object into a file. Returns False if there is none."""
        with self._translating_errors():
            self._root.stat()  # A lost mount is an outage, and no proof that the object is gone.
            if not self.path(key).is_file():
                return False
        target.writelines(self._read(key))  # A target on a full disk is not the store's fault.
        return True

    def exists(self, key: str) -> bool:
        with self._translating_errors():
            return self.path(key).is_file()

    def delete_prefix(self, prefix: str) -> None:
        start = self.path(prefix)
        # `glob` is avoided, since it would cache a compiled pattern for every prefix.
        with self._translating_errors(), suppress(FileNotFoundError):
            for path in start.parent.iterdir():
                if path.name.startswith(start.name):
                    path.unlink(missing_ok=True)

    def _read(self, key: str) -> Iterator[bytes]:
        with self._translating_errors(), self.path(key).open("rb") as file:
            while chunk := file.read(_COPY_BYTES):
                yield chunk

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            kind = StoreBroken if error.errno in _PERMANENT else StoreUnavailable
            raise kind(f"The storage folder {self.location} fails: {error}") from error


Store = FolderStore | S3Store


def open_store(settings: Settings) -> Store:
    """Open the store that the settings name, or else `clips` in the data folder."""
    url = settings.storage_url
    if url is None:
        return FolderStore(settings.data_dir / "clips")
    if url.startswith("s3://"):
        return S3Store(url, settings.storage_public_url)
    if url.startswith("file://"):
        return FolderStore(Path(unquote(urlsplit(url).path)))
    return FolderStore(Path(url))
