"""Short-lived tokens, and jobs that expire unless they start in time."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("key_id", sa.Text()),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("job_id", sa.Text()),
        sa.Column("jobs_left", sa.Integer(), nullable=False),
        sa.Column("uploads_left", sa.Integer(), nullable=False),
        sa.Column("gpu_seconds_left", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True), nullable=False),
        sa.PrimaryKeyConstraint("id", name="tokens_pkey"),
    )
    op.create_index("tokens_by_expiry", "tokens", ["expires_at"])
    op.add_column("jobs", sa.Column("token_id", sa.Text()))
    op.add_column("jobs", sa.Column("start_by", sa.DateTime(timezone=True)))
    some = sa.text("start_by IS NOT NULL AND finished_at IS NULL")
    op.create_index("jobs_expiring", "jobs", ["start_by"], postgresql_where=some, sqlite_where=some)
