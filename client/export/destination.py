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
"""Files wait in this folder of the export until they are moved to their place."""
REMOVED = ".reelq-removed"
"""Keeps the files that have left the dataset, and that the server cannot give back."""
LOCK = ".reelq-export.lock"


class Destination(ABC):
    """Its methods may be called from several threads, and only while it is `locked`."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keep other exports out, and turn failures into errors that name the destination."""

    @abstractmethod
    def local(self, staged: str) -> Path:
        """Where to write a file of the staging folder, which may not outlive this process."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The files and folders that lie directly in a folder, sorted."""

    @abstractmethod
    def digest(self, name: str) -> str | None:
        """The file's SHA-256, or None if there is no such file."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """Raises FileNotFoundError if there is no such file."""

    @abstractmethod
    def move(self, name: str, to: str) -> None:
        """Readers see the old file at `to` until the new one is complete.

        The result outlives this process, even if `to` is in the staging folder.
        """

    @abstractmethod
    def copy(self, name: str, to: str) -> None:
        """As `move`, but the file keeps its first name too."""

    @abstractmethod
    def delete(self, name: str) -> None: ...

    def lines(self, name: str) -> Iterator[bytes]:
        with suppress(FileNotFoundError), self.open(name) as file:
            yield from file

    def write(self, name: str, content: bytes) -> None:
        self.local(draft := new_draft()).write_bytes(content)
        self.move(draft, name)


class Folder(Destination):
    def __init__(self, path: Path) -> None:
        self._path = path
        self._vacated = {PurePosixPath(STAGING)}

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
        (target := self._path / to).parent.mkdir(parents=True, exist_ok=True)
        try:
            (self._path / name).replace(target)
        except OSError:  # A folder of the export may be a link to another disk.
            shutil.move(self._path / name, target)
        self._vacated.update(PurePosixPath(name).parents[:-1])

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
        self._vacated.update(PurePosixPath(name).parents[:-1])

    def _remove_empty_folders(self) -> None:
        for folder in sorted(self._vacated, reverse=True):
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
        if name not in self._files:
            self._drafts[name] = new_draft()
            path = self._destination.local(self._drafts[name])
            self._closing.callback(path.unlink, missing_ok=True)
            self._files[name] = self._closing.enter_context(path.open("wb"))
        return self._files[name]

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def digest(self, name: str) -> str:
        """The SHA-256 of what has been written to a list."""
        self._files[name].flush()
        return str(sha256_of(self._destination.local(self._drafts[name])))

    def close_first(self, close: Callable[[], None]) -> None:
        """For something that writes to one of the files when it is closed."""
        self._closing.callback(close)

    def publish(self) -> None:
        for file in self._files.values():
            file.close()
        for name, draft in self._drafts.items():
            self._destination.move(draft, name)

    def close(self) -> None:
        self._closing.close()


def new_draft() -> str:
    """A name under which to write a file until it is complete."""
    return f"{STAGING}/{secrets.token_hex(8)}.part"


def sha256_of(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return None
