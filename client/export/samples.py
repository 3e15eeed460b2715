"""A clip as it stands in a dataset: its name, and the record that goes with it."""

import json
import re
from dataclasses import dataclass
from typing import Any

from ...spec.batch import BatchRow
from ...spec.job import Job

# `datasets` makes a split of the files that have one of these in their name, and drops the rest.
_SPLIT_WORDS = re.compile(r"train|val|dev|test")
_MOST_OF_AN_ID = 60


@dataclass(frozen=True)
class Sample:
    record: dict[str, Any]
    job: Job | None = None
    """None for a clip of an earlier export that the server no longer has."""

    @property
    def file_name(self) -> str:
        return str(self.record["file_name"]).rpartition("/")[2]

    @property
    def sha256(self) -> str:
        return str(self.record["sha256"])


def key_of(row: BatchRow) -> str:
    """The number makes it unique on any file system, so the id is only there to be recognised."""
    words = re.sub(r"[^A-Za-z0-9_-]+", "_", row.id)[:_MOST_OF_AN_ID].strip("_")
    words = _SPLIT_WORDS.sub(lambda word: word[0].capitalize(), words)
    return "-".join(filter(None, (f"{row.number:07d}", words, str(row.output_index or ""))))


def sample_of(row: BatchRow, job: Job, folder: str) -> Sample:
    """Every value has the same type in every row, or Arrow could not read them as a table."""
    assert job.output and job.provenance
    prompt, output = job.request["prompt"], job.output
    record = {
        "file_name": f"{folder}{key_of(row)}.{'png' if output.num_frames == 1 else 'mp4'}",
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
