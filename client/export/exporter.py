"""One pass over a batch's ended rows, which brings a folder up to date with them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ...spec.batch import Batch, BatchRow
from ...spec.errors import ReelqError
from ...spec.job import Failure, Job
from ..errors import ApiError
from .files import replacing, sha256_of
from .folder import Format, claim
from .layout import Layout
from .left_out import LeftOut
from .samples import Sample, key_of, sample_of
from .videofolder import VideoFolder
from .webdataset import WebDataset

DOWNLOAD_FAILED = "download_failed"
_DOWNLOADS_AT_ONCE = 8
_GONE = Failure(code="deleted", message="Neither the server nor this folder has the clip any more")

Download = Callable[[Job, Path], Path]


@dataclass(frozen=True)
class Exported:
    clips: int
    downloaded: int
    """Of those clips, the ones that the folder lacked."""
    left_out: dict[str, int]
    """Rows by reason. `left_out.csv` lists them."""
    unfinished: int
    """Rows that are still to come."""


def export(
    batch: Batch,
    rows: Iterable[BatchRow],
    download: Download,
    folder: Path,
    format: Format,
    shard_size: int | None,
    include_flagged: bool,
    on_progress: Callable[[int], None],
) -> Exported:
    """The lists at the top of the folder are replaced last, and only if all went well."""
    try:
        with ExitStack() as stack:
            shard_size = stack.enter_context(claim(folder, batch, format, shard_size))
            left_out = LeftOut(stack.enter_context(replacing(folder / "left_out.csv")))
            sums = stack.enter_context(replacing(folder / "SHA256SUMS"))
            threads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
            stack.callback(threads.shutdown, cancel_futures=True)
            fetcher = _Fetcher(download, threads, left_out, on_progress)
            layout: Layout
            if format == "webdataset":
                layout = WebDataset(folder, fetcher.fetch, shard_size)
            else:
                layout = VideoFolder(folder, fetcher.fetch, stack)

            stale, seen = layout.groups_on_disk(), 0
            for group, some in itertools.groupby(rows, lambda row: row.number // layout.group_rows):
                before = left_out.counts.total()
                samples = list(_samples(some, layout, group, include_flagged, left_out))
                seen += len(samples) + left_out.counts.total() - before
                files = layout.write(group, samples)
                sums.writelines(f"{sha256}  {name}\n".encode() for name, sha256 in files.items())
                stale.discard(group)
                fetcher.advance_to(seen)
            for group in stale:
                layout.write(group, [])
    except OSError as error:
        raise ReelqError(f"Cannot write {error.filename or folder}: {error.strerror}") from None
    clips = seen - left_out.counts.total()
    return Exported(clips, fetcher.downloaded, dict(left_out.counts), max(batch.rows - seen, 0))


def _samples(
    rows: Iterable[BatchRow], layout: Layout, group: int, include_flagged: bool, left_out: LeftOut
) -> Iterator[Sample]:
    for row in rows:
        sample = None
        if row.job and row.job.output:
            sample = sample_of(row, row.job, layout.folder_of(group))
        elif row.status == "deleted":  # Retention on the server must not empty a dataset here.
            sample = layout.earlier(group, key_of(row))
        if sample and (include_flagged or not sample.record["flag"]):
            yield sample
        else:
            left_out.add(
                row.id, row.output_index, row.job.id if row.job else "", row.reason or _GONE
            )


class _Fetcher:
    def __init__(
        self,
        download: Download,
        threads: ThreadPoolExecutor,
        left_out: LeftOut,
        on_progress: Callable[[int], None],
    ) -> None:
        self._download, self._threads = download, threads
        self._left_out, self._on_progress = left_out, on_progress
        self._done = self.downloaded = 0

    def fetch(self, samples: list[Sample], folder: Path) -> list[Sample]:
        results = self._threads.map(lambda sample: self._fetch_one(sample, folder), samples)
        present = []
        for sample, result in zip(samples, results, strict=True):
            if isinstance(result, Failure):
                record = sample.record
                self._left_out.add(record["id"], record["output_index"], record["job_id"], result)
            else:
                present.append(sample)
                self.downloaded += result
            self.advance_to(self._done + 1)
        return present

    def advance_to(self, done: int) -> None:
        self._done = done
        self._on_progress(done)

    def _fetch_one(self, sample: Sample, folder: Path) -> bool | Failure:
        """Whether the clip had to be downloaded, or why it cannot be had."""
        if sha256_of(path := folder / sample.file_name) == sample.sha256:
            return False
        if sample.job is None:
            return _GONE
        try:
            self._download(sample.job, path)
        except ApiError as error:
            if error.status != 404 and error.code != "checksum_mismatch":
                raise  # Not about this one clip.
            return Failure(code=DOWNLOAD_FAILED, message=error.message)
        return True
