"""The tables of usage. They refer to no job, and store an empty name where there is none."""

import sqlalchemy as sa
from sqlalchemy import Column, Double, Integer, Text

from ..database import Moment
from .base import metadata

KEY = ("pool", "layout", "tenant", "batch")

# Jobs only insert here, so that ending one waits for no shared row. Upkeep empties the table.
ledger = sa.Table(
    "ledger",
    metadata,
    Column("id", sa.BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("kind", Text, nullable=False),  # The kinds are uptime, attempt and job.
    *(Column(name, Text, nullable=False) for name in KEY),
    Column("began_at", Moment, nullable=False),
    Column("ended_at", Moment, nullable=False),
    Column("outcome", Text),
    Column("error_code", Text),
    # These columns are for uptime and attempts.
    Column("gpu_seconds", Double),
    Column("node_gpus", Integer),
    Column("home", Text),  # This is the first pool of the worker that spent the time.
    Column("home_layout", Text),  # This is the replica's layout, which is not a wide job's.
    # These columns are for jobs.
    Column("jobs", Integer),
    Column("video_seconds", Double),
    Column("timings", sa.JSON(none_as_null=True)),
)

rollups = sa.Table(
    "rollups",
    metadata,
    Column("step", Text, primary_key=True),
    Column("start", Moment, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in KEY),
    Column("sums", sa.JSON, nullable=False),
    Column("latencies", sa.LargeBinary, nullable=False),
)
