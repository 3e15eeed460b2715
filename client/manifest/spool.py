"""Keeps checked rows in a temporary database, so that memory does not grow with a manifest."""

import hashlib
import itertools
import math
import sqlite3
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from ...spec.batch import Cost, seed_from, shape_of
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.upload import inputs_of, with_inputs
from .files import is_upload
from .rows import CheckedRow

# A shape of request includes its files. When the server refuses one of those or the shape, all rows
# that have it become bad.
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA cache_size = -20000;
    CREATE TABLE rows (place, problem, id UNIQUE, outputs, mode, shape, request, extras, group_id);
    CREATE TABLE seeds (position, content, first, outputs);
    CREATE TABLE pilot (position INTEGER PRIMARY KEY);
    CREATE TABLE repeats (id PRIMARY KEY, times);
    CREATE TABLE files (file, shape, UNIQUE (file, shape));
    CREATE TABLE uploads (file PRIMARY KEY, upload);
    CREATE TABLE attached (file, position, PRIMARY KEY (file, position));
    CREATE TABLE attachments (file PRIMARY KEY, id);
    CREATE TABLE shapes (first INTEGER PRIMARY KEY, clips);
    CREATE TABLE costs (shape PRIMARY KEY, problem, seconds, bytes);
    CREATE VIEW priced AS
        SELECT rows.rowid AS position, place, id, outputs, mode, shape, request, extras, group_id,
            seconds, bytes, coalesce(rows.problem, costs.problem) AS problem
        FROM rows LEFT JOIN costs USING (shape);
    CREATE VIEW good AS SELECT * FROM priced WHERE problem IS NULL;
"""
_OVERLAPPING_SEEDS = """
    SELECT position, first, lower, lower_outputs, (SELECT place FROM rows WHERE rowid = other)
    FROM (
        SELECT position, first, lag(position) OVER alike AS other, lag(first) OVER alike AS lower,
            lag(outputs) OVER alike AS lower_outputs
        FROM seeds WINDOW alike AS (PARTITION BY content ORDER BY first, position)
    ) WHERE first > lower AND first - lower < lower_outputs
"""
_COUNT_A_REPEAT = """
    INSERT INTO repeats VALUES (?, 2) ON CONFLICT DO UPDATE SET times = times + 1 RETURNING times
"""
_ONLY_THE_PILOT = """
    INSERT OR IGNORE INTO pilot SELECT rowid FROM rows
        WHERE group_id IN (SELECT group_id FROM rows JOIN pilot ON position = rows.rowid);
    DROP VIEW good;
    CREATE VIEW good AS SELECT * FROM priced JOIN pilot USING (position) WHERE problem IS NULL;
"""
_CANDIDATES = 16


class Shape(NamedTuple):
    """Some good rows that differ only in their prompts, seeds and metadata."""

    key: bytes
    request: dict[str, Any]
    """The request of the first of them."""
    example_id: str
    clips: int


class ClipCost(NamedTuple):
    gpu_seconds: float
    bytes: int


class Spool:
    """A manifest's rows, good and bad, with their costs and their uploads."""

    def __init__(self) -> None:
        # With no name, the database goes to disk once it outgrows its cache, and leaves no file.
        self._db = sqlite3.connect("", check_same_thread=False)  # AsyncClient reads in a thread.
        self._db.executescript(_SCHEMA)

    def add(self, place: str, row: CheckedRow) -> None:
        """Add a good row. Equal rows without an id get the suffixes -2, -3 and so on."""
        insert = "INSERT OR IGNORE INTO rows VALUES (?, NULL, ?, ?, ?, ?, ?, ?, ?)"
        shape = _digest(shape_of(row.request))
        extras = to_json([row.sources, row.attachments])
        rest = row.outputs, row.mode, shape, to_json(row.request), extras, row.group
        for file in inputs_of(row.request).values():
            if not is_upload(file):
                self._db.execute("INSERT OR IGNORE INTO files VALUES (?, ?)", (file, shape))
        name = row.id
        while not self._db.execute(insert, (_storable(place), name, *rest)).rowcount:
            if not row.id_is_derived:
                earlier = self._value("SELECT place FROM rows WHERE id = ?", name)
                raise InvalidRequest(f"id: {brief(name)} is also that of {earlier}; change one")
            times = self._value(_COUNT_A_REPEAT, row.id)
            name = f"{row.id}-{times}"
        if row.attachments:
            insert = "INSERT OR IGNORE INTO attached SELECT ?, rowid FROM rows WHERE id = ?"
            self._db.executemany(insert, [(file, name) for file in row.attachments.values()])
        if "seed" in row.request:
            content = _digest(repr(sorted((row.request | {"seed": 0, "metadata": 0}).items())))
            insert = "INSERT INTO seeds SELECT rowid, ?, ?, ? FROM rows WHERE id = ?"
            self._db.execute(insert, (content, row.request["seed"], row.outputs, name))

    def add_bad(self, place: str, problem: str) -> None:
        insert = "INSERT INTO rows (place, problem) VALUES (?, ?)"
        self._db.execute(insert, (_storable(place), _storable(problem)))

    def refuse_overlapping_seeds(self) -> None:
        """Mark as bad each row whose first clip is also a further output of another row."""
        overlaps = self._db.execute(_OVERLAPPING_SEEDS).fetchall()
        for position, seed, lower, outputs, place in overlaps:
            problem = (
                f"seed: {seed} would repeat clips of {place}, whose {outputs} outputs take the "
                f"seeds from {lower}; put seeds at least {outputs} apart, or leave them out"
            )
            self._db.execute("UPDATE rows SET problem = ? WHERE rowid = ?", (problem, position))

    def keep_sample(self, count: int) -> None:
        """Choose a pilot: from now on, only a spread of this many of the good rows counts.

        The rows of a group count as one.
        """
        query = "SELECT min(position) FROM good GROUP BY coalesce(group_id, position) ORDER BY 1"
        good = self._db.execute(query)
        positions = array("q", (position for (position,) in good))

        def columns_of(position: int) -> Any:
            request = from_json(self._value("SELECT request FROM rows WHERE rowid = ?", position))
            return request.get("metadata") or {}

        chosen = [(position,) for position in _spread(positions, count, columns_of)]
        self._db.executemany("INSERT INTO pilot VALUES (?)", chosen)
        self._db.executescript(_ONLY_THE_PILOT)

    def has(self, row_id: str, output_index: int) -> bool:
        """Whether the file asks for this clip, whether or not it is in the sample."""
        query = "SELECT count(*) FROM rows WHERE id = ? AND outputs > ?"
        return bool(self._value(query, row_id, output_index))

    def count_clips(self) -> int:
        return int(self._value("SELECT total(outputs) FROM good"))

    def count_modes(self) -> list[tuple[str, int]]:
        """Return how many good rows each mode has, the most common first."""
        query = "SELECT mode, count(*) FROM good GROUP BY 1 ORDER BY 2 DESC, 1"
        return self._db.execute(query).fetchall()

    def count_bad(self) -> int:
        return int(self._value("SELECT count(problem) FROM priced"))

    def problems(self) -> Iterable[tuple[str, str]]:
        query = "SELECT place, problem FROM priced WHERE problem IS NOT NULL ORDER BY position"
        return self._db.execute(query)

    def clips(self) -> Iterator[dict[str, Any]]:
        """Yield the good rows as the server takes them: one per output, with consecutive seeds."""
        query = "SELECT id, outputs, request, extras, group_id FROM good ORDER BY position"
        for name, outputs, document, extras, group in self._db.execute(query):
            request = self._as_uploaded(document)
            sources, attached = from_json(extras)
            if sources:
                request["sources"] = sources
            if attached:
                request["attachments"] = {
                    column: self._as_attached(file) for column, file in attached.items()
                }
            if group:
                request["group"] = group
            seed = request["seed"] if "seed" in request else seed_from(group or name)
            for index in range(outputs):
                yield {"id": name, "output_index": index, **request, "seed": seed + index}

    def costs(self) -> Iterator[ClipCost]:
        """Yield the cost of each of `clips`, in the same order."""
        query = "SELECT outputs, seconds, bytes FROM good ORDER BY position"
        for outputs, seconds, size in self._db.execute(query):
            yield from itertools.repeat(ClipCost(seconds, size), outputs)

    def shapes(self) -> Iterator[Shape]:
        """Yield the shapes of the good rows. Their costs may be noted meanwhile."""
        self._db.execute("DELETE FROM shapes")
        self._db.execute(
            "INSERT INTO shapes SELECT min(position), sum(outputs) FROM good GROUP BY shape"
        )
        query = "SELECT shape, request, id, clips FROM shapes JOIN rows ON rows.rowid = first"
        for key, document, name, clips in self._db.execute(query):
            yield Shape(key, self._as_uploaded(document), name, clips)

    def files_to_upload(self) -> list[str]:
        query = "SELECT file FROM files WHERE shape IN (SELECT shape FROM good) ORDER BY rowid"
        return list(dict.fromkeys(file for (file,) in self._db.execute(query)))

    def note_upload(self, file: str, upload: str) -> None:
        self._db.execute("REPLACE INTO uploads VALUES (?, ?)", (file, upload))

    def files_to_attach(self) -> list[str]:
        query = "SELECT DISTINCT file FROM attached JOIN good USING (position)"
        return [file for (file,) in self._db.execute(query)]

    def note_attachment(self, file: str, id: str) -> None:
        self._db.execute("REPLACE INTO attachments VALUES (?, ?)", (file, id))

    def note_bad_attachment(self, file: str, problem: str) -> None:
        rows = "SELECT position FROM attached WHERE file = ?"
        self._db.execute(f"UPDATE rows SET problem = ? WHERE rowid IN ({rows})", (problem, file))

    def note_bad_file(self, file: str, problem: str) -> None:
        """Mark as bad all rows that use a file."""
        query = "REPLACE INTO costs SELECT shape, ?, 0, 0 FROM files WHERE file = ?"
        self._db.execute(query, (problem, file))

    def note_cost(self, shape: bytes, cost: Cost) -> None:
        problem = cost.error.message if cost.error else None
        values = shape, problem, cost.gpu_seconds, cost.bytes
        self._db.execute("REPLACE INTO costs VALUES (?, ?, ?, ?)", values)

    def close(self) -> None:
        self._db.close()

    def _as_uploaded(self, document: bytes) -> dict[str, Any]:
        """Return the request with the id of each uploaded file in place of its path."""
        request = from_json(document)
        query = "SELECT max(upload) FROM uploads WHERE file = ?"
        ids = {name: self._value(query, file) or file for name, file in inputs_of(request).items()}
        return with_inputs(request, ids)

    def _as_attached(self, file: str) -> dict[str, str]:
        """Return an attachment as a row names it. Its id is its path until it is uploaded."""
        path = Path(file)
        known = self._value("SELECT max(id) FROM attachments WHERE file = ?", file)
        return {"id": known or file, "name": f"{path.name}.zip" if path.is_dir() else path.name}

    def _value(self, query: str, *values: object) -> Any:
        return self._db.execute(query, values).fetchall()[0][0]


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()[:16]


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _spread(
    positions: Sequence[int], count: int, columns_of: Callable[[int], dict[str, Any]]
) -> list[int]:
    """Choose `count` of the positions from all over the file. A larger count only adds to them.

    Of the next few candidates, it takes the one whose columns' values it has seen least.
    """
    order = (positions[index] for index in _scattered(len(positions)))
    candidates: dict[int, list[str]] = {}
    chosen = []
    seen: Counter[str] = Counter()

    def times_seen(position: int) -> int:
        return sum(seen[cell] for cell in candidates[position])

    for _ in range(min(count, len(positions))):
        for position in itertools.islice(order, _CANDIDATES - len(candidates)):
            candidates[position] = [repr(item) for item in columns_of(position).items()]
        freshest = min(candidates, key=times_seen)
        chosen.append(freshest)
        seen.update(candidates.pop(freshest))
    return chosen


def _scattered(total: int) -> Iterator[int]:
    """Yield each number below `total` once, in steps that spread any first few of them evenly."""
    step = round(total * (math.sqrt(5) - 1) / 2)
    while math.gcd(step, total) > 1:
        step += 1
    return (index * step % total for index in range(total))
