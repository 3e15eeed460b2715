"""A temporary database and some threads, with which an export works in bounded memory."""

import itertools
import pickle
import sqlite3
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ..session import stop_if_cancelled

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 8
_PAGE_SIZE = 256


class Scratch:
    """An SQLite database and a pool of threads, which may use the database too."""

    def __init__(self) -> None:
        # With no name, the database goes to disk once it outgrows its cache, and leaves no file.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript("PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000")
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS)

    def create(self, schema: str) -> None:
        self._db.executescript(schema)

    def all(self, query: str, *values: object) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def run(self, statement: str, *values: object) -> None:
        self.all(statement, *values)

    def value(self, query: str, *values: object) -> Any:
        """Return the first column of the first row, or None."""
        rows = self.all(f"{query} LIMIT 1", *values)
        return rows[0][0] if rows else None

    def text(self, query: str, *values: object) -> str | None:
        """Return the first column of the first row, which is text, or None."""
        found: str | None = self.value(query, *values)
        return found

    def exists(self, query: str, *values: object) -> bool:
        return self.value(query, *values) is not None

    def pages(self, table: str, key: str, *columns: str) -> Iterator[Any]:
        """Yield all rows in the order of a unique `key`. The table may be changed meanwhile."""
        select = f"SELECT {', '.join((key, *columns))} FROM {table}"
        order = f"ORDER BY {key} LIMIT {_PAGE_SIZE}"
        rows = self.all(f"{select} {order}")
        while rows:
            yield from rows
            rows = self.all(f"{select} WHERE {key} > ? {order}", rows[-1][0])

    def map(self, work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Apply `work` to the items in the threads, without holding all items in memory."""
        items = iter(items)
        while page := list(itertools.islice(items, _PAGE_SIZE)):
            stop_if_cancelled()
            yield from self._threads.map(work, page)

    def for_each(self, work: Callable[[T], object], items: Iterable[T]) -> None:
        for _ in self.map(work, items):
            pass

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._db.close()


def pack(value: object) -> bytes:
    """Return a value in a form that is small and quick to read, for the temporary database."""
    return zlib.compress(pickle.dumps(value), 1)


def unpack(kind: type[T], packed: bytes) -> T:
    value = pickle.loads(zlib.decompress(packed))
    assert isinstance(value, kind)
    return value
