"""A sample is a clip in a dataset, with the record that describes it and its other files."""

import json
import mimetypes
import pickle
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from ...spec.batch import BatchRow, Verdict
from ...spec.job import ACTIONS, VIDEO, Job

FIELDS: dict[str, Any] = {
    "file_name": "",
    "id": "",
    "output_index": 0,
    "row_number": 0,
    "prompt": "",
    "seed": 0,
    "width": 0,
    "height": 0,
    "num_frames": 0,
    "fps": 0.0,
    "bytes": 0,
    "sha256": "",
    "flag": "",
    "job_id": "",
    "first_job_id": "",
    "metadata": "{}",
    "request": "{}",
    "sources": "{}",
    "provenance": "{}",
    "warnings": "[]",
    "artifacts": "{}",
}
"""Every record has these. Each has one type, because Arrow reads the records as a table.

The values stand in for those that an older export did not write.
"""
OPTIONAL_FIELDS = ("upsampled_prompt", "actions", "score", "verdict")
UNDECODED = ".bytes"
"""In a shard, this ending keeps readers from decoding an artifact that some samples lack."""

_NUMBERED = re.compile(r"(?:.*/)?(?:file-)?([0-9]{3,12})(?:-[\w-]*)?\.(?:mp4|png)")
TRAIN = "train"
VALIDATION_SPLITS = ("val", "valid", "validation", "dev")
TEST_SPLITS = ("test", "testing", "eval", "evaluation")
SPLITS = (TRAIN, "training", *VALIDATION_SPLITS, *TEST_SPLITS)
"""The names that `datasets` knows. It would silently drop a split with any other."""
_MOST_OF_AN_ID = 60


class File(NamedTuple):
    path: str
    sha256: str

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path.removesuffix(UNDECODED)).suffix


@dataclass(frozen=True)
class Sample:
    record: dict[str, Any]

    @property
    def number(self) -> int:
        return int(self.record["row_number"])

    @property
    def path(self) -> str:
        return str(self.record["file_name"])

    @property
    def sha256(self) -> str:
        return str(self.record["sha256"])

    @property
    def first_job_id(self) -> str:
        """What identifies the clip on the server, whichever job has made it."""
        return str(self.record["first_job_id"])

    @property
    def split(self) -> str:
        return str(self.record.get("split", TRAIN))

    @property
    def score(self) -> float | None:
        return self.record.get("score")

    @property
    def default_name(self) -> str:
        return default_name(self.number, self.record["id"], self.record["output_index"])

    @cached_property
    def files(self) -> dict[str, File]:
        """The clip and the job's other artifacts, by name."""
        others = json.loads(self.record["artifacts"]).items()
        files = {name: File(file["file_name"], file["sha256"]) for name, file in others}
        return {VIDEO: File(self.path, self.sha256)} | files

    def with_files(self, files: dict[str, File]) -> Self:
        others = {
            name: {"file_name": file.path, "sha256": file.sha256}
            for name, file in files.items()
            if name != VIDEO
        }
        fields = {"file_name": files[VIDEO].path, "artifacts": to_json(others)}
        return type(self)(self.record | fields)

    def with_only(self, is_held: Callable[[str], bool]) -> Self | None:
        """The sample without the files whose SHA-256 is not held. None if its clip is not."""
        files = {name: file for name, file in self.files.items() if is_held(file.sha256)}
        return self.with_files(files) if VIDEO in files else None

    def pack(self) -> bytes:
        """The sample in a form that is small and quick, for a temporary database."""
        return zlib.compress(pickle.dumps(self.record), 1)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(pickle.loads(zlib.decompress(packed)))


def parse_sample(document: bytes) -> Sample | None:
    """None if the document is not a record that an export wrote."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(document)
        if "row_number" not in record and (match := _NUMBERED.fullmatch(record["file_name"])):
            record = record | {"row_number": int(match[1])}
        if record["row_number"] >= 0:
            for name in OPTIONAL_FIELDS:  # A shard's record has "" or NaN for a missing value.
                if record.get(name) == "" or record.get(name) != record.get(name):
                    record[name] = None
            sample = Sample(FIELDS | {"first_job_id": record.get("job_id", "")} | record)
            if sample.split in SPLITS and all(map(_is_safe, sample.files.values())):
                return sample
    return None


def sample_of(row: BatchRow, job: Job) -> Sample:
    """Its files have only their suffixes for paths, until a layout names them."""
    assert job.output and job.provenance
    prompt, output = job.request["prompt"], job.output
    request = {name: value for name, value in job.request.items() if name != "metadata"}
    record = FIELDS | {
        "id": row.id,
        "output_index": row.output_index,
        "row_number": row.number,
        "prompt": prompt if isinstance(prompt, str) else to_json(prompt),
        **({"upsampled_prompt": to_json(job.upsampled_prompt)} if job.upsampled_prompt else {}),
        "seed": job.request["seed"],
        **output.model_dump(include={"width", "height", "num_frames", "fps", "bytes", "sha256"}),
        "flag": output.flag or "",
        "job_id": job.id,
        "first_job_id": row.first_job_id or job.id,
        "metadata": to_json(job.metadata or {}),
        "request": to_json(request),
        "sources": to_json(row.sources),
        "provenance": job.provenance.model_dump_json(),
        "warnings": to_json(job.warnings),
        **({"actions": ""} if ACTIONS in job.artifacts else {}),  # The export fetches them later.
        **score_fields(row.verdict),
    }
    files = {
        name: File(f"_{mimetypes.guess_extension(file.content_type) or '.bin'}", file.sha256)
        for name, file in job.artifacts.items()
        if name != ACTIONS
    }
    clip = File("_.png" if output.num_frames == 1 else "_.mp4", output.sha256)
    return Sample(record).with_files(files | {VIDEO: clip})


def score_fields(verdict: Verdict | None) -> dict[str, Any]:
    if verdict is None:
        return {}
    return {"score": verdict.score, "verdict": verdict.model_dump_json(exclude={"score"})}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def to_line(value: object) -> bytes:
    return f"{to_json(value)}\n".encode()


def _is_safe(file: File) -> bool:
    """An edited record must not make an export move or delete a file outside of its folder."""
    inside = all(re.fullmatch(r"[^.\\:\0][^\\:\0]*", part) for part in file.path.split("/"))
    return inside and bool(re.fullmatch("[0-9a-f]{64}", file.sha256))


def default_name(number: int, row_id: str, output_index: int) -> str:
    """A clip's name without its suffix. The number makes it unique; the id is for people."""
    words = re.sub(r"[^A-Za-z0-9_-]+", "_", row_id)[:_MOST_OF_AN_ID].strip("_")
    words = re.sub(r"train|val|dev|test", lambda word: word[0].capitalize(), words)
    return "-".join(filter(None, (f"{number:07d}", words, str(output_index or ""))))
