"""What an upload's pixels hold, and the upload that a job's `keep_mask` comes from."""

import sqlalchemy as sa
from alembic import op

revision = "0019"
down_revision = "0018"


def upgrade() -> None:
    op.add_column("uploads", sa.Column("pixels", sa.Text()))
    op.add_column("jobs", sa.Column("keep_mask", sa.Text()))
    named = sa.text("keep_mask IS NOT NULL")
    op.create_index(
        "jobs_keep_mask", "jobs", ["keep_mask"], postgresql_where=named, sqlite_where=named
    )
