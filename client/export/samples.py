"""A sample is one clip of a dataset: the record that describes it, and the files that it names."""

import dataclasses
import json
import math
import mimetypes
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self

from ...spec.batch import BatchRow, Verdict
from ...spec.job import ACTIONS, VIDEO, Job

Cell = str | int | float | bool | None
"""A value in one of a dataset's columns."""

TRAIN = "train"
VALIDATION_SPLITS = ("val", "valid", "validation", "dev")
TEST_SPLITS = ("test", "testing", "eval", "evaluation")
SPLITS = (TRAIN, "training", *VALIDATION_SPLITS, *TEST_SPLITS)
"""The names that `datasets` knows. It would silently drop a split with any other."""
OPTIONAL_FIELDS = ("upsampled_prompt", "actions", "score", "verdict")
"""reelq's own columns that a dataset has only if one of its samples has a value for them."""
UNDECODED = ".bytes"
"""In a shard, this ending keeps readers from decoding an artifact that some samples lack."""

_NOT_FETCHED = ""
"""The value of `actions` until the export has fetched the job's actions."""
_MAX_ID_CHARACTERS = 60
_NUMBERED_PATH = re.compile(r"(?:.*/)?(?:file-)?([0-9]{3,12})(?:-[\w-]*)?\.(?:mp4|png)")


class File(NamedTuple):
    """A file of a dataset, or a member of a shard."""

    path: str
    sha256: str

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path.removesuffix(UNDECODED)).suffix


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One line of `metadata.jsonl`, whose keys are written in this order.

    Arrow reads the records as a table, so each field has one type, and nested values are JSON text.
    The defaults stand in for the fields that an earlier release did not write.
    """

    file_name: str = ""
    id: str = ""
    output_index: int = 0
    row_number: int = 0
    prompt: str = ""
    seed: int = 0
    width: int = 0
    height: int = 0
    num_frames: int = 0
    fps: float = 0.0
    bytes: int = 0
    sha256: str = ""
    flag: str = ""
    job_id: str = ""
    first_job_id: str = ""
    """What identifies the clip on the server, whichever job has made it."""
    metadata: str = "{}"
    request: str = "{}"
    sources: str = "{}"
    provenance: str = "{}"
    warnings: str = "[]"
    artifacts: str = "{}"
    columns: Mapping[str, Cell] = field(default_factory=dict)
    """The keys that vary between datasets: the optional fields, the user's columns and `split`."""

    def record(self) -> dict[str, Cell]:
        """Return the flat record, as a dataset holds it."""
        return {name: getattr(self, name) for name in FIELDS} | dict(self.columns)

    @property
    def has_split(self) -> bool:
        return "split" in self.columns

    @property
    def split(self) -> str:
        return str(self.columns.get("split", TRAIN))

    @property
    def score(self) -> float | None:
        score = self.columns.get("score")
        return score if isinstance(score, int | float) else None

    @property
    def actions(self) -> str:
        """The job's `Actions` as JSON, or an empty text."""
        return str(self.columns.get("actions") or "")

    @property
    def needs_actions(self) -> bool:
        """Whether its job has actions that the export has yet to fetch."""
        return self.columns.get("actions") == _NOT_FETCHED

    @property
    def user_metadata(self) -> dict[str, Any]:
        return dict(json.loads(self.metadata))

    @property
    def recipe(self) -> dict[str, Any]:
        """The resolved request, in the form of the release that made the clip."""
        return dict(json.loads(self.provenance).get("request", {}))

    @property
    def default_name(self) -> str:
        """The clip's name without a suffix. The number makes it unique; the id is for people."""
        words = re.sub(r"[^A-Za-z0-9_-]+", "_", self.id)[:_MAX_ID_CHARACTERS].strip("_")
        # In lower case, `datasets` would take these words for the names of splits.
        words = re.sub(r"train|val|dev|test", lambda word: word[0].capitalize(), words)
        parts = [f"{self.row_number:07d}"]
        if words:
            parts.append(words)
        if self.output_index:
            parts.append(str(self.output_index))
        return "-".join(parts)

    @cached_property
    def files(self) -> dict[str, File]:
        """The clip and the job's other artifacts, by name."""
        files = {VIDEO: File(self.file_name, self.sha256)}
        for name, artifact in json.loads(self.artifacts).items():
            files[name] = File(artifact["file_name"], artifact["sha256"])
        return files

    def with_files(self, files: Mapping[str, File]) -> Self:
        artifacts = {
            name: {"file_name": file.path, "sha256": file.sha256}
            for name, file in files.items()
            if name != VIDEO
        }
        return replace(self, file_name=files[VIDEO].path, artifacts=to_json(artifacts))

    def with_only(self, is_held: Callable[[str], bool]) -> Self | None:
        """Return the sample with only the files whose SHA-256 is held. None if its clip is not."""
        files = {name: file for name, file in self.files.items() if is_held(file.sha256)}
        return self.with_files(files) if VIDEO in files else None

    def with_columns(self, **columns: Cell) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def with_verdict(self, verdict: Verdict | None) -> Self:
        if verdict is None:
            return self
        rest = verdict.model_dump_json(exclude={"score"})
        return self.with_columns(score=verdict.score, verdict=rest)


FIELDS: dict[str, type] = {
    declared.name: type(declared.default)
    for declared in dataclasses.fields(Sample)
    if declared.name != "columns"
}
"""The fields that every record has, with their types."""


def sample_of(row: BatchRow, job: Job) -> Sample:
    """Return the sample of a finished job. Its paths are only suffixes until it is planned."""
    assert job.output and job.provenance
    prompt, output = job.request["prompt"], job.output
    columns: dict[str, Cell] = {}
    if job.upsampled_prompt:
        columns["upsampled_prompt"] = to_json(job.upsampled_prompt)
    if ACTIONS in job.artifacts:
        columns["actions"] = _NOT_FETCHED
    sample = Sample(
        id=row.id,
        output_index=row.output_index,
        row_number=row.number,
        prompt=prompt if isinstance(prompt, str) else to_json(prompt),
        seed=job.request["seed"],
        width=output.width,
        height=output.height,
        num_frames=output.num_frames,
        fps=output.fps,
        bytes=output.bytes,
        sha256=output.sha256,
        flag=output.flag or "",
        job_id=job.id,
        first_job_id=row.first_job_id or job.id,
        metadata=to_json(job.metadata or {}),
        request=to_json({name: value for name, value in job.request.items() if name != "metadata"}),
        sources=to_json(row.sources),
        provenance=job.provenance.model_dump_json(),
        warnings=to_json(job.warnings),
        columns=columns,
    )
    files = {}
    for name, artifact in job.artifacts.items():
        if name != ACTIONS:
            suffix = mimetypes.guess_extension(artifact.content_type) or ".bin"
            files[name] = File(f"_{suffix}", artifact.sha256)
    files[VIDEO] = File("_.png" if output.num_frames == 1 else "_.mp4", output.sha256)
    return sample.with_verdict(row.verdict).with_files(files)


def parse_sample(document: bytes) -> Sample | None:
    """Parse a record that any release has exported. Return None if the document is not one."""
    try:
        sample = _from_record(json.loads(document))
        is_safe = all(_is_safe(file) for file in sample.files.values())
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return sample if is_safe and sample.split in SPLITS and sample.row_number >= 0 else None


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def to_line(value: object) -> bytes:
    return f"{to_json(value)}\n".encode()


def _from_record(record: dict[str, Any]) -> Sample:
    fields = {name: value for name, value in record.items() if name in FIELDS}
    columns = {name: value for name, value in record.items() if name not in FIELDS}
    fields.setdefault("first_job_id", record.get("job_id", ""))
    if "row_number" in record:
        fields["row_number"] = math.floor(record["row_number"])
    elif numbered := _NUMBERED_PATH.fullmatch(record["file_name"]):
        fields["row_number"] = int(numbered[1])  # An earlier release had it only in the name.
    else:
        raise ValueError("The record has no row number")
    for name in OPTIONAL_FIELDS:
        value = columns.get(name)
        if value == "" or (isinstance(value, float) and math.isnan(value)):
            columns[name] = None  # A shard's record has "" or NaN for a missing value.
    return Sample(**fields, columns=columns)


def _is_safe(file: File) -> bool:
    """Whether a file lies inside the export, which that of an edited record may not."""
    inside = all(re.fullmatch(r"[^.\\:\0][^\\:\0]*", part) for part in file.path.split("/"))
    return inside and bool(re.fullmatch("[0-9a-f]{64}", file.sha256))
