"""A row of the `jobs` table as a typed record. The table's declaration explains the columns."""

from dataclasses import dataclass, fields
from datetime import datetime
from operator import attrgetter
from typing import Any, Self, TypedDict

from ....spec.job import VIDEO, Status
from ....spec.request import Priority
from ..database import Row


class StoredArtifact(TypedDict):
    key: str
    sha256: str
    bytes: int
    content_type: str


@dataclass(slots=True)
class JobRecord:
    id: str
    status: Status
    lane_id: int
    place: int
    pool: str
    priority: Priority
    tenant: str
    request: str
    request_negative: str | None
    recipe: str | None
    recipe_negative: str | None
    recipe_binding: str | None
    idempotency_key: str | None
    request_digest: str | None
    webhook_url: str | None
    work: float | None
    need_tokens: int | None
    need_pixels: int | None
    step: int
    steps: int | None
    attempt: int
    attempts: int
    deferrals: int
    furthest_step: int | None
    furthest_attempt: int | None
    not_before: datetime | None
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
    input: str | None
    awaited_until: datetime | None
    upsampling: str | None
    upsampled_prompt: str | None
    upsampled_by: str | None
    token_id: str | None
    start_by: datetime | None
    release: int

    @classmethod
    def of(cls, row: Row) -> Self:
        """From a result that has all of the table's columns, and perhaps others."""
        return cls(*_columns_of(row))

    @property
    def awaits_prompt(self) -> bool:
        return self.status == "queued" and self.place < 0

    @property
    def has_advanced(self) -> bool:
        """Whether the latest attempt has saved a state beyond that of any before it."""
        return self.furthest_attempt == self.attempt

    @property
    def layout(self) -> str:
        """The layout of the replica that last claimed the job, or empty if none has."""
        return self.provenance["layout"] if self.provenance else ""

    @property
    def files(self) -> dict[str, StoredArtifact]:
        """The job's artifacts, also if it ended before they had a column."""
        if self.artifacts or not (self.output and self.output_key):
            return self.artifacts or {}
        video = StoredArtifact(
            key=self.output_key,
            sha256=self.output["sha256"],
            bytes=self.output["bytes"],
            content_type="image/png" if self.output_key.endswith(".png") else "video/mp4",
        )
        return {VIDEO: video}


_columns_of = attrgetter(*(field.name for field in fields(JobRecord)))
