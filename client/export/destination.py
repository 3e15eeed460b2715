"""Where an export goes. Files are named by their path in the export, with forward slashes."""

import hashlib
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from filelock import FileLock, Timeout

from ...spec.errors import InvalidRequest, ReelqError

STAGING = ".reelq-staging"
"""The folder of the export in which files wait until they are moved to their place."""
REMOVED = ".reelq-removed"
"""The folder for files that have left the dataset, and that the server cannot give back."""
LOCK = ".reelq-export.lock"


class Destination(ABC):
    """A folder or a bucket. Threads may share it, and may use it only while it is `locked`."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keep other exports out, and turn failures into errors that name the destination."""

    @abstractmethod
    def local(self, staged: str) -> Path:
        """Return where to write a file of the staging folder. It may not outlive this process."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """Return the files and folders that lie directly in a folder, sorted."""

    @abstractmethod
    def digest(self, name: str) -> str | None:
        """Return the file's SHA-256, or None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Open a file for reading, or raise FileNotFoundError."""

    @abstractmethod
    def move(self, name: str, to: str) -> None:
        """Rename a file. Readers see the old file at `to` until the new one is complete.

        The result outlives this process, even if `to` is in the staging folder.
        """

    @abstractmethod
    def copy(self, name: str, to: str) -> None:
        """Copy a file, with the same guarantees as `move`."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def lines(self, name: str) -> Iterator[bytes]:
        """Yield a file's lines, or nothing if there is no such file."""
        with suppress(FileNotFoundError), self.open(name) as file:
            yield from file

    def read(self, name: str) -> bytes:
        """Return a small file's content, which is empty if there is no such file."""
        return b"".join(self.lines(name))

    def write(self, name: str, content: bytes) -> None:
        """Create or replace a file in one step."""
        draft = new_draft()
        self.local(draft).write_bytes(content)
        self.move(draft, name)


class Folder(Destination):
    """A folder on a local or mounted disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._maybe_empty = {PurePosixPath(STAGING)}

    def __str__(self) -> str:
        return str(self._path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            with FileLock(self._path / LOCK).acquire(timeout=0):
                (self._path / STAGING).mkdir(exist_ok=True)
                try:
                    yield
                finally:
                    self._remove_empty_folders()
        except Timeout:
            raise InvalidRequest(f"Another export is writing to {self}; wait for it") from None
        except OSError as error:
            raise ReelqError(f"Cannot write {error.filename or self}: {error.strerror}") from None

    def local(self, staged: str) -> Path:
        return self._path / staged

    def names(self, folder: str = "") -> list[str]:
        found = (self._path / folder).glob("*")
        return sorted(path.relative_to(self._path).as_posix() for path in found)

    def digest(self, name: str) -> str | None:
        return sha256_of(self._path / name)

    def open(self, name: str) -> BinaryIO:
        return (self._path / name).open("rb")

    def move(self, name: str, to: str) -> None:
        target = self._path / to
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            (self._path / name).replace(target)
        except OSError:  # A folder of the export may be a link to another disk.
            shutil.move(self._path / name, target)
        self._maybe_empty.update(PurePosixPath(name).parents[:-1])

    def copy(self, name: str, to: str) -> None:
        draft = new_draft()
        try:
            os.link(self._path / name, self._path / draft)
        except OSError:  # Some file systems have no links.
            shutil.copyfile(self._path / name, self._path / draft)
        self.move(draft, to)
        self.delete(draft)  # Renaming does nothing if both names are links to one file.

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)
        self._maybe_empty.update(PurePosixPath(name).parents[:-1])

    def _remove_empty_folders(self) -> None:
        for folder in sorted(self._maybe_empty, reverse=True):
            with suppress(OSError):
                (self._path / folder).rmdir()


class Lists:
    """The files that describe the dataset. They replace the old ones only if all goes well."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._files: dict[str, BinaryIO] = {}
        self._drafts: dict[str, str] = {}
        self._closing = ExitStack()

    def __getitem__(self, name: str) -> BinaryIO:
        """Return the open draft of a list, which is created at its first use."""
        if name not in self._files:
            self._drafts[name] = new_draft()
            path = self._destination.local(self._drafts[name])
            self._closing.callback(path.unlink, missing_ok=True)
            self._files[name] = self._closing.enter_context(path.open("wb"))
        return self._files[name]

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def digest(self, name: str) -> str:
        """Return the SHA-256 of what has been written to a list."""
        self._files[name].flush()
        return str(sha256_of(self._destination.local(self._drafts[name])))

    def before_closing(self, close: Callable[[], None]) -> None:
        """Register a function that must run before the drafts are closed."""
        self._closing.callback(close)

    def publish(self) -> None:
        """Replace the old lists with the drafts."""
        for file in self._files.values():
            file.close()
        for name, draft in self._drafts.items():
            self._destination.move(draft, name)

    def close(self) -> None:
        self._closing.close()


def new_draft() -> str:
    """Return a name under which to write a file until it is complete."""
    return f"{STAGING}/{secrets.token_hex(8)}.part"


def sha256_of(path: Path) -> str | None:
    """Return a file's SHA-256, or None if there is no such file."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return None
