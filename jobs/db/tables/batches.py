"""The tables of batches."""

from typing import get_args

import sqlalchemy as sa
from sqlalchemy import Boolean, Column, Double, Integer, Text

from ....spec.batch import Outcome
from ..database import Moment
from .base import Id, metadata, partial_index
from .queue import jobs

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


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
    # What the batch is pinned to; null until its pool is first bound.
    Column("binding", Text),
    Column("model", Text),
    Column("revision", Text),
    Column("webhook_url", Text),
    # Kept in step with `batch_rows`, so that no answer counts a million rows.
    *(
        Column(name, Integer, nullable=False, server_default="0")
        for name in ("total", "superseded", *OUTCOMES)
    ),
    Column("gpu_seconds", Double, nullable=False, server_default="0"),
    Column("created_at", Moment, nullable=False),
    Column("resumed_at", Moment, nullable=False),  # the rate leaves out the time before
    Column("completed_at", Moment),
    sa.UniqueConstraint("tenant", "name"),
    sa.CheckConstraint("state IN ('active', 'paused', 'cancelled')", name="batches_state"),
)

# Neither id has a foreign key: a row outlives its job, and each check slows a bulk insert.
batch_rows = sa.Table(
    "batch_rows",
    metadata,
    Column("batch_id", Integer, primary_key=True),
    Column("number", Integer, primary_key=True),
    # Batch, output index and id in one. Asked for them apart, the planner takes a batch that is
    # newer than its statistics for empty, and reads all of it for every thousand rows.
    Column("identity", Id, nullable=False, unique=True),
    Column("row_id", Text, nullable=False),
    Column("output_index", Integer, nullable=False),
    Column("digest", Text, nullable=False),  # of the request as submitted, so reseeding keeps it
    Column("job_id", Id, nullable=False, unique=True),
    Column("outcome", Text),
    Column("cause", Text),
    Column("ended_at", Moment),
    partial_index(
        "batch_rows_ended", "batch_id", "outcome", "ended_at", where="outcome IS NOT NULL"
    ),
)

WITH_JOBS = batch_rows.join(jobs, jobs.c.id == batch_rows.c.job_id)
UNFINISHED_LANES = sa.select(batches.c.lane_id).where(batches.c.completed_at.is_(None))
