"""Keeps checked rows in a temporary database, so that memory does not grow with a manifest."""

import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json, to_json

from ...spec.batch import seed_from
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.upload import inputs_of, with_inputs
from .attachments import is_upload, with_stand_ins
from .pilot import spread
from .rows import Row

# A shape of request includes its files. When the server refuses one of those or the shape, all rows
# that have it become bad.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -40000;
    CREATE TABLE rows (place, problem, id UNIQUE, outputs, shape, request, sources);
    CREATE TABLE pilot (position INTEGER PRIMARY KEY);
    CREATE TABLE repeats (id PRIMARY KEY, times);
    CREATE TABLE files (file, shape, UNIQUE (file, shape));
    CREATE TABLE uploads (file PRIMARY KEY, upload);
    CREATE TABLE refusals (shape PRIMARY KEY, problem);
    CREATE VIEW judged AS
        SELECT rows.rowid AS position, place, id, outputs, shape, request, sources,
            coalesce(rows.problem, refusals.problem) AS problem
        FROM rows LEFT JOIN refusals USING (shape);
    CREATE VIEW good AS SELECT * FROM judged WHERE problem IS NULL;
"""
_ONLY_THE_PILOT = """
    DROP VIEW good;
    CREATE VIEW good AS SELECT * FROM judged JOIN pilot USING (position) WHERE problem IS NULL;
"""


class Spool:
    def __init__(self) -> None:
        # With no name, the database goes to disk once it outgrows its cache, and leaves no file.
        self._db = sqlite3.connect("", check_same_thread=False)  # AsyncClient reads in a thread.
        self._db.executescript(_SCHEMA)

    def add(self, place: str, row: Row) -> None:
        """Equal rows without an id get the suffixes -2, -3 and so on."""
        insert = "INSERT OR IGNORE INTO rows VALUES (?, NULL, ?, ?, ?, ?, ?)"
        rest = row.outputs, row.shape, to_json(row.request), to_json(row.sources)
        for file in inputs_of(row.request).values():
            if not is_upload(file):
                self._db.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", (file, row.shape))
        name = row.id
        while not self._db.execute(insert, (_storable(place), name, *rest)).rowcount:
            if not row.derived:
                earlier = self._one("SELECT place FROM rows WHERE id = ?", name)
                raise InvalidRequest(f"id: {brief(name)} is also that of {earlier}; change one")
            again = "INSERT INTO repeats VALUES (?, 2) ON CONFLICT DO UPDATE SET times = times + 1"
            name = f"{row.id}-{self._one(f'{again} RETURNING times', row.id)}"

    def add_bad(self, place: str, problem: str) -> None:
        insert = "INSERT INTO rows (place, problem) VALUES (?, ?)"
        self._db.execute(insert, (_storable(place), _storable(problem)))

    def keep_sample(self, count: int) -> None:
        """From now on, only a spread of this many of the good rows counts as good."""
        positions = array(
            "q", (each for (each,) in self._db.execute("SELECT position FROM good ORDER BY 1"))
        )

        def columns_of(position: int) -> Any:
            request = from_json(self._one("SELECT request FROM rows WHERE rowid = ?", position))
            return request.get("metadata") or {}

        chosen = [(position,) for position in spread(positions, count, columns_of)]
        self._db.executemany("INSERT INTO pilot VALUES (?)", chosen)
        self._db.executescript(_ONLY_THE_PILOT)

    def has(self, row_id: str, output_index: int) -> bool:
        """Whether the file asks for this clip, whether or not it is in the sample."""
        query = "SELECT count(*) FROM rows WHERE id = ? AND outputs > ?"
        return bool(self._one(query, row_id, output_index))

    def count_clips(self) -> int:
        return int(self._one("SELECT total(outputs) FROM good"))

    def count_bad(self) -> int:
        return int(self._one("SELECT count(problem) FROM judged"))

    def problems(self) -> Iterable[tuple[str, str]]:
        query = "SELECT place, problem FROM judged WHERE problem IS NOT NULL ORDER BY position"
        return self._db.execute(query)

    def clips(self) -> Iterator[dict[str, Any]]:
        """The good rows as the server takes them: one for each output, with consecutive seeds."""
        query = "SELECT id, outputs, request, sources FROM good ORDER BY position"
        for name, outputs, document, written in self._db.execute(query):
            request = self._as_uploaded(document)
            if sources := from_json(written):
                request["sources"] = sources
            seed = request["seed"] if "seed" in request else seed_from(name)
            for index in range(outputs):
                yield {"id": name, "output_index": index, **request, "seed": seed + index}

    def shapes(self) -> Iterator[tuple[str, dict[str, Any], str, int]]:
        """Each distinct shape, the request and id of its first row, and how many clips have it.

        The request leaves out an input that has yet to be uploaded, unless its mode needs one.
        """
        query = """
            SELECT shape, request, id, clips FROM (
                SELECT min(position) AS first, sum(outputs) AS clips
                FROM good GROUP BY shape
            ) JOIN rows ON rows.rowid = first
        """
        for shape, document, name, clips in self._db.execute(query):
            request = self._as_uploaded(document)
            needed = "action_mode" in request or "controls" in request
            if not (needed or is_upload(request.get("input") or "")):
                request.pop("input", None)
            yield shape, with_stand_ins(request), name, clips

    def files_to_upload(self) -> list[str]:
        query = "SELECT file FROM files WHERE shape IN (SELECT shape FROM good) ORDER BY rowid"
        return list(dict.fromkeys(file for (file,) in self._db.execute(query)))

    def note_upload(self, file: str, upload: str) -> None:
        self._db.execute("REPLACE INTO uploads VALUES (?, ?)", (file, upload))

    def note_bad_file(self, file: str, problem: str) -> None:
        query = "REPLACE INTO refusals SELECT shape, ? FROM files WHERE file = ?"
        self._db.execute(query, (problem, file))

    def note_refusal(self, shape: str, problem: str) -> None:
        self._db.execute("REPLACE INTO refusals VALUES (?, ?)", (shape, problem))

    def close(self) -> None:
        self._db.close()

    def _as_uploaded(self, document: bytes) -> dict[str, Any]:
        """The request, with the id of each file that has been uploaded in place of its path."""
        request, query = from_json(document), "SELECT max(upload) FROM uploads WHERE file = ?"
        ids = {name: self._one(query, file) or file for name, file in inputs_of(request).items()}
        return with_inputs(request, ids)

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchall()[0][0]


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
