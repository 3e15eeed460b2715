"""The uploads that a job's controls come from, which are kept for as long as the job is."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    for hint in ("edge", "blur", "depth", "seg", "wsm"):
        name = f"control_{hint}"
        op.add_column("jobs", sa.Column(name, sa.Text()))
        named = sa.text(f"{name} IS NOT NULL")
        op.create_index(f"jobs_{name}", "jobs", [name], postgresql_where=named, sqlite_where=named)
