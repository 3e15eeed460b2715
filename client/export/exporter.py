"""Brings a folder or bucket up to date with a batch.

An export plans and checks, then adds, then publishes its lists, and only then removes.
"""

import itertools
import json
import os
import re
import sqlite3
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...spec.batch import DEFAULT_SCORE, Batch, JobWarning, WarningCounter, require_score
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.job import VIDEO, Failure
from ..installation import require
from ..session import stop_if_cancelled
from .destination import REMOVED, STAGING, Destination, Folder, Lists
from .formats import FORMATS
from .formats.writer import Workspace
from .holdings import Holdings, KnownFile
from .inventory import Inventory, Journal, Owner
from .options import Options, marker_for
from .plan import ExportPlan
from .remote import RemoteBatch
from .samples import File, Sample, label_of, to_line
from .scratch import Scratch
from .selection import LeftOut, RowSlot, Selection

_SCHEMA = """
    CREATE TABLE published (path PRIMARY KEY);
    CREATE TABLE contents (sha PRIMARY KEY);
"""


@dataclass
class Exported:
    """What an export did. The lists from `replaced` to `set_aside` hold paths in the export."""

    clips: int = 0
    """How many clips the dataset now has."""
    downloaded: int = 0
    """How many of those it lacked."""
    left_out: dict[str, int] = field(default_factory=dict)
    """How many rows ended without a clip to export, by reason. `left_out.csv` lists them."""
    unfinished: int = 0
    """How many rows have yet to end."""
    replaced: list[str] = field(default_factory=list)
    """Removed, because their row's new clip has taken their place."""
    removed: list[str] = field(default_factory=list)
    """Removed, because they are flagged and `include_flagged` was False."""
    rejected: list[str] = field(default_factory=list)
    """Removed, because they were rejected."""
    pruned: list[str] = field(default_factory=list)
    """Removed, because their row was pruned."""
    not_best: list[str] = field(default_factory=list)
    """Removed, because other outputs of their row have higher scores."""
    unfit: list[str] = field(default_factory=list)
    """Removed, because the format's own reader would drop them."""
    incomplete: list[str] = field(default_factory=list)
    """Removed, because another camera of their episode has no clip."""
    outdated: list[str] = field(default_factory=list)
    """Kept, although their row has another job now, until that job gives a clip."""
    only_here: list[str] = field(default_factory=list)
    """Kept, although the server no longer has them."""
    set_aside: list[str] = field(default_factory=list)
    """Files that went to `.reelq-removed`, since the server cannot give them back."""
    moved: int = 0
    """How many clips are in another split than before."""
    splits: dict[str, int] = field(default_factory=dict)
    """How many clips each split has."""
    warnings: list[str] = field(default_factory=list)
    job_warnings: list[JobWarning] = field(default_factory=list)
    """The warnings of the exported clips' jobs, such as that a prompt was cut."""
    inherited_flags: dict[str, Any] = field(default_factory=dict)
    """The options that were left out, and were taken from the last export."""


def destination_at(address: str | os.PathLike[str]) -> Destination:
    """Return the folder or the bucket that a path or an s3:// URL names."""
    text = os.fspath(address)
    # One slash is enough in these patterns, since a `Path` reduces a URL's `//` to `/`.
    if bucket := re.fullmatch(r"s3://?([^/]+)/?(.*?)/*", text, re.I):
        require("s3", "An export into a bucket")
        from .bucket import Bucket  # boto3 is slow to import.

        return Bucket(bucket[1], bucket[2])
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):  # A single letter is a drive, as in `C:/`.
        raise InvalidRequest(f"{text} is a URL; export into a local folder or s3://BUCKET/PREFIX")
    return Folder(Path(address))


def export(
    remote: RemoteBatch,
    destination: Destination,
    given: Options,
    reset_flags: bool,
    include_flagged: bool | None,
    on_progress: Callable[[int, int], None],
) -> Exported:
    """Bring the destination up to date with the batch's ended rows."""
    with destination.locked():
        marker, inherited = marker_for(destination, remote.batch, given, reset_flags)
        _check_score(given.score, marker.best, remote.batch)
        with closing(Lists(destination)) as lists, closing(Scratch()) as scratch:
            try:
                run = _ExportRun(remote, destination, marker, lists, scratch, include_flagged)
                marker.write(destination)
                run.add(on_progress)
                lists.publish()
                run.remove()
            except sqlite3.OperationalError as error:
                raise ReelqError(
                    f"Cannot keep the records ({error}); point TMPDIR at a disk with more room"
                ) from None
    run.result.inherited_flags = inherited
    return run.result


def _check_score(name: str | None, best: int | None, batch: Batch) -> None:
    if name and not best:
        raise InvalidRequest("score: ranks each row's outputs; say how many to keep with --best")
    if name not in (None, DEFAULT_SCORE) and batch.counts.succeeded:
        require_score(batch.name, str(name), batch.scores)


class _Fetched(NamedTuple):
    """A sample whose files the destination now holds."""

    sample: Sample
    was_downloaded: bool


class _ExportRun:
    """One export. Its constructor plans and checks, and changes no file of the dataset."""

    def __init__(
        self,
        remote: RemoteBatch,
        destination: Destination,
        options: Options,
        lists: Lists,
        scratch: Scratch,
        include_flagged: bool | None,
    ) -> None:
        self._remote, self._destination = remote, destination
        self._lists, self._scratch = lists, scratch
        scratch.create(_SCHEMA)
        holdings = Holdings(destination, scratch)
        entry = FORMATS[options.format]
        workspace = Workspace(
            destination,
            lists,
            holdings,
            scratch,
            records_file=entry.records_file,
            shard_size=options.shard_size,
            has_splits=options.has_splits,
        )
        writer = entry.new_writer(workspace)
        self._holdings, self._writer = holdings, writer

        self._journal = Journal(destination)
        self._inventory = Inventory(destination, writer, self._journal, holdings, scratch)

        self._left_out = LeftOut(lists["left_out.csv"])
        selection = Selection(self._inventory, writer, self._left_out, scratch, include_flagged)
        selection.choose(remote.ended_rows(), remote.rejections())
        selection.keep_variants_whole()
        if options.best:
            selection.keep_the_best(options.best, options.score or DEFAULT_SCORE)
        self._selection = selection

        self._plan = ExportPlan(selection, writer, options, remote.untyped_columns(), scratch)
        self._plan.refuse_to_overwrite(destination, holdings)

        self._job_warnings = WarningCounter()
        self._samples_done = 0
        self.result = Exported(
            unfinished=max(remote.batch.rows - selection.rows_ended, 0),
            warnings=self._plan.warnings,
        )

    def add(self, on_progress: Callable[[int, int], None]) -> None:
        """Put every planned file in its place, and write the lists that are to be published."""
        self._journal.add_earlier(
            sample
            for sample in self._inventory.samples("listed")
            if sample != self._plan.sample_for(sample.row_number)
        )
        self._scratch.for_each(self._stage_if_in_the_way, self._holdings.files())
        groups = itertools.groupby(self._selection, lambda slot: self._writer.group_of(slot.number))
        for group, slots in groups:
            samples = self._fetch_group(list(slots), on_progress)
            for sample in samples:
                self._count(sample)
            self._add_checksums(self._writer.write(group, samples))
        self._add_checksums(self._writer.finish())
        self.result.left_out = dict(self._left_out.counts)
        self.result.job_warnings = self._job_warnings.counts()

    def remove(self) -> None:
        """Remove the files that the published dataset does not have."""
        self._writer.clean_up()
        self._scratch.for_each(self._remove_if_unlisted, self._holdings.files())
        deleted = set()
        for sample in self._inventory.samples("listed", "journal"):
            for path in self._writer.derived_files(sample):
                if not (path in deleted or path in self._lists or self._is_published(path)):
                    self._destination.delete(path)
                    deleted.add(path)
        self._journal.clear()
        self.result.set_aside = sorted(self._holdings.set_aside_paths)

    def _stage_if_in_the_way(self, file: KnownFile) -> None:
        """Stage a file whose name is planned for other bytes, so that those can overwrite it."""
        planned = self._plan.file_like(file.path)
        if planned and planned != file:
            # Where case does not matter, an overwritten file would keep its old spelling.
            self._holdings.stage(file.path, keep=planned.path == file.path)

    def _fetch_group(
        self, slots: list[RowSlot], on_progress: Callable[[int, int], None]
    ) -> list[Sample]:
        """Get one group's files, and return the group's samples that the dataset will have."""
        planned: list[tuple[RowSlot, Sample]] = []
        for slot in slots:
            if slot.existing and slot.removal:
                getattr(self.result, slot.removal).append(slot.existing.file_name)
            if sample := self._plan.sample_for(slot.number):
                planned.append((slot, sample))

        completed = list(self._scratch.map(self._with_actions, (sample for _, sample in planned)))
        self._journal.add_later(
            sample
            for (slot, _), sample in zip(planned, completed, strict=True)
            if isinstance(sample, Sample) and sample != slot.existing
        )

        samples, failed = [], []
        outcomes = self._scratch.map(self._fetch, completed)
        for (slot, sample), outcome in zip(planned, outcomes, strict=True):
            if isinstance(outcome, Failure):
                self._left_out.add_sample(sample, outcome)
                failed.append(slot)
            else:
                self._report_change(slot, outcome)
                samples.append(outcome.sample)
            stop_if_cancelled()
            self._samples_done += 1
            on_progress(self._samples_done, self._plan.count)
        for slot in failed:
            if earlier := self._fall_back(slot):
                samples.append(earlier)
        return sorted(samples, key=lambda sample: sample.row_number)

    def _with_actions(self, sample: Sample) -> Sample | Failure:
        if not sample.needs_actions:
            return sample
        actions = self._remote.actions(sample.job_id)
        if isinstance(actions, Failure):
            return actions
        return sample.with_columns(actions=actions.model_dump_json())

    def _fetch(self, sample: Sample | Failure) -> _Fetched | Failure:
        """Download those of a sample's files that the destination lacks, and put all in place."""
        if isinstance(sample, Failure):
            return sample
        downloads: list[File] = []
        for artifact, file in sample.files.items():
            if self._holdings.has(file.sha256):
                continue
            staged = f"{STAGING}/{sample.row_number:07d}-{file.sha256[:32]}{file.suffix}"
            target = self._destination.local(staged)
            if failure := self._remote.download(sample, artifact, target):
                self._holdings.add(*downloads)
                return failure
            downloads.append(File(staged, file.sha256))
        if self._writer.has_loose_files:
            self._place(sample, downloads)
        else:
            self._holdings.add(*downloads)
        return _Fetched(sample, was_downloaded=bool(downloads))

    def _place(self, sample: Sample, downloads: list[File]) -> None:
        staged = {file.sha256: file.path for file in downloads}
        for file in sample.files.values():
            if file.sha256 in staged:
                self._destination.move(staged.pop(file.sha256), file.path)
                self._holdings.add(file)
            else:
                self._holdings.copy_to(file)

    def _fall_back(self, slot: RowSlot) -> Sample | None:
        """Keep the row's earlier clip in place of one that could not be downloaded."""
        if slot.kept is None:
            return None
        sample = self._plan.fall_back_on(slot.kept, self._destination, self._holdings)
        if sample is None:
            return None
        self._journal.add_later([sample])
        for file in sample.files.values():
            if self._holdings.sha_at(file.path) not in (None, file.sha256):
                self._holdings.stage(file.path, keep=True)
        self._fetch(sample)
        self.result.outdated.append(sample.file_name)
        return sample

    def _report_change(self, slot: RowSlot, fetched: _Fetched) -> None:
        """Note in the result what has become of a row."""
        result, batch = self.result, self._remote.batch
        sample, earlier = fetched.sample, slot.kept
        if fetched.was_downloaded:
            result.downloaded += 1
        # A database that was restored from a backup may not know the row at all.
        if slot.job_is_gone or slot.number >= batch.rows + batch.pruned:
            result.only_here.append(sample.file_name)
        elif not slot.wanted:
            result.outdated.append(sample.file_name)
        if earlier and earlier.sha256 != sample.sha256:
            result.replaced.append(earlier.file_name)
        elif earlier and earlier.split != sample.split:
            result.moved += 1

    def _count(self, sample: Sample) -> None:
        self.result.clips += 1
        self._job_warnings.add(json.loads(sample.warnings), sample.id)
        if sample.has_split:
            self.result.splits[sample.split] = self.result.splits.get(sample.split, 0) + 1
        for file in sample.files.values():
            self._scratch.run("INSERT OR IGNORE INTO contents VALUES (?)", file.sha256)

    def _add_checksums(self, files: list[File]) -> None:
        sums = self._lists["SHA256SUMS"]
        for file in files:
            sums.write(f"{file.sha256}  {file.path}\n".encode())
            self._scratch.run("INSERT OR IGNORE INTO published VALUES (?)", file.path)

    def _is_published(self, path: str) -> bool:
        return self._scratch.exists("SELECT 1 FROM published WHERE path = ?", path)

    def _remove_if_unlisted(self, file: KnownFile) -> None:
        """Delete a file if the dataset or the server has its bytes, and otherwise set it aside."""
        path, sha = file
        if self._is_published(path):
            return
        if sha and not self._scratch.exists("SELECT 1 FROM contents WHERE sha = ?", sha):
            owners = self._inventory.owners_of(sha)
            if not any(self._remote.has_file(sample, name) for sample, name in owners):
                self._set_aside(File(path, sha), owners)
        self._holdings.delete(path)

    def _set_aside(self, file: File, owners: list[Owner]) -> None:
        """Set a file aside. A clip takes its record along, so that a later export can use it."""
        if not owners:  # The file was edited or damaged.
            self._holdings.set_aside(file)
        for sample, artifact in reversed(owners):
            name, suffix = sample.default_name, sample.files[artifact].suffix
            if artifact == VIDEO:
                self._holdings.set_aside(file, f"{name}{suffix}")
                record_path = f"{REMOVED}/{file.sha256[:12]}-{name}.json"
                self._destination.write(record_path, to_line(sample.record()))
            else:
                self._holdings.set_aside(file, f"{name}.{label_of(artifact)}{suffix}")
