"""Uploads, and jobs that last only while their caller waits."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "uploads",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.Column("width", sa.Integer(), nullable=False),
        sa.Column("height", sa.Integer(), nullable=False),
        sa.Column("used_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="uploads_pkey"),
    )
    op.create_index("uploads_by_use", "uploads", ["used_at"])

    op.add_column("jobs", sa.Column("input", sa.Text()))
    op.add_column("jobs", sa.Column("awaited_until", TIME))
    for name, column, where in (
        ("jobs_input", "input", "input IS NOT NULL"),
        ("jobs_awaited", "awaited_until", "awaited_until IS NOT NULL AND finished_at IS NULL"),
    ):
        rows = sa.text(where)
        op.create_index(name, "jobs", [column], postgresql_where=rows, sqlite_where=rows)
