"""The tables of batches and their rows, and the typed records that are read from them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Self, get_args

import sqlalchemy as sa
from sqlalchemy import Boolean, Column, Double, Integer, Text

from ....spec.batch import RowEnd
from ....spec.card import ModelCard
from ..database import Moment, Row, now
from .base import Id, metadata, partial_index
from .queue import jobs

OUTCOMES: tuple[RowEnd, ...] = get_args(RowEnd)
BatchState = Literal["active", "paused", "cancelled"]
Variant = tuple[str, int] | str
"""A group with an output index, or the identity of a row that has no group."""


batches = sa.Table(
    "batches",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("pool", Text, nullable=False),
    Column("lane_id", sa.ForeignKey("lanes.id"), nullable=False, unique=True),
    Column("state", Text, nullable=False),
    Column("closed", Boolean, nullable=False, server_default=sa.false()),
    # These name the model that the batch is pinned to, once its pool has had a worker.
    Column("binding", Text),
    Column("model", Text),
    Column("revision", Text),
    Column("webhook_url", Text),
    # These counters follow `batch_rows`, so that no request has to count a million rows.
    *(
        Column(name, Integer, nullable=False, server_default="0")
        for name in ("total", "superseded", *OUTCOMES)
    ),
    Column("gpu_seconds", Double, nullable=False, server_default="0"),
    Column("created_at", Moment, nullable=False),
    Column("resumed_at", Moment, nullable=False),  # The rate is measured from here.
    Column("completed_at", Moment),
    # Whether retention has deleted all of its jobs, and so can skip it.
    Column("expired", Boolean, nullable=False, server_default=sa.false()),
    # The release whose defaults its rows keep, new ones too. See spec/releases.py.
    Column("release", Integer, nullable=False, server_default="2"),
    partial_index("batches_to_expire", "completed_at", where="expired = false"),
    sa.UniqueConstraint("tenant", "name"),
    sa.CheckConstraint("state IN ('active', 'paused', 'cancelled')", name="batches_state"),
)

# Neither id has a foreign key, because a row outlives its job and the checks slow bulk inserts.
batch_rows = sa.Table(
    "batch_rows",
    metadata,
    Column("batch_id", Integer, primary_key=True),
    Column("number", Integer, primary_key=True),
    # This joins the batch, output index and row id. With separate columns, the query planner
    # takes a batch that is newer than its statistics for empty, and scans it for every lookup.
    Column("identity", Id, nullable=False, unique=True),
    Column("row_id", Id, nullable=False),
    Column("output_index", Integer, nullable=False),
    # A hash of the request as it was submitted, metadata included. Reseeding does not change it.
    Column("digest", Text, nullable=False),
    Column("job_id", Id, nullable=False, unique=True),  # A pruned row's names no job.
    Column("outcome", Text),
    Column("cause", Text),
    Column("ended_at", Moment),
    Column("sources", Text),  # As JSON, the path or URL that each input came from.
    Column("group_name", Id),
    Column("attachments", Text),  # As JSON, the id and name of each column's file.
    partial_index("batch_rows_by_group", "group_name", where="group_name IS NOT NULL"),
    partial_index(
        "batch_rows_ended", "batch_id", "outcome", "ended_at", where="outcome IS NOT NULL"
    ),
    sa.Index("batch_rows_by_id", "row_id"),
)

# Flags can hold a large negative prompt, so they stay out of `batches`, which every job reads.
batch_flags = sa.Table(
    "batch_flags",
    metadata,
    Column("batch_id", sa.ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("flags", Text, nullable=False),
    # While a submission is unfinished, the flags from before it as JSON, which may be "null".
    Column("earlier", Text),
)

# A running export renews its hold on a batch, and retention waits until no hold is left.
batch_holds = sa.Table(
    "batch_holds",
    metadata,
    Column("batch_id", sa.ForeignKey("batches.id", ondelete="CASCADE"), primary_key=True),
    Column("holder", Text, primary_key=True),
    Column("held_until", Moment, nullable=False),
)

# What is known of a clip beyond its job. A clip gets an entry once it is scored, reviewed, reseeded
# or set aside, or its job is deleted. `job_id` has no foreign key, since the clip outlives the job.
clips = sa.Table(
    "clips",
    metadata,
    Column("id", Id, primary_key=True),  # This is the id that its job had when the entry was made.
    Column("job_id", Id, nullable=False, unique=True),
    Column("identity", Id, nullable=False),
    Column("batch_id", sa.ForeignKey("batches.id", ondelete="CASCADE"), nullable=False),
    Column("set_aside_at", Moment),  # Its row last got another clip at this time.
    # Deleting a job copies these from it, so that the clip is still recognised and can be remade.
    Column("request", Text),
    Column("request_negative", Text),
    Column("upsampled_prompt", Text),
    Column("upsampled_by", Text),
    Column("sha256", Text),
    Column("decision", Text),
    Column("reason", Text),
    sa.CheckConstraint("decision IN ('accepted', 'rejected')", name="clips_decision"),
    sa.Index("clips_of_batch", "batch_id", "decision", "job_id"),
    sa.Index("clips_of_row", "identity"),
)

scores = sa.Table(
    "scores",
    metadata,
    Column("clip_id", sa.ForeignKey("clips.id", ondelete="CASCADE"), primary_key=True),
    Column("name", Id, primary_key=True),
    Column("batch_id", Integer, nullable=False),
    Column("score", Double, nullable=False),
    Column("answer", Text),
    Column("model", Text),
    Column("question", Text),
    sa.Index("scores_of_batch", "batch_id", "name"),
)

HELD = sa.exists().where(batch_holds.c.batch_id == batches.c.id, batch_holds.c.held_until > now())
"""Whether an export holds the batch."""
# The value is a literal, since with a parameter a prepared plan could not use the partial index.
NOT_EXPIRED = batches.c.expired == sa.literal_column("false")
NOT_COMPLETED = NOT_EXPIRED & batches.c.completed_at.is_(None)
WITH_JOBS = batch_rows.join(jobs, jobs.c.id == batch_rows.c.job_id)


def identity_of(batch_id: int, row_id: str, output_index: int) -> str:
    """Return the value of `batch_rows.identity` for one output of a row."""
    return f"{batch_id}/{output_index}/{row_id}"


@dataclass(frozen=True)
class BatchRecord:
    """One row of `batches`. A test holds these fields to the table's columns."""

    id: int
    tenant: str
    name: str
    pool: str
    lane_id: int
    state: BatchState
    closed: bool
    binding: str | None
    model: str | None
    revision: str | None
    webhook_url: str | None
    total: int
    superseded: int
    succeeded: int
    flagged: int
    failed: int
    cancelled: int
    deleted: int
    pruned: int
    gpu_seconds: float
    created_at: datetime
    resumed_at: datetime
    completed_at: datetime | None
    expired: bool
    release: int

    @classmethod
    def of(cls, row: Row) -> Self:
        return cls(**row._asdict())

    def has(self, field: str, value: str, card: ModelCard | None) -> bool:
        """Return whether this is its `pool` or `model`. A model also answers to its served
        names."""
        if field == "model" and card and card.answers_to(value):
            return True
        return bool(value == getattr(self, field))

    @property
    def ended(self) -> dict[str, int]:
        """How many rows have each outcome."""
        return {outcome: getattr(self, outcome) for outcome in OUTCOMES}

    @property
    def unfinished(self) -> int:
        return self.total - sum(self.ended.values())


@dataclass(frozen=True, slots=True)
class RowRecord:
    """One row of `batch_rows`. A test holds these fields to the table's columns."""

    batch_id: int
    number: int
    identity: str
    row_id: str
    output_index: int
    digest: str
    job_id: str
    outcome: RowEnd | None
    """None until the row's job has ended."""
    cause: str | None
    ended_at: datetime | None
    sources: str | None
    group_name: str | None
    attachments: str | None

    @classmethod
    def of(cls, row: Row) -> Self:
        """Read a result that starts with the table's columns. Those of a job may follow."""
        return cls(*row[: len(batch_rows.c)])

    @property
    def variant(self) -> Variant:
        """A key that the cameras of one variant share. A row without a group has its own."""
        return (self.group_name, self.output_index) if self.group_name else self.identity
