"""Finds the clips that a destination holds already, from its lists and from its journal."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from .destination import REMOVED, STAGING, Destination
from .formats.writer import FormatWriter
from .holdings import Holdings
from .samples import Sample, parse_sample, to_line
from .scratch import Scratch, pack, unpack

Origin = Literal["removed", "journal", "listed"]
"""Where a record was found."""
_PageKind = Literal["earlier", "page"]

_JOURNAL = ".reelq-journal"
_RECORDS_PER_PAGE = 1000
# An attachment has its label between two dots, so it does not match.
_REMOVED_RECORD = re.compile(r".*/[^.]*\.json")
_SCHEMA = """
    CREATE TABLE found (position INTEGER PRIMARY KEY, number, origin, sample);
    CREATE INDEX found_by_number ON found (number);
    CREATE TABLE owners (sha, position, artifact);
    CREATE INDEX owners_by_content ON owners (sha);
"""


class Journal:
    """The records of the clips that an export is adding, moving or removing.

    If the export is interrupted, the next one learns from here what those clips are, even if the
    server has deleted them by then.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._pages = destination.names(_JOURNAL)

    def earlier(self) -> Iterator[Sample]:
        """Yield the records that the dataset's lists had before, oldest first."""
        return self._read("earlier")

    def later(self) -> Iterator[Sample]:
        """Yield the records that the lists were about to get, oldest first."""
        return self._read("page")

    def add_earlier(self, samples: Iterable[Sample]) -> None:
        self._write("earlier", samples)

    def add_later(self, samples: Iterable[Sample]) -> None:
        self._write("page", samples)

    def clear(self) -> None:
        # The oldest go first, so that an interruption leaves no old record on top of a newer one.
        for page in sorted(self._pages):
            self._destination.delete(page)

    def _read(self, kind: _PageKind) -> Iterator[Sample]:
        pages = [page for page in self._pages if page.startswith(f"{_JOURNAL}/{kind}-")]
        for page in pages:
            for line in self._destination.lines(page):
                if sample := parse_sample(line):
                    yield sample

    def _write(self, kind: _PageKind, samples: Iterable[Sample]) -> None:
        lines = (to_line(sample.record()) for sample in samples)
        while content := b"".join(itertools.islice(lines, _RECORDS_PER_PAGE)):
            numbers = [int(page[-9:]) for page in self._pages if page[-9:].isdigit()]
            page = f"{_JOURNAL}/{kind}-{max(numbers, default=-1) + 1:09d}"
            self._destination.write(page, content)
            self._pages.append(page)


class Owner(NamedTuple):
    """A sample that has a given file, and the name of that artifact."""

    sample: Sample
    artifact: str


class RowCopies(NamedTuple):
    """The samples of one row whose clips the destination holds intact."""

    in_dataset: Sample | None
    newest_first: list[Sample]
    """All of them, including those that were set aside."""


class Inventory:
    """Every record that earlier exports left in the lists, the journal or the removed files.

    Making one also hashes the files that they name, and adds those to the `holdings`.
    """

    def __init__(
        self,
        destination: Destination,
        writer: FormatWriter,
        journal: Journal,
        holdings: Holdings,
        scratch: Scratch,
    ) -> None:
        self._holdings, self._db = holdings, scratch
        self._db.create(_SCHEMA)
        for name in destination.names(STAGING):
            if name.endswith(".part"):
                destination.delete(name)
        removed = destination.names(REMOVED)
        removed_records = [name for name in removed if _REMOVED_RECORD.fullmatch(name)]
        spare_files = {*removed, *destination.names(STAGING)}.difference(removed_records)
        scratch.for_each(holdings.add_if_present, spare_files)

        # The order matters: of a row's records, the one that is added last counts as the newest.
        documents = scratch.map(destination.read, removed_records)
        self._add("removed", filter(None, map(parse_sample, documents)))
        self._add("journal", journal.earlier())
        self._add("listed", writer.listed())
        self._add("journal", journal.later())

        samples = self.samples("listed", "journal")
        paths = (file.path for sample in samples for file in writer.loose_files(sample))
        scratch.for_each(holdings.add_if_present, paths)

    def row_numbers(self) -> Iterator[int]:
        """Yield the number of each row that has a record, in order."""
        for (number,) in self._db.pages("(SELECT DISTINCT number FROM found)", "number"):
            yield number

    def copies_of(self, row_number: int) -> RowCopies:
        query = "SELECT origin, sample FROM found WHERE number = ? ORDER BY position DESC"
        in_dataset, intact = None, []
        for origin, packed in self._db.all(query, row_number):
            if sample := unpack(Sample, packed).with_only(self._holdings.has):
                intact.append(sample)
                if in_dataset is None and origin != "removed":
                    in_dataset = sample
        return RowCopies(in_dataset, intact)

    def samples(self, *origins: Origin) -> Iterator[Sample]:
        """Yield the records that were found in these places, oldest first."""
        for _, origin, packed in self._db.pages("found", "position", "origin", "sample"):
            if origin in origins:
                yield unpack(Sample, packed)

    def owners_of(self, sha: str) -> list[Owner]:
        """Return the newest few samples that have a file with that content."""
        query = """
            SELECT sample, artifact FROM owners JOIN found USING (position)
            WHERE sha = ? ORDER BY position DESC LIMIT 16
        """
        return [Owner(unpack(Sample, packed), name) for packed, name in self._db.all(query, sha)]

    def _add(self, origin: Origin, samples: Iterable[Sample]) -> None:
        insert = "INSERT INTO found VALUES (NULL, ?, ?, ?) RETURNING position"
        for sample in samples:
            [(position,)] = self._db.all(insert, sample.row_number, origin, pack(sample))
            for name, file in sample.files.items():
                self._db.run("INSERT INTO owners VALUES (?, ?, ?)", file.sha256, position, name)
