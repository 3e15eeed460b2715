"""A row of the `jobs` table as a typed record. The table's declaration explains the columns."""

from dataclasses import dataclass, fields
from datetime import datetime
from operator import attrgetter
from typing import Any, Self, TypedDict

from ....spec.job import VIDEO, Status
from ....spec.request import Priority
from ..database import Row


class StoredArtifact(TypedDict):
    """A file that a job has made, under its key in the store."""

    key: str
    sha256: str
    bytes: int
    content_type: str


@dataclass(slots=True)
class JobRecord:
    """One row of `jobs`. A test holds these fields to the table's columns."""

    id: str
    status: Status

    lane_id: int
    place: int
    pool: str
    priority: Priority
    tenant: str
    not_before: datetime | None
    start_by: datetime | None
    awaited_until: datetime | None

    request: str
    request_negative: str | None
    recipe: str | None
    recipe_negative: str | None
    recipe_binding: str | None
    release: int
    input: str | None
    """The upload that the clip starts from. The columns of its controls have no field here."""
    webhook_url: str | None
    idempotency_key: str | None
    request_digest: str | None
    retry_of: str | None
    token_id: str | None

    work: float | None
    need_tokens: int | None
    need_pixels: int | None
    steps: int | None

    awaits_prompt: bool
    upsampling_key: str | None
    upsampling_due_at: datetime | None
    upsampling_failures: int
    upsampling_warning: str | None
    upsampled_prompt: str | None
    upsampled_by: str | None

    attempt_number: int
    attempts_used: int
    deferrals: int
    furthest_step: int | None
    furthest_attempt: int | None
    step: int
    replica_id: str | None
    claimed_at: datetime | None
    lease_until: datetime | None
    attempt_gpu_seconds: float
    gpu_seconds: float
    busy_until: datetime | None

    provenance: dict[str, Any] | None
    warnings: list[str] | None
    intake_warnings: list[str] | None
    timings: dict[str, float] | None
    output_key: str | None
    output: dict[str, Any] | None
    artifacts: dict[str, StoredArtifact] | None
    error_code: str | None
    error_message: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @classmethod
    def of(cls, row: Row) -> Self:
        """Read a result that has all of the table's columns, and perhaps others."""
        return cls(*_columns_of(row))

    @property
    def has_advanced(self) -> bool:
        """Whether the latest attempt has saved a state beyond that of any before it."""
        return self.furthest_attempt == self.attempt_number

    @property
    def layout(self) -> str:
        """The layout of the replica that last claimed the job, or empty if none has."""
        return self.provenance["layout"] if self.provenance else ""

    @property
    def files(self) -> dict[str, StoredArtifact]:
        """The job's artifacts, also if it ended before they had a column."""
        if self.artifacts:
            return self.artifacts
        if not (self.output and self.output_key):
            return {}
        video = StoredArtifact(
            key=self.output_key,
            sha256=self.output["sha256"],
            bytes=self.output["bytes"],
            content_type="image/png" if self.output_key.endswith(".png") else "video/mp4",
        )
        return {VIDEO: video}


_columns_of = attrgetter(*(field.name for field in fields(JobRecord)))
