"""Keeps room free on the disk of an SQLite database, because deleting a job is a write too."""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ..errors import DatabaseFull

T = TypeVar("T")

RESERVE_BYTES = 16 << 20
_LARGEST_SHARE_OF_DISK = 1 / 8
_CHUNK_BYTES = 256 << 10


class Reserve:
    """A file of filler beside the database. With Postgres there is none, and this does nothing."""

    def __init__(self, database: Path | None, empty_the_log: Callable[[], None]) -> None:
        self._file = Path(f"{database}-reserve") if database else None
        self._empty_the_log = empty_the_log
        self._lock = threading.RLock()

    def lend_to(self, deletion: Callable[[], T]) -> T:
        """Call `deletion`, and again with the reserved room if the disk is full.

        The room is taken back at once, or new jobs and clips would use it up.
        """
        try:
            return deletion()
        except DatabaseFull:
            if self._file is None:
                raise
        with self._lock:
            self.release()
            try:
                result = deletion()
                self._empty_the_log()
                return result
            finally:
                self.fill()

    def fill(self) -> None:
        """Bring the file up to its size, as far as the disk allows."""
        if self._file is None:
            return
        with self._lock, suppress(OSError), self._file.open("ab", buffering=0) as file:
            disk_bytes = shutil.disk_usage(self._file).total
            size = min(RESERVE_BYTES, disk_bytes * _LARGEST_SHARE_OF_DISK)
            while file.tell() < size:
                file.write(os.urandom(_CHUNK_BYTES))  # A file system may compress zeros away.

    def release(self) -> None:
        """Empty the file, which frees its room."""
        if self._file:
            with suppress(OSError):
                os.truncate(self._file, 0)
