"""A sample is one clip of a dataset: the record that describes it, and the files that it names."""

import dataclasses
import hashlib
import json
import math
import mimetypes
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple, Self, TypedDict

from pydantic import ValidationError

from ...spec.batch import DEFAULT_SCORE, BatchRow
from ...spec.job import ACTIONS, VIDEO, CameraClip, Job, camera_artifact
from ...spec.jsontext import as_text
from ...spec.views import prompt_of
from ..episodes.description import NOTE, EpisodeNote

Cell = str | int | float | bool | None
"""A value in one of a dataset's columns."""

TRAIN = "train"
VALIDATION_SPLITS = ("val", "valid", "validation", "dev")
TEST_SPLITS = ("test", "testing", "eval", "evaluation")
SPLITS = (TRAIN, "training", *VALIDATION_SPLITS, *TEST_SPLITS)
"""The names that `datasets` knows. It would silently drop a split with any other."""
_FIELDS_OF_RELEASE_3 = ("scores", "fidelity", "attachments", "camera_group", "camera_clips")
OPTIONAL_FIELDS = ("upsampled_prompt", "actions", "score", "verdict", *_FIELDS_OF_RELEASE_3)
"""reelq's own columns that a dataset has only if one of its samples has a value for them."""
UNDECODED = ".bytes"
"""In a shard, this ending keeps readers from decoding an artifact that some samples lack."""

_NOT_FETCHED = ""
"""The value of `actions` until the export has fetched the job's actions."""
_MAX_ID_CHARACTERS = 60
_ATTACHED = "attachments/"
"""An attachment's name among a sample's files is this and then its column."""
_MAX_LABEL_CHARACTERS = 40
_CAMERA = camera_artifact("")
"""A camera's name among a sample's files is this and then the camera."""
_NUMBERED_PATH = re.compile(r"(?:.*/)?(?:file-)?([0-9]{3,12})(?:-[\w-]*)?\.(?:mp4|png)")


class File(NamedTuple):
    """A file of a dataset, or a member of a shard."""

    path: str
    sha256: str

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path.removesuffix(UNDECODED)).suffix


class CameraRecord(TypedDict):
    """One camera in a sample's column `camera_clips`."""

    prompt: str
    width: int
    height: int
    sha256: str
    flag: str
    fidelity: dict[str, float | None] | None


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
    def group(self) -> str | None:
        """What it shares with the other cameras of its scene and look."""
        return str(self.columns.get("camera_group") or "") or None

    @property
    def variant(self) -> str:
        """A key that only those clips share which are kept or dropped together."""
        return variant_of(self.group, self.output_index) if self.group else str(self.row_number)

    @cached_property
    def episode(self) -> EpisodeNote | None:
        """The note on its episode, if it is a restyled camera of a LeRobot dataset."""
        try:
            return EpisodeNote.model_validate(self.user_metadata.get(NOTE)) if self.group else None
        except ValidationError:
            return None

    @property
    def attachments(self) -> dict[str, dict[str, str]]:
        """The `file_name`, `sha256`, `id` and original `name` of each attachment, by its column."""
        return self._object_in("attachments")

    @property
    def camera_clips(self) -> dict[str, CameraRecord]:
        """What is known of each camera's clip, by its name, if the job has `views`."""
        return self._object_in("camera_clips")

    @property
    def camera_paths(self) -> dict[str, str]:
        """The columns that hold the paths of its cameras' clips, which `datasets` then decodes."""
        return {
            f"{name.removeprefix(_CAMERA)}_file_name": file.path
            for name, file in self.files.items()
            if is_camera(name)
        }

    def score(self, name: str) -> float | None:
        if name == DEFAULT_SCORE:
            score = self.columns.get("score")
        else:
            score = self._object_in("scores").get(name, {}).get("score")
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
        parts = [f"{self.row_number:07d}"]
        if words:
            parts.append(_unlike_a_split(words))
        if self.output_index:
            parts.append(str(self.output_index))
        return "-".join(parts)

    @cached_property
    def files(self) -> dict[str, File]:
        """The clip, the job's other artifacts and the row's attachments, by name."""
        files = {VIDEO: File(self.file_name, self.sha256)}
        for name, artifact in json.loads(self.artifacts).items():
            files[name] = File(artifact["file_name"], artifact["sha256"])
        for column, attachment in self.attachments.items():
            files[attachment_key(column)] = File(attachment["file_name"], attachment["sha256"])
        return files

    def with_files(self, files: Mapping[str, File]) -> Self:
        artifacts = {
            name: {"file_name": file.path, "sha256": file.sha256}
            for name, file in files.items()
            if name != VIDEO and not is_attachment(name)
        }
        attachments = {
            column: attachment | {"file_name": files[attachment_key(column)].path}
            for column, attachment in self.attachments.items()
            if attachment_key(column) in files
        }
        sample = replace(self, file_name=files[VIDEO].path, artifacts=to_json(artifacts))
        sample = sample.with_columns(**sample.camera_paths)
        return sample._with_object("attachments", attachments)

    def route_of(self, name: str) -> str:
        """Return where the server has one of its files."""
        if is_attachment(name):
            return f"/uploads/{self.attachments[name.removeprefix(_ATTACHED)]['id']}"
        return f"/jobs/{self.job_id}/artifacts/{name}"

    def with_only(self, is_held: Callable[[str], bool]) -> Self | None:
        """Return the sample with only the files whose SHA-256 is held. None if its clip is not."""
        files = {name: file for name, file in self.files.items() if is_held(file.sha256)}
        return self.with_files(files) if VIDEO in files else None

    def with_columns(self, **columns: Cell) -> Self:
        return replace(self, columns={**self.columns, **columns})

    def with_values_of(self, row: BatchRow) -> Self:
        """Return the sample with its row's scores, group and attachments, where the row has any."""
        sample = self
        if row.verdict:
            rest = row.verdict.model_dump_json(exclude={"score"})
            sample = sample.with_columns(score=row.verdict.score, verdict=rest)
        if row.group:
            sample = sample.with_columns(camera_group=row.group)
        if row.attachments:
            attachments = {
                column: {"file_name": f"_{_suffix_of(file.name)}"}
                | file.model_dump(include={"sha256", "id", "name"})
                for column, file in row.attachments.items()
            }
            sample = sample._with_object("attachments", attachments)
        named = {name: verdict.model_dump() for name, verdict in row.scores.items()}
        named.pop(DEFAULT_SCORE, None)
        return sample._with_object("scores", self._object_in("scores") | named)

    def with_lost_values(self, same_clip: "Sample") -> Self:
        """Copy the actions, and scores that the server lost, from the clip's earlier record."""
        known = {}
        for name in "score", "verdict", "actions":
            if self.columns.get(name) in (None, "") and same_clip.columns.get(name) is not None:
                known[name] = same_clip.columns[name]
        scores = same_clip._object_in("scores") | self._object_in("scores")
        return self.with_columns(**known)._with_object("scores", scores)

    def _object_in(self, column: str) -> dict[str, Any]:
        return dict(json.loads(str(self.columns.get(column) or "{}")))

    def _with_object(self, column: str, value: Mapping[str, object]) -> Self:
        """Set a column of JSON text. An empty object does not add the column."""
        if not (value or self.columns.get(column)):
            return self
        return self.with_columns(
            **{column: to_json(dict(sorted(value.items()))) if value else None}
        )


FIELDS: dict[str, type] = {
    declared.name: type(declared.default)
    for declared in dataclasses.fields(Sample)
    if declared.name != "columns"
}
"""The fields that every record has, with their types."""


def sample_of(row: BatchRow, job: Job) -> Sample:
    """Return the sample of a finished job. Its paths are only suffixes until it is planned."""
    assert job.output and job.provenance
    output = job.output
    columns: dict[str, Cell] = {}
    if job.upsampled_prompt:
        columns["upsampled_prompt"] = to_json(job.upsampled_prompt)
    if ACTIONS in job.artifacts:
        columns["actions"] = _NOT_FETCHED
    if job.fidelity:
        columns["fidelity"] = job.fidelity.model_dump_json()
    if job.views:
        cameras = {camera: _camera_record(clip) for camera, clip in job.views.items()}
        columns["camera_clips"] = to_json(cameras)
    sample = Sample(
        id=row.id,
        output_index=row.output_index,
        row_number=row.number,
        prompt=as_text(prompt_of(job.request)),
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
    return sample.with_files(files).with_values_of(row)


def _camera_record(clip: CameraClip) -> CameraRecord:
    return CameraRecord(
        prompt=as_text(clip.prompt),
        width=clip.width,
        height=clip.height,
        sha256=clip.sha256,
        flag=clip.flag or "",
        fidelity=clip.fidelity.model_dump() if clip.fidelity else None,
    )


def variant_of(group: str, output_index: int) -> str:
    return f"{output_index} {group}"


def missing_cameras(samples: Iterable[Sample]) -> list[str]:
    """Return the restyled cameras that these samples of one episode lack."""
    notes = [sample.episode for sample in samples if sample.episode]
    expected = {camera for note in notes for camera in note.restyled}
    return sorted(expected - {note.camera for note in notes})


def attachment_key(column: str) -> str:
    return _ATTACHED + column


def is_attachment(name: str) -> bool:
    return name.startswith(_ATTACHED)


def is_camera(name: str) -> bool:
    return name.startswith(_CAMERA)


def label_of(name: str) -> str:
    """Return the word that stands for an artifact or an attachment in the name of its file."""
    if is_camera(name):
        return _unlike_a_split(name.removeprefix(_CAMERA))
    if not is_attachment(name):
        return name
    column = name.removeprefix(_ATTACHED)
    label = re.sub(r"[^a-z0-9_-]+", "_", column.lower())[:_MAX_LABEL_CHARACTERS]
    if label != column:  # Two columns may differ only in what is lost here.
        label += "-" + hashlib.sha256(column.encode()).hexdigest()[:6]
    return _unlike_a_split(label)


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
    # Release 3 was the first to write `geometry`. Before it, these were a user's own columns.
    if "geometry" not in json.loads(fields.get("provenance", "{}")):
        for name in _FIELDS_OF_RELEASE_3:
            columns.pop(name, None)
    return Sample(**fields, columns=columns)


def _unlike_a_split(words: str) -> str:
    """Capitalise the words that `datasets` would take for the names of splits in lower case."""
    return re.sub(r"train|val|dev|test", lambda word: word[0].capitalize(), words)


def _suffix_of(name: str) -> str:
    suffix = re.search(r"\.[a-z0-9]{1,10}$", name.lower())
    return suffix[0] if suffix and suffix[0] != UNDECODED else ".bin"


def _is_safe(file: File) -> bool:
    """Whether a file lies inside the export, which that of an edited record may not."""
    inside = all(re.fullmatch(r"[^.\\:\0][^\\:\0]*", part) for part in file.path.split("/"))
    return inside and bool(re.fullmatch("[0-9a-f]{64}", file.sha256))
