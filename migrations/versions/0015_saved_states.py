"""A half-done job keeps a saved state for each of its chunks, and each layout has its pace."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    for name in ("furthest_step", "furthest_attempt"):
        op.add_column("jobs", sa.Column(name, sa.Integer()))
    job_id = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table(
        "states",
        sa.Column("job_id", job_id, nullable=False),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in ("chunk", "step", "attempt")),
        sa.Column("layouts", sa.JSON(), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("made_for", "sha256")),
        sa.Column("bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "chunk", name="states_pkey"),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name="states_job_id_fkey", ondelete="CASCADE"
        ),
    )
    op.create_table(
        "paces",
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("pool", "layout")),
        *(sa.Column(name, sa.Integer(), nullable=False) for name in ("size_class", "gpus")),
        sa.Column("seconds_per_flop", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("pool", "layout", "size_class", name="paces_pkey"),
    )
