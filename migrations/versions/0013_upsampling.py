"""A job can wait for its prompt to be upsampled, and keeps the result."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    for name in ("upsampling", "upsampled_prompt", "upsampled_by"):
        op.add_column("jobs", sa.Column(name, sa.Text()))
    some = sa.text("upsampling IS NOT NULL")
    op.create_index(
        "jobs_upsampling", "jobs", ["upsampling"], postgresql_where=some, sqlite_where=some
    )
