"""Brings a folder up to date with a batch, in one pass over the rows that have ended.

The folder may hold the only copy of a clip. So a clip leaves it only when its row's new clip has
arrived, or when the user asks for flagged clips to be left out.
"""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from pathlib import Path

from ...spec.actions import Actions
from ...spec.batch import Batch, BatchRow
from ...spec.errors import ReelqError
from ...spec.job import ACTIONS, Failure, Job
from .files import replacing, sha256_of
from .folder import Format, claim
from .journal import Journal
from .layout import Layout
from .left_out import LeftOut
from .samples import Sample, intact, sample_of
from .videofolder import VideoFolder
from .webdataset import WebDataset

DOWNLOAD_FAILED = "download_failed"
DELETED = Failure(
    code="deleted",
    message="The server no longer has the clip: its job was deleted, by its owner or by retention",
)
_DOWNLOADS_AT_ONCE = 8

Download = Callable[[Job, Path], Failure | None]
"""Saves a job's clip, or returns why this one clip cannot be had."""
FetchActions = Callable[[Job], Actions | Failure]


@dataclass
class Exported:
    """What an export did. Each list holds the `file_name` of clips."""

    clips: int = 0
    """How many clips the dataset now has."""
    downloaded: int = 0
    """How many of those the folder lacked."""
    left_out: dict[str, int] = field(default_factory=dict)
    """How many rows ended without a clip to export, by reason. `left_out.csv` lists them."""
    unfinished: int = 0
    """How many rows have yet to end."""
    replaced: list[str] = field(default_factory=list)
    """Removed, because their row's new clip has taken their place."""
    removed: list[str] = field(default_factory=list)
    """Removed, because they are flagged and `include_flagged` was False."""
    outdated: list[str] = field(default_factory=list)
    """Kept, although their row has another job now, until that job gives a clip."""
    only_here: list[str] = field(default_factory=list)
    """Kept, although the server no longer has them."""


def export(
    batch: Batch,
    rows: Iterable[BatchRow],
    download: Download,
    fetch_actions: FetchActions,
    folder: Path,
    format: Format,
    shard_size: int | None,
    include_flagged: bool | None,
    on_progress: Callable[[int], None],
) -> Exported:
    """The lists at the top of the folder are replaced last, and only if all went well."""
    journal = Journal(folder)
    try:
        with claim(folder, batch, format, shard_size) as shard_size:
            with ExitStack() as stack:
                left_out = LeftOut(stack.enter_context(replacing(folder / "left_out.csv")))
                sums = stack.enter_context(replacing(folder / "SHA256SUMS"))
                threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
                stack.callback(threads.shutdown, cancel_futures=True)
                layout: Layout
                if format == "webdataset":
                    layout = WebDataset(folder, shard_size)
                elif format == "lerobot":
                    from .lerobot import LeRobot  # NumPy is slow to import.

                    layout = LeRobot(folder, threads, stack)
                else:
                    layout = VideoFolder(folder, threads, stack)
                run = _Run(
                    batch,
                    layout,
                    journal,
                    left_out,
                    threads,
                    download,
                    fetch_actions,
                    include_flagged,
                    on_progress,
                )
                on_disk = layout.groups_on_disk() | journal.groups()
                for group, some in _by_group(rows, layout.rows_per_group, on_disk):
                    sums.writelines(_checksum_lines(run.update(group, some)))
                sums.writelines(_checksum_lines(layout.finish()))
            journal.clear()
    except OSError as error:
        raise ReelqError(f"Cannot write {error.filename or folder}: {error.strerror}") from None
    run.result.left_out = dict(left_out.counts)
    run.result.unfinished = max(batch.rows - run.rows_seen, 0)
    return run.result


def _checksum_lines(files: dict[str, str]) -> Iterator[bytes]:
    return (f"{sha}  {name}\n".encode() for name, sha in files.items())


def _by_group(
    rows: Iterable[BatchRow], size: int, on_disk: set[int]
) -> Iterator[tuple[int, Iterator[BatchRow]]]:
    """Each group that has rows or files, in order, with its rows."""
    streams: list[Iterable[tuple[int, BatchRow | None]]] = [
        ((group, None) for group in sorted(on_disk)),
        ((row.number // size, row) for row in rows),
    ]
    for group, pairs in itertools.groupby(heapq.merge(*streams, key=itemgetter(0)), itemgetter(0)):
        yield group, (row for _, row in pairs if row)


@dataclass
class _Run:
    batch: Batch
    layout: Layout
    journal: Journal
    left_out: LeftOut
    threads: Executor
    download: Download
    fetch_actions: FetchActions
    include_flagged: bool | None
    on_progress: Callable[[int], None]
    result: Exported = field(default_factory=Exported)
    rows_seen: int = 0

    def update(self, group: int, rows: Iterable[BatchRow]) -> dict[str, str]:
        """Bring one group up to date. Returns the SHA-256 of each of its files."""
        folder = self.layout.download_folder(group)
        found = self.layout.read(group) + intact(self.journal.lines(group), folder, self.threads)
        had = {sample.key: sample for sample in found}
        usable = {
            key: sample
            for key, sample in had.items()
            if not (sample.flagged and self.include_flagged is False)
        }
        wanted, deleted = self._choose(rows, usable)
        current = self._fetch(group, self._with_actions(wanted, usable), usable)

        for key, old in had.items():
            if key in current:
                if current[key].sha256 != old.sha256:
                    self.result.replaced.append(old.path)
            elif key not in usable:
                self.result.removed.append(old.path)
            # A database that was restored from a backup may not know the row at all.
            elif key in deleted or old.number >= self.batch.rows:
                self.result.only_here.append(old.path)
            else:
                self.result.outdated.append(old.path)
        samples = sorted((usable | current).values(), key=attrgetter("number", "key"))
        self.result.clips += len(samples)
        names = {sample.file_name for sample in samples}
        obsolete = [sample for sample in found if sample.file_name not in names]
        return self.layout.write(group, samples, obsolete)

    def _choose(
        self, rows: Iterable[BatchRow], had: dict[str, Sample]
    ) -> tuple[list[Sample], set[str]]:
        """The samples of the rows that belong in the dataset, and the keys of deleted rows."""
        wanted, deleted = [], set()
        for row in rows:
            self.rows_seen += 1
            path = self.layout.path_of(row)
            old = had.get(path.rpartition("/")[2])
            with_flag = self.include_flagged or (old and old.flagged)
            if row.job and (row.status == "succeeded" or (row.status == "flagged" and with_flag)):
                if reason := self.layout.refusal(sample := sample_of(row, row.job, path)):
                    self._leave_out(sample, reason)
                else:
                    wanted.append(sample)
            elif row.job and row.reason:
                self.left_out.add(row.id, row.output_index, row.job.id, row.reason)
            elif old:
                deleted.add(old.key)
            else:
                self.left_out.add(row.id, row.output_index, "", DELETED)
        return wanted, deleted

    def _leave_out(self, sample: Sample, reason: Failure) -> None:
        record = sample.record
        self.left_out.add(record["id"], record["output_index"], record["job_id"], reason)

    def _with_actions(self, wanted: list[Sample], had: dict[str, Sample]) -> list[Sample]:
        """Add to each record its job's actions, if it has any. Leaves out those that fail."""

        def add(sample: Sample) -> Failure | None:
            assert sample.job
            old = had[sample.key].record if sample.key in had else {}
            if old.get("job_id") == sample.job.id and "actions" in old:
                sample.record["actions"] = old["actions"]
            elif isinstance(fetched := self.fetch_actions(sample.job), Failure):
                return fetched
            else:
                sample.record["actions"] = fetched.model_dump_json()
            return None

        acting = [sample for sample in wanted if sample.job and ACTIONS in sample.job.artifacts]
        failed = set()
        for sample, failure in zip(acting, self.threads.map(add, acting), strict=True):
            if failure:
                self._leave_out(sample, failure)
                failed.add(sample.key)
        return [sample for sample in wanted if sample.key not in failed]

    def _fetch(self, group: int, wanted: list[Sample], had: dict[str, Sample]) -> dict[str, Sample]:
        """Download the clips that the folder lacks. Returns the samples whose clips it now has."""
        present = {
            sample.key: sample
            for sample in wanted
            if sample.key in had and had[sample.key].sha256 == sample.sha256
        }
        missing = [sample for sample in wanted if sample.key not in present]
        folder = self.layout.download_folder(group)
        if missing:
            self.journal.add(group, missing)
            folder.mkdir(parents=True, exist_ok=True)
        results = self.threads.map(lambda sample: self._fetch_one(sample, folder), missing)
        for to_go, sample, result in zip(range(len(missing), 0, -1), missing, results, strict=True):
            if isinstance(result, Failure):
                self._leave_out(sample, result)
            else:
                present[sample.key] = sample
                self.result.downloaded += result
            self.on_progress(self.rows_seen - to_go + 1)
        self.on_progress(self.rows_seen)
        return present

    def _fetch_one(self, sample: Sample, folder: Path) -> bool | Failure:
        """Whether the clip had to be downloaded, or why it cannot be had."""
        assert sample.job
        if sha256_of(path := folder / sample.file_name) == sample.sha256:
            return False
        return self.download(sample.job, path) or True
