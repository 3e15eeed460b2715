"""The tables of usage. Neither refers to a job, and an empty name stands for none."""

import sqlalchemy as sa
from sqlalchemy import Column, Double, Integer, Text

from ..database import Moment
from .base import metadata

KEY = ("pool", "layout", "tenant", "batch")

# Only ever inserted into, so that ending a job waits for no shared row. Upkeep empties it.
ledger = sa.Table(
    "ledger",
    metadata,
    Column("id", sa.BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("kind", Text, nullable=False),  # uptime, attempt or job
    *(Column(name, Text, nullable=False) for name in KEY),
    Column("began_at", Moment, nullable=False),
    Column("ended_at", Moment, nullable=False),
    Column("outcome", Text),
    Column("error_code", Text),
    # Of uptime and attempts.
    Column("gpu_seconds", Double),
    Column("node_gpus", Integer),
    Column("home", Text),  # the pool whose worker gave the time
    # Of jobs.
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
