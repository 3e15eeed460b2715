"""What an export has and wants for each row, kept in a temporary database to bound its memory."""

import pickle
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .samples import Sample

Removal = Literal["removed", "rejected", "pruned", "not_best"]

_SCHEMA = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE slots (number INTEGER PRIMARY KEY, id, output_index, score, slot);
    CREATE TABLE names (name PRIMARY KEY, clip);
"""
_BEYOND_THE_BEST = """
    SELECT number, score IS NULL FROM (
        SELECT number, score, row_number() OVER (
            PARTITION BY id ORDER BY score IS NULL, score DESC, output_index
        ) AS rank FROM slots WHERE id IS NOT NULL
    ) WHERE rank > ? ORDER BY number
"""


@dataclass
class Slot:
    number: int
    had: Sample | None = None
    """What an earlier export wrote."""
    wanted: Sample | None = None
    """The row's clip on the server, if it belongs in the dataset."""
    removal: Removal | None = None
    """Why `had` must leave, if it must. This names a list of `Exported`."""
    job_is_gone: bool = False

    @property
    def kept(self) -> Sample | None:
        return None if self.removal else self.had

    @property
    def sample(self) -> Sample | None:
        """What the dataset will have, unless a download fails."""
        return self.wanted or self.kept


class Slots:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # SQLite deletes this file when it is closed.
        self._db.executescript(_SCHEMA)

    def __getitem__(self, number: int) -> Slot:
        found = self._db.execute("SELECT slot FROM slots WHERE number = ?", (number,)).fetchone()
        return pickle.loads(zlib.decompress(found[0])) if found else Slot(number)

    def __iter__(self) -> Iterator[Slot]:
        """In the order of the rows. A slot may be saved on the way."""
        number, query = -1, "SELECT min(number) FROM slots WHERE number > ?"
        while (number := self._db.execute(query, (number,)).fetchone()[0]) is not None:
            yield self[number]

    def save(self, slot: Slot) -> None:
        record = slot.sample.record if slot.sample else {}
        ranked = (record.get(name) for name in ("id", "output_index", "score"))
        values = slot.number, *ranked, zlib.compress(pickle.dumps(slot), 1)
        self._db.execute("INSERT OR REPLACE INTO slots VALUES (?, ?, ?, ?, ?)", values)

    def count(self) -> tuple[int, int]:
        """How many slots have a sample, and how many of those have a score."""
        samples, scores = self._db.execute("SELECT count(id), count(score) FROM slots").fetchone()
        return samples, scores

    def beyond_the_best(self, count: int) -> list[tuple[int, bool]]:
        """The slots that rank lower among their row's outputs, and whether each lacks a score."""
        return self._db.execute(_BEYOND_THE_BEST, (count,)).fetchall()

    def reserve(self, name: str, clip: str) -> str:
        """Give a name to a clip unless one has it, and return the one that has it now."""
        self._db.execute("INSERT OR IGNORE INTO names VALUES (?, ?)", (name, clip))
        return str(self._db.execute("SELECT clip FROM names WHERE name = ?", (name,)).fetchone()[0])

    def close(self) -> None:
        self._db.close()
