"""The tables of pools and replicas."""

import sqlalchemy as sa
from sqlalchemy import Column, Double, Integer, Text

from ..database import Moment
from .base import metadata

pools = sa.Table(
    "pools",
    metadata,
    Column("name", Text, primary_key=True),
    Column("binding", Text, nullable=False),  # See spec/binding.py.
    Column("card", Text, nullable=False),
    Column("bound_at", Moment, nullable=False),
    # These are the GPU seconds that each priority has earned by waiting for higher ones.
    Column("normal_credit", Double, nullable=False, server_default="0"),
    Column("bulk_credit", Double, nullable=False, server_default="0"),
    # These are moving averages over the jobs that succeeded.
    Column("mean_work", Double),
    Column("mean_busy_seconds", Double),
    Column("mean_finish_seconds", Double),
)

# These are moving averages too, for each layout and size of job. See fleet/pace.py.
paces = sa.Table(
    "paces",
    metadata,
    Column("pool", Text, primary_key=True),
    Column("layout", Text, primary_key=True),
    Column("size_class", Integer, primary_key=True),
    Column("gpus", Integer, nullable=False),
    Column("seconds_per_flop", Double, nullable=False),
)

replicas = sa.Table(
    "replicas",
    metadata,
    Column("id", Text, primary_key=True),
    Column("worker", Text, nullable=False),
    Column("layout", Text, nullable=False),
    Column("gpus", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("trouble", Text),
    Column("started_at", Moment, nullable=False),
    Column("seen_at", Moment, nullable=False),
    Column("live_until", Moment, nullable=False),
    Column("home", Text),  # This is its first pool, to which its idle time is charged.
    # This tells apart the processes that have run under the worker's name.
    Column("process", Text, nullable=False, server_default=""),
    Column("version", Text),
    Column("capacity", Text),  # See spec/card.py.
    Column("elastic_ranks", Integer),  # This is the size of its node, if that is elastic.
    # These name the last attempt at a wide job that booked the replica. It may have ended.
    Column("joined_job", Text),
    Column("joined_attempt", Integer),
    sa.CheckConstraint(
        "state IN ('starting', 'idle', 'woken', 'busy', 'unwell', 'stopping')",
        name="replicas_state",
    ),
)

replica_pools = sa.Table(
    "replica_pools",
    metadata,
    Column("replica_id", sa.ForeignKey("replicas.id", ondelete="CASCADE"), primary_key=True),
    Column("pool", Text, primary_key=True),
)

# A drain is kept apart from its worker's replicas, whose rows go when the worker stops.
drains = sa.Table("drains", metadata, Column("worker", Text, primary_key=True))
