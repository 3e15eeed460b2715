"""Keeps checked rows in a temporary database, so that memory does not grow with a manifest."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json, to_json

from ...spec.batch import seed_from
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from .attachments import is_upload, stand_in
from .rows import Row

# When the server refuses an input file or a shape of request, all rows that have it become bad.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -40000;
    CREATE TABLE rows (place, problem, id UNIQUE, outputs, shape, input, request);
    CREATE TABLE repeats (id PRIMARY KEY, times);
    CREATE TABLE uploads (input PRIMARY KEY, upload);
    CREATE TABLE refusals (subject PRIMARY KEY, problem);
    CREATE VIEW judged AS
        SELECT rows.rowid AS position, place, id, outputs, shape, input, upload, request,
            coalesce(rows.problem, of_file.problem, of_shape.problem) AS problem
        FROM rows
        LEFT JOIN uploads USING (input)
        LEFT JOIN refusals AS of_file ON of_file.subject = input
        LEFT JOIN refusals AS of_shape ON of_shape.subject = shape;
    CREATE VIEW good AS SELECT * FROM judged WHERE problem IS NULL;
"""


class Spool:
    def __init__(self) -> None:
        # With no name, the database goes to disk once it outgrows its cache, and leaves no file.
        self._db = sqlite3.connect("")
        self._db.executescript(_SCHEMA)

    def add(self, place: str, row: Row) -> None:
        """Equal rows without an id get the suffixes -2, -3 and so on."""
        insert = "INSERT OR IGNORE INTO rows VALUES (?, NULL, ?, ?, ?, ?, ?)"
        rest = row.outputs, row.shape, row.request.get("input"), to_json(row.request)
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

    def count_clips(self) -> int:
        return int(self._one("SELECT total(outputs) FROM good"))

    def count_bad(self) -> int:
        return int(self._one("SELECT count(problem) FROM judged"))

    def problems(self) -> Iterable[tuple[str, str]]:
        query = "SELECT place, problem FROM judged WHERE problem IS NOT NULL ORDER BY position"
        return self._db.execute(query)

    def clips(self) -> Iterator[dict[str, Any]]:
        """The good rows as the server takes them: one for each output, with consecutive seeds."""
        query = "SELECT id, outputs, upload, request FROM good ORDER BY position"
        for name, outputs, upload, document in self._db.execute(query):
            request = from_json(document)
            if upload:
                request["input"] = upload
            seed = request["seed"] if "seed" in request else seed_from(name)
            for index in range(outputs):
                yield {"id": name, "output_index": index, **request, "seed": seed + index}

    def shapes(self) -> Iterator[tuple[str, dict[str, Any], int]]:
        """Each distinct shape, the request of its first row, and how many clips have that shape.

        The request leaves out an input that has yet to be uploaded, unless its mode needs one.
        """
        query = """
            SELECT shape, upload, request, clips FROM (
                SELECT min(position) AS first, upload, sum(outputs) AS clips
                FROM good GROUP BY shape
            ) JOIN rows ON rows.rowid = first
        """
        for shape, upload, document, clips in self._db.execute(query):
            request = from_json(document)
            if (input := upload or request.pop("input", None)) and (
                is_upload(input) or "action_mode" in request
            ):
                request["input"] = stand_in(input)
            yield shape, request, clips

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
