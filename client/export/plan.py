"""Gives each selected clip its columns, split and paths, and checks that those paths are free."""

import unicodedata
from collections.abc import Collection, Iterator

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from .columns import Columns
from .destination import Destination
from .formats.writer import FormatWriter
from .holdings import Holdings, KnownFile
from .options import NamePattern, Options
from .samples import File, Sample
from .scratch import Scratch, pack, unpack
from .selection import Selection
from .splits import Splitter

_MAX_NAME_BYTES = 255
# `sha` and `clip` are null for a file that the writer makes itself.
_SCHEMA = """
    CREATE TABLE paths (folded PRIMARY KEY, path, sha, clip);
    CREATE TABLE planned (number INTEGER PRIMARY KEY, sample);
    CREATE TABLE variant_splits (variant PRIMARY KEY, split);
"""


class ExportPlan:
    """The samples as the dataset will have them.

    Making one raises an error if the options do not suit the rows, or two clips would share a path.
    """

    def __init__(
        self,
        selection: Selection,
        writer: FormatWriter,
        options: Options,
        untyped_columns: Collection[str],
        scratch: Scratch,
    ) -> None:
        self._writer, self._db = writer, scratch
        self._db.create(_SCHEMA)
        self._pattern = NamePattern(options.name_pattern) if options.name_pattern else None
        self._splitter = _splitter_for(options)
        self._columns = Columns(untyped_columns, options.split_column)
        for sample in selection.samples():
            self._columns.survey(sample)
            if self._splitter:
                self._splitter.survey(sample)
        self.warnings = list(self._columns.warnings())
        if self._splitter:
            self.warnings.extend(self._splitter.check())
        writer.prepare(self._columns, selection.samples(), self._pattern_names(selection))

        self.count = 0
        for selected in selection.samples():
            sample = self._with_paths(selected)
            self._reserve_paths(sample)
            if sample.group and sample.has_split:
                self._refuse_to_part_cameras(sample)
            self._db.run("INSERT INTO planned VALUES (?, ?)", sample.row_number, pack(sample))
            self.count += 1

    def sample_for(self, row_number: int) -> Sample | None:
        packed = self._db.value("SELECT sample FROM planned WHERE number = ?", row_number)
        return unpack(Sample, packed) if packed else None

    def file_like(self, path: str) -> KnownFile | None:
        """Return the file that is planned for that name, in whichever case it is written."""
        found = self._db.all("SELECT path, sha FROM paths WHERE folded = ?", _folded(path))
        return KnownFile(*found[0]) if found else None

    def refuse_to_overwrite(self, destination: Destination, holdings: Holdings) -> None:
        """Raise an error if a planned path has a file of the user's, which no record names.

        A file that is the very clip which belongs there is taken over.
        """
        respelt = {_folded(file.path) for file in holdings.files() if self._is_respelt(file.path)}

        def check(planned: KnownFile) -> None:
            path, sha = planned
            if sha is None or holdings.owns(path) or _folded(path) in respelt:
                return
            found = destination.digest(path)
            if found == sha:
                holdings.add(File(path, sha))
            elif found:
                raise InvalidRequest(f"{path} in {destination} would be overwritten; move it away")

        rows = self._db.pages("paths", "folded", "path", "sha")
        self._db.for_each(check, (KnownFile(path, sha) for _, path, sha in rows))

    def fall_back_on(
        self, earlier: Sample, destination: Destination, holdings: Holdings
    ) -> Sample | None:
        """Plan a row's earlier clip in place of its new one. Return None if a path is taken."""
        try:
            sample = self._with_paths(earlier)
            self._reserve_paths(sample)
        except InvalidRequest:
            return None
        for path, sha in self._writer.loose_files(sample):
            if not holdings.owns(path) and destination.digest(path) not in (None, sha):
                return None
        return sample

    def _refuse_to_part_cameras(self, sample: Sample) -> None:
        variant = sample.variant
        self._db.run("INSERT OR IGNORE INTO variant_splits VALUES (?, ?)", variant, sample.split)
        query = "SELECT split FROM variant_splits WHERE variant = ?"
        if self._db.value(query, variant) != sample.split:
            raise InvalidRequest(
                f"split: the cameras of {brief(sample.group, 300)} would go to different splits; "
                "split by a column that they share"
            )

    def _is_respelt(self, path: str) -> bool:
        planned = self.file_like(path)
        return planned is not None and planned.path != path

    def _pattern_names(self, selection: Selection) -> Iterator[str]:
        if self._pattern:
            for sample in selection.samples():
                yield self._pattern.name_of(self._with_columns(sample))

    def _with_columns(self, sample: Sample) -> Sample:
        """Return the sample with all columns of the dataset, and with its split."""
        completed = self._columns.complete(sample)
        if self._splitter is None:
            return completed
        return completed.with_columns(split=self._splitter.split_of(sample))

    def _with_paths(self, sample: Sample) -> Sample:
        sample = self._with_columns(sample)
        name = self._pattern.name_of(sample) if self._pattern else None
        files = {
            artifact: File(self._writer.path_of(sample, artifact, file.suffix, name), file.sha256)
            for artifact, file in sample.files.items()
        }
        return sample.with_files(files)

    def _reserve_paths(self, sample: Sample) -> None:
        clip = f"output {sample.output_index} of row {brief(sample.id, 300)}"
        insert = "INSERT OR IGNORE INTO paths VALUES (?, ?, ?, ?)"
        for path in self._writer.derived_files(sample):
            self._db.run(insert, _folded(path), path, None, None)
        for path, sha in self._writer.loose_files(sample):
            if len(path.rpartition("/")[2].encode()) > _MAX_NAME_BYTES:
                raise InvalidRequest(
                    f"name_pattern: {brief(path, 200)} is too long for a file; shorten a field, "
                    "as in {prompt:.100}"
                )
            self._db.run(insert, _folded(path), path, sha, clip)
            holder = self._db.value("SELECT clip FROM paths WHERE folded = ?", _folded(path))
            if holder != clip:
                raise InvalidRequest(
                    f"name_pattern: {holder} and {clip} would both be {brief(path, 200)}; add "
                    "{output_index} or {row_number} to the pattern"
                )


def _splitter_for(options: Options) -> Splitter | None:
    if options.has_splits:
        return Splitter(options.split, options.split_by, options.split_column)
    if options.split_by:
        raise InvalidRequest(
            "split_by: groups the rows for a split; add one, as in --split val=0.1"
        )
    return None


def _folded(path: str) -> str:
    """Return the form in which macOS and Windows compare two paths."""
    return unicodedata.normalize("NFC", path).casefold()
