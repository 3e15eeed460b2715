"""The tables of webhooks."""

import sqlalchemy as sa
from sqlalchemy import Column, Integer, Text

from ..database import Moment
from .base import Id, metadata, partial_index

deliveries = sa.Table(
    "deliveries",
    metadata,
    Column("id", Id, primary_key=True),  # Ids sort by age.
    Column("type", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    # A job is read at each attempt, for a fresh link. Any other event carries its data, as JSON.
    Column("job_id", Id, sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    Column("data", Text),
    Column("url", Text, nullable=False),
    # These are digests of the URL without its query, and of its host and port. The sender limits
    # how many webhooks are in flight for each.
    Column("receiver", Text, nullable=False),
    Column("host", Text, nullable=False),
    Column("status", Text, nullable=False),
    # A replay sets this back to 0.
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("attempts", sa.JSON, nullable=False),
    # A claim moves this into the future, so the webhook falls due again if its sender dies. That
    # sender's result counts only while the value is still the one that it set.
    Column("due_at", Moment),
    Column("created_at", Moment, nullable=False),
    sa.CheckConstraint("status IN ('pending', 'delivered', 'failed')", name="deliveries_status"),
    sa.CheckConstraint("(status = 'pending') = (due_at IS NOT NULL)", name="deliveries_pending"),
    sa.CheckConstraint("(job_id IS NULL) <> (data IS NULL)", name="deliveries_subject"),
    partial_index("deliveries_due", "due_at", where="due_at IS NOT NULL"),
    sa.Index("deliveries_of_job", "job_id"),
    sa.Index("deliveries_of_tenant", "tenant", "id"),
)


webhook_secrets = sa.Table(
    "webhook_secrets",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("secret", Text, nullable=False),
    Column("previous", Text),
    Column("previous_until", Moment),
)
