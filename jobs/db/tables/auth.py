"""The tables of tenants, their keys and the tokens that those keys make."""

import sqlalchemy as sa
from sqlalchemy import Boolean, Column, Double, Integer, Text

from ..database import Moment
from .base import metadata

tenants = sa.Table(
    "tenants",
    metadata,
    Column("name", Text, primary_key=True),
    Column("max_queued", Integer),
    Column("max_priority", Text, nullable=False, server_default="interactive"),
    Column("max_gpu_hours", Double),
    Column("over_budget_until", Moment),  # See stats/budgets.py.
)

# Rows are never deleted, so that a server which has ever had a key goes on requiring one.
api_keys = sa.Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("tenant", sa.ForeignKey("tenants.name"), nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("label", Text, nullable=False),
    Column("created_at", Moment, nullable=False),
    Column("revoked_at", Moment),
    Column("read_only", Boolean, nullable=False, server_default=sa.false()),
    Column("expires_at", Moment),
)

tokens = sa.Table(
    "tokens",
    metadata,
    Column("id", Text, primary_key=True),  # This is the digest of its secret.
    Column("key_id", Text),  # This is null if the server had no keys.
    Column("tenant", Text, nullable=False),
    Column("job_id", Text),
    Column("jobs_left", Integer, nullable=False),
    Column("uploads_left", Integer, nullable=False),
    Column("gpu_seconds_left", Double, nullable=False),
    Column("expires_at", Moment, nullable=False),
    sa.Index("tokens_by_expiry", "expires_at"),
)
