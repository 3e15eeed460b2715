"""Completed batches close their lanes, and their retention counts from their completion."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

# Release 1 could mark a batch as completed at the very moment at which it got new rows.
REOPEN = """
    UPDATE batches SET completed_at = NULL
    WHERE completed_at IS NOT NULL AND total > succeeded + flagged + failed + cancelled + deleted
"""
CLOSE_LANES = """
    UPDATE lanes SET open = false
    WHERE id IN (SELECT lane_id FROM batches WHERE completed_at IS NOT NULL)
"""


def upgrade() -> None:
    op.add_column("batches", sa.Column("held_until", sa.DateTime(timezone=True)))
    op.add_column(
        "batches", sa.Column("expired", sa.Boolean(), server_default=sa.false(), nullable=False)
    )
    op.execute(REOPEN)
    op.execute(CLOSE_LANES)
    op.drop_index("jobs_finished", "jobs")
    for name, table, columns, where in (
        ("jobs_finished", "jobs", ["lane_id", "finished_at"], "finished_at IS NOT NULL"),
        ("lanes_of_single_jobs", "lanes", ["id"], "batch = ''"),
        ("batches_to_expire", "batches", ["completed_at"], "expired = false"),
    ):
        rows = sa.text(where)
        op.create_index(name, table, columns, postgresql_where=rows, sqlite_where=rows)
