"""Batches and their rows."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TIME = sa.DateTime(timezone=True)
COUNTS = ("total", "superseded", "succeeded", "flagged", "failed", "cancelled", "deleted")


def upgrade() -> None:
    op.create_table(
        "batches",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("lane_id", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("closed", sa.Boolean(), server_default=sa.false(), nullable=False),
        sa.Column("binding", sa.Text()),
        sa.Column("model", sa.Text()),
        sa.Column("revision", sa.Text()),
        sa.Column("webhook_url", sa.Text()),
        *(sa.Column(name, sa.Integer(), server_default="0", nullable=False) for name in COUNTS),
        sa.Column("gpu_seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("resumed_at", TIME, nullable=False),
        sa.Column("completed_at", TIME),
        sa.CheckConstraint("state IN ('active', 'paused', 'cancelled')", name="batches_state"),
        sa.ForeignKeyConstraint(["lane_id"], ["lanes.id"], name="batches_lane_id_fkey"),
        sa.PrimaryKeyConstraint("id", name="batches_pkey"),
        sa.UniqueConstraint("lane_id", name="batches_lane_id_key"),
        sa.UniqueConstraint("tenant", "name", name="batches_tenant_name_key"),
    )
    op.create_table(
        "batch_rows",
        sa.Column("batch_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("identity", NAME, nullable=False),
        sa.Column("row_id", sa.Text(), nullable=False),
        sa.Column("output_index", sa.Integer(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("job_id", NAME, nullable=False),
        sa.Column("outcome", sa.Text()),
        sa.Column("cause", sa.Text()),
        sa.Column("ended_at", TIME),
        sa.PrimaryKeyConstraint("batch_id", "number", name="batch_rows_pkey"),
        sa.UniqueConstraint("job_id", name="batch_rows_job_id_key"),
        sa.UniqueConstraint("identity", name="batch_rows_identity_key"),
    )
    ended = sa.text("outcome IS NOT NULL")
    op.create_index(
        "batch_rows_ended",
        "batch_rows",
        ["batch_id", "outcome", "ended_at"],
        postgresql_where=ended,
        sqlite_where=ended,
    )
