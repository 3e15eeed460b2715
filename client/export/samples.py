"""A sample is a clip in a dataset, with its file name and the record that describes it."""

import json
import re
from collections.abc import Iterable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...spec.batch import BatchRow
from ...spec.job import Job
from .files import sha256_of

# `datasets` makes a split of the files that have one of these in their name, and drops the rest.
_SPLIT_WORDS = re.compile(r"train|val|dev|test")
_MOST_OF_AN_ID = 60
_FILE_NAME = re.compile(r"([0-9]{7,12}(-[\w-]*)?|file-[0-9]{3,12})\.(mp4|png)")


@dataclass(frozen=True)
class Sample:
    record: dict[str, Any]
    job: Job | None = None
    """None for a sample that was read from the folder."""

    @property
    def path(self) -> str:
        return str(self.record["file_name"])

    @property
    def file_name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def key(self) -> str:
        return self.file_name.partition(".")[0]

    @property
    def number(self) -> int:
        return int(self.key.removeprefix("file-").partition("-")[0])

    @property
    def flagged(self) -> bool:
        return bool(self.record.get("flag"))

    @property
    def sha256(self) -> str:
        return str(self.record["sha256"])


def parse_sample(document: bytes) -> Sample | None:
    """None if the document is not a record that an export wrote."""
    with suppress(ValueError, LookupError, TypeError):
        sample = Sample(json.loads(document))
        if _FILE_NAME.fullmatch(sample.file_name) and sample.sha256:
            return sample
    return None


def intact(documents: Iterable[bytes], folder: Path, threads: Executor) -> list[Sample]:
    """The samples of those records whose clips are in the folder, with the right checksum."""
    samples = list(filter(None, map(parse_sample, documents)))
    digests = threads.map(sha256_of, [folder / sample.file_name for sample in samples])
    return [each for each, digest in zip(samples, digests, strict=True) if digest == each.sha256]


def key_of(row: BatchRow) -> str:
    """A row's file name without its suffix. The number makes it unique; the id is for people."""
    words = re.sub(r"[^A-Za-z0-9_-]+", "_", row.id)[:_MOST_OF_AN_ID].strip("_")
    words = _SPLIT_WORDS.sub(lambda word: word[0].capitalize(), words)
    return "-".join(filter(None, (f"{row.number:07d}", words, str(row.output_index or ""))))


def sample_of(row: BatchRow, job: Job, path: str) -> Sample:
    """Each field has one type in all records, because Arrow reads them as a table."""
    assert job.output and job.provenance
    prompt, output = job.request["prompt"], job.output
    record = {
        "file_name": f"{path}.{'png' if output.num_frames == 1 else 'mp4'}",
        "id": row.id,
        "output_index": row.output_index,
        "prompt": prompt if isinstance(prompt, str) else to_json(prompt),
        "seed": job.request["seed"],
        **output.model_dump(include={"width", "height", "num_frames", "fps", "bytes", "sha256"}),
        "flag": row.reason.code if row.reason else "",
        "job_id": job.id,
        "metadata": to_json(job.metadata or {}),
        "provenance": job.provenance.model_dump_json(),
    }
    return Sample(record, job.model_copy(update={"request": {}, "provenance": None}))


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
