"""Gives each selected clip its columns, split and paths, and checks that those paths are free."""

import unicodedata
from collections.abc import Collection

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from .columns import Columns
from .destination import Destination
from .formats.writer import Layout
from .holdings import Holdings
from .options import NamePattern, Options
from .samples import File, Sample
from .scratch import Scratch
from .selection import Selection
from .splits import Splitter

# `sha` is null for a file that the layout makes itself.
_SCHEMA = """
    CREATE TABLE paths (compared PRIMARY KEY, path, sha, clip);
    CREATE TABLE planned (number INTEGER PRIMARY KEY, sample);
"""


class Plan:
    """Raises an error if the options do not suit the rows, or a path is not free."""

    def __init__(
        self,
        selection: Selection,
        layout: Layout,
        options: Options,
        untyped_columns: Collection[str],
        scratch: Scratch,
    ) -> None:
        self._layout, self._db = layout, scratch
        self._db.create(_SCHEMA)
        self._pattern = NamePattern(options.name_pattern) if options.name_pattern else None
        self._splitter: Splitter | None = None
        if options.has_splits:
            self._splitter = Splitter(options.split, options.split_by, options.split_column)
        elif options.split_by:
            raise InvalidRequest(
                "split_by: groups the rows for a split; add one, as in --split val=0.1"
            )
        self._columns = Columns(untyped_columns, options.split_column)
        for sample in selection.samples():
            self._columns.survey(sample.record)
            if self._splitter:
                self._splitter.survey(sample.record)
        self.warnings = [*self._columns.warnings()]
        if self._splitter:
            self.warnings += self._splitter.check()
        names = (self._name_of(self._completed(sample)) for sample in selection.samples())
        layout.prepare(
            self._columns, selection.samples(), filter(None, names) if self._pattern else ()
        )
        self.count = 0
        for sample in map(self._placed, selection.samples()):
            self._reserve(sample)
            self._db.run("INSERT INTO planned VALUES (?, ?)", sample.number, sample.pack())
            self.count += 1

    def sample_for(self, number: int) -> Sample | None:
        packed = self._db.value("SELECT sample FROM planned WHERE number = ?", number)
        return Sample.unpack(packed) if packed else None

    def file_like(self, path: str) -> tuple[str, str | None] | None:
        """The path and SHA-256 that are planned for that name, in whichever case it is written."""
        found = self._db.all("SELECT path, sha FROM paths WHERE compared = ?", as_compared(path))
        return found[0] if found else None

    def refuse_to_overwrite(self, destination: Destination, holdings: Holdings) -> None:
        """A file that no record names is the user's, unless it is the very clip."""
        renamed = {as_compared(path) for path, _ in holdings.files() if self._is_respelt(path)}

        def check(planned: tuple[str, str, str | None]) -> None:
            compared, path, sha = planned
            if sha is None or holdings.owns(path) or compared in renamed:
                return
            found = destination.digest(path)
            if found == sha:
                holdings.note(path, sha)
            elif found:
                raise InvalidRequest(f"{path} in {destination} would be overwritten; move it away")

        self._db.for_each(check, self._db.pages("paths", "compared", "path", "sha"))

    def fall_back_on(
        self, kept: Sample, destination: Destination, holdings: Holdings
    ) -> Sample | None:
        """Place a row's earlier clip, if its new one cannot be had and the name is free."""
        try:
            sample = self._placed(kept)
            self._reserve(sample)
        except InvalidRequest:
            return None
        for path, sha in sample.files.values() if self._layout.has_loose_files else ():
            if not holdings.owns(path) and destination.digest(path) not in (None, sha):
                return None
        return sample

    def _is_respelt(self, path: str) -> bool:
        planned = self.file_like(path)
        return planned is not None and planned[0] != path

    def _completed(self, sample: Sample) -> Sample:
        """The sample with all columns of the dataset, and its split."""
        split = {"split": self._splitter.split_of(sample.record)} if self._splitter else {}
        return Sample(self._columns.complete(sample.record) | split)

    def _name_of(self, sample: Sample) -> str | None:
        return self._pattern.name_of(sample.record) if self._pattern else None

    def _placed(self, sample: Sample) -> Sample:
        sample = self._completed(sample)
        name = self._name_of(sample)
        files = {
            artifact: File(self._layout.path_of(sample, artifact, file.suffix, name), file.sha256)
            for artifact, file in sample.files.items()
        }
        return sample.with_files(files)

    def _reserve(self, sample: Sample) -> None:
        clip = f"output {sample.record['output_index']} of row {brief(sample.record['id'], 300)}"
        insert = "INSERT OR IGNORE INTO paths VALUES (?, ?, ?, ?)"
        for path in self._layout.made_from(sample):
            self._db.run(insert, as_compared(path), path, None, None)
        for path, sha in sample.files.values() if self._layout.has_loose_files else ():
            self._db.run(insert, as_compared(path), path, sha, clip)
            holder = self._db.value("SELECT clip FROM paths WHERE compared = ?", as_compared(path))
            if holder != clip:
                raise InvalidRequest(
                    f"name_pattern: {holder} and {clip} would both be {brief(path, 200)}; add "
                    "{output_index} or {row_number} to the pattern"
                )


def as_compared(name: str) -> str:
    """Two names are one file on macOS and Windows if this is the same for both."""
    return unicodedata.normalize("NFC", name).casefold()
