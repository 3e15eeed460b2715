"""Brings a folder or bucket up to date with a batch.

An export plans and checks, then adds, then publishes its lists, and only then removes.
"""

import itertools
import json
import os
import re
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...spec.batch import JobWarning, WarningCounter
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.job import VIDEO, Failure
from ..installation import require
from ..session import stop_if_cancelled
from .destination import REMOVED, STAGING, Destination, Folder, Lists
from .formats.cosmos_sft import CosmosSft
from .formats.videofolder import VideoFolder
from .formats.webdataset import WebDataset
from .formats.writer import Layout
from .holdings import Holdings
from .inventory import Inventory, Journal
from .options import Format, Marker, Options, marker_for
from .plan import Plan
from .remote import Source
from .samples import Sample, to_line
from .scratch import Scratch
from .selection import LeftOut, Selection, Slot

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
    """A `Path` reduces a URL's `//` to `/`, and `C:/` is a drive."""
    if bucket := re.fullmatch(r"s3://?([^/]+)/?(.*?)/*", text := os.fspath(address), re.I):
        require("s3", "An export into a bucket")
        from .bucket import Bucket  # boto3 is slow to import.

        return Bucket(*bucket.groups())
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise InvalidRequest(f"{text} is a URL; export into a local folder or s3://BUCKET/PREFIX")
    return Folder(Path(address))


def export(
    source: Source,
    destination: Destination,
    given: Options,
    reset_flags: bool,
    include_flagged: bool | None,
    on_progress: Callable[[int, int], None],
) -> Exported:
    with destination.locked(), ExitStack() as stack:
        marker, inherited = marker_for(destination, source.batch, given, reset_flags)
        lists = stack.enter_context(closing(Lists(destination)))
        scratch = stack.enter_context(closing(Scratch()))
        try:
            run = _Run(source, destination, marker, lists, scratch, include_flagged)
            marker.write(destination)
            run.add(on_progress)
            lists.publish()
            run.remove()
        except sqlite3.OperationalError as error:
            message = f"Cannot keep the records ({error}); point TMPDIR at a disk with more room"
            raise ReelqError(message) from None
    run.result.inherited_flags = inherited
    return run.result


def _layout_for(format: Format) -> type[Layout]:
    if format == "lerobot":
        require("lerobot", "An export for LeRobot")
        from .formats.lerobot import LeRobot  # NumPy and pyarrow are slow to import.

        return LeRobot
    layouts: dict[Format, type[Layout]] = {"webdataset": WebDataset, "cosmos-sft": CosmosSft}
    return layouts.get(format, VideoFolder)


class _Run:
    """Making one plans the export and checks it, and changes no file of the dataset."""

    def __init__(
        self,
        source: Source,
        destination: Destination,
        options: Marker,
        lists: Lists,
        scratch: Scratch,
        include_flagged: bool | None,
    ) -> None:
        self._source, self._destination, self._lists = source, destination, lists
        self._scratch, self._holdings = scratch, Holdings(destination, scratch)
        scratch.create(_SCHEMA)
        layout = _layout_for(options.format)(destination, options, lists, self._holdings, scratch)
        self._layout, self._journal = layout, Journal(destination)
        self._inventory = Inventory(destination, layout, self._journal, self._holdings, scratch)
        self._left_out = LeftOut(lists["left_out.csv"])
        selection = Selection(self._inventory, layout, self._left_out, scratch, include_flagged)
        selection.choose(source.ended_rows(), source.rejections())
        if options.best:
            selection.keep_the_best(options.best)
        self._selection = selection
        self._plan = Plan(selection, layout, options, source.untyped_columns(), scratch)
        self._plan.refuse_to_overwrite(destination, self._holdings)
        self._job_warnings, self._done = WarningCounter(), 0
        self.result = Exported(
            unfinished=max(source.batch.rows - selection.rows_ended, 0),
            warnings=self._plan.warnings,
        )

    def add(self, on_progress: Callable[[int, int], None]) -> None:
        """Put every planned file in its place, and write the lists that are to be published."""
        self._journal.add_earlier(
            sample
            for sample in self._inventory.samples(["listed"])
            if sample != self._plan.sample_for(sample.number)
        )
        self._scratch.for_each(self._make_way, self._holdings.files())
        size = self._layout.rows_per_group
        for group, slots in itertools.groupby(self._selection, lambda slot: slot.number // size):
            samples = self._fill([*slots], on_progress)
            for sample in samples:
                self._count(sample)
            self._list(self._layout.write(group, samples))
        self._list(self._layout.finish())
        self.result.left_out = dict(self._left_out.counts)
        self.result.job_warnings = self._job_warnings.counts()

    def remove(self) -> None:
        """Take away the files that the published dataset does not have."""
        self._layout.tidy()
        self._scratch.for_each(self._remove_if_unlisted, self._holdings.files())
        gone = set()
        for sample in self._inventory.samples():
            for path in self._layout.made_from(sample):
                if not (path in gone or path in self._lists or self._is_published(path)):
                    self._destination.delete(path)
                    gone.add(path)
        self._journal.clear()
        self.result.set_aside = sorted(self._holdings.set_aside)

    def _make_way(self, file: tuple[str, str | None]) -> None:
        """Stage a file whose name is planned for other bytes, so that those can overwrite it."""
        path, _ = file
        planned = self._plan.file_like(path)
        if planned and planned != file:
            # Where case does not matter, the file would keep its old spelling.
            self._holdings.stage(path, keep=planned[0] == path)

    def _fill(self, slots: list[Slot], on_progress: Callable[[int, int], None]) -> list[Sample]:
        """Bring one group's files, and return the samples that the dataset has of it."""
        for slot in slots:
            if slot.had and slot.removal:
                getattr(self.result, slot.removal).append(slot.had.path)
        planned = [
            (slot, sample) for slot in slots if (sample := self._plan.sample_for(slot.number))
        ]
        completed = [*self._scratch.map(self._with_actions, (sample for _, sample in planned))]
        self._journal.add_later(
            sample
            for (slot, _), sample in zip(planned, completed, strict=True)
            if isinstance(sample, Sample) and sample != slot.had
        )
        samples, failed = [], []
        arrivals = self._scratch.map(self._bring, completed)
        for (slot, sample), arrival in zip(planned, arrivals, strict=True):
            if isinstance(arrival, Failure):
                self._left_out.add_sample(sample, arrival)
                failed.append(slot)
            else:
                self._account_for(slot, *arrival)
                samples.append(arrival[0])
            stop_if_cancelled()
            self._done += 1
            on_progress(self._done, self._plan.count)
        samples += filter(None, map(self._fall_back, failed))
        return sorted(samples, key=lambda sample: sample.number)

    def _with_actions(self, sample: Sample) -> Sample | Failure:
        if sample.record.get("actions") != "":
            return sample
        actions = self._source.actions(sample.record["job_id"])
        if isinstance(actions, Failure):
            return actions
        return Sample(sample.record | {"actions": actions.model_dump_json()})

    def _bring(self, sample: Sample | Failure) -> tuple[Sample, bool] | Failure:
        """Get and place the sample's files. Also returns whether one had to be downloaded."""
        if isinstance(sample, Failure):
            return sample
        downloads: dict[str, str] = {}
        for name, file in sample.files.items():
            if not self._holdings.has(file.sha256):
                staged = f"{STAGING}/{sample.number:07d}-{file.sha256[:32]}{file.suffix}"
                target = self._destination.local(staged)
                failure = self._source.download(sample.record["job_id"], name, file.sha256, target)
                if failure:
                    for path, sha in downloads.items():
                        self._holdings.note(path, sha)
                    return failure
                downloads[staged] = file.sha256
        if self._layout.has_loose_files:
            self._place(sample, {sha: path for path, sha in downloads.items()})
        else:
            for path, sha in downloads.items():
                self._holdings.note(path, sha)
        return sample, bool(downloads)

    def _place(self, sample: Sample, downloads: dict[str, str]) -> None:
        for path, sha in sample.files.values():
            if sha in downloads:
                self._destination.move(downloads.pop(sha), path)
                self._holdings.note(path, sha)
            else:
                self._holdings.put(sha, path)

    def _fall_back(self, slot: Slot) -> Sample | None:
        """Keep the row's earlier clip in place of one that could not be downloaded."""
        sample = slot.kept and self._plan.fall_back_on(slot.kept, self._destination, self._holdings)
        if sample:
            self._journal.add_later([sample])
            for path, sha in sample.files.values():
                if self._holdings.content_at(path) not in (None, sha):
                    self._holdings.stage(path, keep=True)
            self._bring(sample)
            self.result.outdated.append(sample.path)
        return sample

    def _account_for(self, slot: Slot, sample: Sample, downloaded: bool) -> None:
        result, batch, had = self.result, self._source.batch, slot.kept
        if downloaded:
            result.downloaded += 1
        # A database that was restored from a backup may not know the row at all.
        if slot.job_is_gone or slot.number >= batch.rows + batch.pruned:
            result.only_here.append(sample.path)
        elif not slot.wanted:
            result.outdated.append(sample.path)
        if had and had.sha256 != sample.sha256:
            result.replaced.append(had.path)
        elif had and had.split != sample.split:
            result.moved += 1

    def _count(self, sample: Sample) -> None:
        record = sample.record
        self.result.clips += 1
        self._job_warnings.add(json.loads(record["warnings"]), record["id"])
        if split := record.get("split"):
            self.result.splits[split] = self.result.splits.get(split, 0) + 1
        for file in sample.files.values():
            self._scratch.run("INSERT OR IGNORE INTO contents VALUES (?)", file.sha256)

    def _list(self, files: dict[str, str]) -> None:
        sums = self._lists["SHA256SUMS"]
        for path, sha in files.items():
            sums.write(f"{sha}  {path}\n".encode())
            self._scratch.run("INSERT OR IGNORE INTO published VALUES (?)", path)

    def _is_published(self, path: str) -> bool:
        return bool(self._scratch.value("SELECT 1 FROM published WHERE path = ?", path))

    def _remove_if_unlisted(self, file: tuple[str, str | None]) -> None:
        """Delete a file if the dataset or the server has its bytes, and otherwise set it aside."""
        path, sha = file
        if self._is_published(path):
            return
        if sha and not self._scratch.value("SELECT 1 FROM contents WHERE sha = ?", sha):
            owners = self._inventory.owners_of(sha)
            if not any(self._source.can_give(one.record["job_id"], name) for one, name in owners):
                self._set_aside(path, sha, owners)
        self._holdings.delete(path)

    def _set_aside(self, path: str, sha: str, owners: list[tuple[Sample, str]]) -> None:
        """A clip takes its record along, so that a later export can bring it back."""
        if not owners:  # The file was edited or damaged.
            self._holdings.keep_a_copy(path, sha)
        for sample, name in reversed(owners):
            artifact = "" if name == VIDEO else f".{name}"
            file_name = f"{sample.default_name}{artifact}{sample.files[name].suffix}"
            self._holdings.keep_a_copy(path, sha, file_name)
            if name == VIDEO:
                record = f"{REMOVED}/{sha[:12]}-{sample.default_name}.json"
                self._destination.write(record, to_line(sample.record))
