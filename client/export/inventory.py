"""Finds the clips that a destination holds already, with their records."""

import itertools
from collections.abc import Iterable, Iterator

from .destination import REMOVED, STAGING, Destination
from .formats.writer import Layout
from .holdings import Holdings
from .samples import Sample, parse_sample, to_line
from .scratch import Scratch

_FOLDER = ".reelq-journal"
_RECORDS_A_PAGE = 1000
_SCHEMA = """
    CREATE TABLE found (position INTEGER PRIMARY KEY, number, origin, sample);
    CREATE INDEX found_by_number ON found (number);
    CREATE TABLE origins (sha, position, artifact);
    CREATE INDEX origins_by_content ON origins (sha);
"""


class Journal:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._pages = destination.names(_FOLDER)

    def earlier(self) -> Iterator[Sample]:
        """The records that the dataset's lists had before, oldest first."""
        return self._read("earlier")

    def later(self) -> Iterator[Sample]:
        """The records that they were about to get, oldest first."""
        return self._read("page")

    def add_earlier(self, samples: Iterable[Sample]) -> None:
        self._write("earlier", samples)

    def add_later(self, samples: Iterable[Sample]) -> None:
        self._write("page", samples)

    def clear(self) -> None:
        # Oldest first, so that an interrupted clearing leaves no old record on top of a newer one.
        for page in sorted(self._pages):
            self._destination.delete(page)

    def _read(self, kind: str) -> Iterator[Sample]:
        pages = [page for page in self._pages if page.startswith(f"{_FOLDER}/{kind}-")]
        lines = (line for page in pages for line in self._destination.lines(page))
        return filter(None, map(parse_sample, lines))

    def _write(self, kind: str, samples: Iterable[Sample]) -> None:
        samples = iter(samples)
        while some := [*itertools.islice(samples, _RECORDS_A_PAGE)]:
            numbers = [int(page[-9:]) for page in self._pages if page[-9:].isdigit()]
            page = f"{_FOLDER}/{kind}-{max(numbers, default=-1) + 1:09d}"
            self._destination.write(page, b"".join(to_line(sample.record) for sample in some))
            self._pages.append(page)


class Inventory:
    """Every record that earlier exports left in the lists, the journal or the removed files."""

    def __init__(
        self,
        destination: Destination,
        layout: Layout,
        journal: Journal,
        holdings: Holdings,
        scratch: Scratch,
    ) -> None:
        self._holdings, self._db = holdings, scratch
        self._db.create(_SCHEMA)
        removed = destination.names(REMOVED)
        records = [name for name in removed if name.endswith(".json")]
        for name in destination.names(STAGING):
            if name.endswith(".part"):
                destination.delete(name)
        scratch.for_each(holdings.look_at, {*removed, *destination.names(STAGING)} - {*records})
        documents = scratch.map(lambda name: b"".join(destination.lines(name)), records)
        self._add("removed", filter(None, map(parse_sample, documents)))
        # Of a row's records, the last is the newest.
        self._add("journal", journal.earlier())
        self._add("listed", layout.listed())
        self._add("journal", journal.later())
        in_dataset = (sample for origin, sample in self._records() if origin != "removed")
        scratch.for_each(holdings.look_at, layout.own_files(in_dataset))

    def numbers(self) -> Iterator[int]:
        """The number of each row that has a record, in order."""
        numbers = self._db.pages("(SELECT DISTINCT number FROM found)", "number")
        return (number for (number,) in numbers)

    def of_row(self, number: int) -> tuple[Sample | None, list[Sample]]:
        """The row's sample in the dataset, and all whose clips are intact, the newest first."""
        query = "SELECT origin, sample FROM found WHERE number = ? ORDER BY position DESC"
        intact = [
            (origin, sample)
            for origin, packed in self._db.all(query, number)
            if (sample := Sample.unpack(packed).with_only(self._holdings.has))
        ]
        in_dataset = next((sample for origin, sample in intact if origin != "removed"), None)
        return in_dataset, [sample for _, sample in intact]

    def samples(self, origins: Iterable[str] = ("listed", "journal")) -> Iterator[Sample]:
        wanted = set(origins)
        return (sample for origin, sample in self._records() if origin in wanted)

    def owners_of(self, sha: str) -> list[tuple[Sample, str]]:
        """Some samples that have a file with that content, each with that artifact's name."""
        query = """
            SELECT sample, artifact FROM origins JOIN found USING (position)
            WHERE sha = ? ORDER BY position DESC LIMIT 16
        """
        return [(Sample.unpack(packed), name) for packed, name in self._db.all(query, sha)]

    def _add(self, origin: str, samples: Iterable[Sample]) -> None:
        insert = "INSERT INTO found VALUES (NULL, ?, ?, ?) RETURNING position"
        for sample in samples:
            [(position,)] = self._db.all(insert, sample.number, origin, sample.pack())
            for name, file in sample.files.items():
                self._db.run("INSERT INTO origins VALUES (?, ?, ?)", file.sha256, position, name)

    def _records(self) -> Iterator[tuple[str, Sample]]:
        for _, origin, packed in self._db.pages("found", "position", "origin", "sample"):
            yield origin, Sample.unpack(packed)
