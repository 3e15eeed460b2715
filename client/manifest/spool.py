"""Keeps checked rows in a temporary database, so that memory does not grow with a manifest."""

import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json, to_json

from ...spec.batch import seed_from
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from .attachments import is_upload, stand_in
from .pilot import spread
from .rows import Row

# When the server refuses an input file or a shape of request, all rows that have it become bad.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -40000;
    CREATE TABLE rows (place, problem, id UNIQUE, outputs, shape, input, request, source);
    CREATE TABLE pilot (position INTEGER PRIMARY KEY);
    CREATE TABLE repeats (id PRIMARY KEY, times);
    CREATE TABLE uploads (input PRIMARY KEY, upload);
    CREATE TABLE refusals (subject PRIMARY KEY, problem);
    CREATE VIEW judged AS
        SELECT rows.rowid AS position, place, id, outputs, shape, input, upload, request, source,
            coalesce(rows.problem, of_file.problem, of_shape.problem) AS problem
        FROM rows
        LEFT JOIN uploads USING (input)
        LEFT JOIN refusals AS of_file ON of_file.subject = input
        LEFT JOIN refusals AS of_shape ON of_shape.subject = shape;
    CREATE VIEW good AS SELECT * FROM judged WHERE problem IS NULL;
"""
_ONLY_THE_PILOT = """
    DROP VIEW good;
    CREATE VIEW good AS SELECT * FROM judged JOIN pilot USING (position) WHERE problem IS NULL;
"""


class Spool:
    def __init__(self) -> None:
        # With no name, the database goes to disk once it outgrows its cache, and leaves no file.
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def add(self, place: str, row: Row) -> None:
        """Equal rows without an id get the suffixes -2, -3 and so on."""
        insert = "INSERT OR IGNORE INTO rows VALUES (?, NULL, ?, ?, ?, ?, ?, ?)"
        rest = row.outputs, row.shape, row.request.get("input"), to_json(row.request), row.source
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
        query = "SELECT id, outputs, upload, request, source FROM good ORDER BY position"
        for name, outputs, upload, document, source in self._db.execute(query):
            request = from_json(document)
            if upload:
                request["input"] = upload
            if source:
                request["sources"] = {"input": source}
            seed = request["seed"] if "seed" in request else seed_from(name)
            for index in range(outputs):
                yield {"id": name, "output_index": index, **request, "seed": seed + index}

    def shapes(self) -> Iterator[tuple[str, dict[str, Any], str, int]]:
        """Each distinct shape, the request and id of its first row, and how many clips have it.

        The request leaves out an input that has yet to be uploaded, unless its mode needs one.
        """
        query = """
            SELECT shape, upload, request, id, clips FROM (
                SELECT min(position) AS first, upload, sum(outputs) AS clips
                FROM good GROUP BY shape
            ) JOIN rows ON rows.rowid = first
        """
        for shape, upload, document, name, clips in self._db.execute(query):
            request = from_json(document)
            if (input := upload or request.pop("input", None)) and (
                is_upload(input) or "action_mode" in request
            ):
                request["input"] = stand_in(input)
            yield shape, request, name, clips

    def files_to_upload(self) -> list[str]:
        query = "SELECT DISTINCT input FROM good WHERE input IS NOT NULL"
        return [input for (input,) in self._db.execute(query) if not is_upload(input)]

    def note_upload(self, input: str, upload: str) -> None:
        self._db.execute("REPLACE INTO uploads VALUES (?, ?)", (input, upload))

    def note_refusal(self, subject: str, problem: str) -> None:
        self._db.execute("REPLACE INTO refusals VALUES (?, ?)", (subject, problem))

    def close(self) -> None:
        self._db.close()

    def _one(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchall()[0][0]


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
