"""Brings a folder or bucket up to date with a batch: it makes a plan, and then carries it out."""

import itertools
import json
import os
import re
import sqlite3
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...spec.batch import JobWarning, WarningCounter
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.job import Failure
from ..cancellation import stop_if_cancelled
from ..installation import require
from .cosmos_sft import CosmosSft
from .destination import STAGING, Destination, Folder, Lists
from .journal import Journal
from .layout import Layout
from .left_out import LeftOut
from .marker import marker_for
from .options import Format, Options
from .plan import Plan
from .samples import Sample
from .slots import Slot, Slots
from .source import Source
from .videofolder import VideoFolder
from .webdataset import WebDataset

_DOWNLOADS_AT_ONCE = 8


@dataclass
class Exported:
    """What an export did. The lists from `replaced` to `only_here` hold clips' `file_name`."""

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
    outdated: list[str] = field(default_factory=list)
    """Kept, although their row has another job now, until that job gives a clip."""
    only_here: list[str] = field(default_factory=list)
    """Kept, although the server no longer has them."""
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
    """The lists at the top of the export are replaced last, and only if all went well."""
    with destination.locked(), ExitStack() as stack:
        options, inherited = marker_for(destination, source.batch, given, reset_flags)
        lists = stack.enter_context(closing(Lists(destination)))
        slots = stack.enter_context(closing(Slots()))
        threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        stack.callback(threads.shutdown, cancel_futures=True)
        layout = _layout_for(options.format)(destination, options, lists, threads)
        journal, left_out = Journal(destination), LeftOut(lists["left_out.csv"])
        plan = Plan(slots, layout, left_out, options, include_flagged)
        run = _Run(source, destination, layout, plan, journal, left_out, threads, on_progress)
        try:
            plan.add_found(layout.found(journal.samples()), source.rejections())
            plan.add_rows(source.ended_rows())
            plan.finish(source.untyped_columns())
            options.write(destination)
            run.release(slots)
        except sqlite3.OperationalError as error:
            message = f"Cannot keep the records ({error}); point TMPDIR at a disk with more room"
            raise ReelqError(message) from None
        sums = lists["SHA256SUMS"]
        for group, some in itertools.groupby(slots, lambda s: s.number // layout.rows_per_group):
            sums.write(_checksums(run.update(group, [*some], bool(options.name_pattern))))
        sums.write(_checksums(layout.finish()))
        lists.publish()
        journal.clear()
        destination.clear(STAGING)
    result = run.result
    result.left_out, result.inherited_flags = dict(left_out.counts), inherited
    result.unfinished = max(source.batch.rows - plan.rows_ended, 0)
    result.warnings = plan.warnings + layout.warnings
    result.job_warnings = run.job_warnings.counts()
    return result


def _layout_for(format: Format) -> type[Layout]:
    if format == "lerobot":
        require("lerobot", "An export for LeRobot")
        from .lerobot import LeRobot  # NumPy and pyarrow are slow to import.

        return LeRobot
    layouts: dict[Format, type[Layout]] = {"webdataset": WebDataset, "cosmos-sft": CosmosSft}
    return layouts.get(format, VideoFolder)


def _checksums(files: dict[str, str]) -> bytes:
    return "".join(f"{sha}  {name}\n" for name, sha in files.items()).encode()


@dataclass
class _Run:
    source: Source
    destination: Destination
    layout: Layout
    plan: Plan
    journal: Journal
    left_out: LeftOut
    threads: Executor
    on_progress: Callable[[int, int], None]
    result: Exported = field(default_factory=Exported)
    job_warnings: WarningCounter = field(default_factory=WarningCounter)
    done: int = 0
    total: int = 0

    def release(self, slots: Slots) -> None:
        """Remove the clips that leave, and free the names of those that get another."""
        for slot in slots:
            if had := slot.had:
                self.layout.discard(
                    self.plan.leftovers.get(slot.number, set()) - {*had.places.values()}
                )
                if slot.removal:
                    getattr(self.result, slot.removal).append(had.path)
                staying = slot.kept and self.plan.placed(had, slot.wanted or had)
                if (places := self.layout.release(had, staying)) != had.places:
                    slot.had = Sample(had.record, places)
                    slots.save(slot)
        self.total = slots.count()[0]

    def update(self, group: int, slots: list[Slot], names_are_users: bool) -> dict[str, str]:
        """Bring one group up to date. Returns the SHA-256 of each of its files."""
        slots = [slot for slot in slots if slot.sample]
        failures = [*self.threads.map(self._add_actions, slots)]
        planned = [self.plan.placed(slot.sample, slot.sample) for slot in slots if slot.sample]
        if names_are_users:
            [*self.threads.map(self._refuse_to_overwrite, slots, planned)]
        if changed := [
            sample
            for slot, sample, failure in zip(slots, planned, failures, strict=True)
            if not failure and (not slot.kept or slot.kept.record != sample.record)
        ]:
            self.journal.add(changed)
        samples = []
        results = self.threads.map(self._bring, slots, planned, failures)
        for slot, sample, result in zip(slots, planned, results, strict=True):
            if arrived := self._account_for(slot, sample, result):
                samples.append(arrived)
            stop_if_cancelled()
            self.done += 1
            self.on_progress(self.done, self.total)
        for record in (sample.record for sample in samples):
            self.job_warnings.add(json.loads(record["warnings"]), record["id"])
            if split := record.get("split"):
                self.result.splits[split] = self.result.splits.get(split, 0) + 1
        self.result.clips += len(samples)
        return self.layout.write(group, samples)

    def _add_actions(self, slot: Slot) -> Failure | None:
        if not slot.wanted or "actions" not in (record := slot.wanted.record):
            return None
        old = slot.had.record if slot.had else {}
        if old.get("job_id") == record["job_id"] and old.get("actions"):
            record["actions"] = old["actions"]
        elif isinstance(fetched := self.source.actions(record["job_id"]), Failure):
            return fetched
        else:
            record["actions"] = fetched.model_dump_json()
        return None

    def _refuse_to_overwrite(self, slot: Slot, sample: Sample) -> None:
        """Any other file under a user's name may be theirs, or a clip that they have edited."""
        ours = slot.kept and sample.path in slot.kept.places.values()
        if not ours and self.destination.digest(sample.path) not in (None, sample.sha256):
            raise InvalidRequest(
                f"{sample.path} in {self.destination} would be overwritten; move it away"
            )

    def _bring(
        self, slot: Slot, sample: Sample, failure: Failure | None
    ) -> tuple[Sample, bool] | Failure:
        """Put a sample in its place. Also returns whether a file had to be downloaded."""
        if failure:
            return failure
        had, places, downloaded = slot.kept, {}, False
        for name, file in sample.files.items():
            if had and name in had.places and had.files[name].sha256 == file.sha256:
                places[name] = had.places[name]
                continue
            places[name] = staged = sample.staged(file)
            if self.destination.digest(staged) != file.sha256:
                path, downloaded = self.destination.local(staged), True
                if failure := self.source.download(
                    sample.record["job_id"], name, file.sha256, path
                ):
                    return failure
        sample = self.layout.settle(Sample(sample.record, places))
        if had:
            self.layout.discard(
                {*had.places.values()} - {*places.values(), *sample.places.values()}
            )
        return sample, downloaded

    def _account_for(
        self, slot: Slot, planned: Sample, result: tuple[Sample, bool] | Failure
    ) -> Sample | None:
        """Note what became of a row, and return the sample that the dataset has for it."""
        had = slot.kept
        if isinstance(result, Failure):
            self.left_out.add_sample(planned, result)
            if not (had and slot.wanted):
                return None
            self.journal.add([sample := self.plan.placed(had, slot.wanted)])
            self.result.outdated.append(sample.path)
            return self.layout.settle(sample)
        (sample, downloaded), batch = result, self.source.batch
        self.result.downloaded += downloaded
        if not slot.wanted:
            # A database that was restored from a backup may not know the row at all.
            gone = slot.job_is_gone or slot.number >= batch.rows + batch.pruned
            (self.result.only_here if gone else self.result.outdated).append(sample.path)
        elif had and had.sha256 != sample.sha256:
            self.result.replaced.append(had.path)
        return sample
