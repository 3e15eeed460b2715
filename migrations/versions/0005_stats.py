"""Usage that outlives its jobs, and draining."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

TIME = sa.DateTime(timezone=True)
KEY = ("pool", "layout", "tenant", "batch")


def upgrade() -> None:
    op.add_column("replicas", sa.Column("home", sa.Text()))
    op.add_column(
        "replicas", sa.Column("drained", sa.Boolean(), server_default=sa.false(), nullable=False)
    )
    op.create_table(
        "ledger",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("kind", *KEY)),
        sa.Column("began_at", TIME, nullable=False),
        sa.Column("ended_at", TIME, nullable=False),
        sa.Column("outcome", sa.Text()),
        sa.Column("error_code", sa.Text()),
        sa.Column("gpu_seconds", sa.Double()),
        sa.Column("node_gpus", sa.Integer()),
        sa.Column("home", sa.Text()),
        sa.Column("jobs", sa.Integer()),
        sa.Column("video_seconds", sa.Double()),
        sa.Column("timings", sa.JSON()),
        sa.PrimaryKeyConstraint("id", name="ledger_pkey"),
    )
    op.create_table(
        "rollups",
        sa.Column("step", sa.Text(), nullable=False),
        sa.Column("start", TIME, nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in KEY),
        sa.Column("sums", sa.JSON(), nullable=False),
        sa.Column("latencies", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("step", "start", *KEY, name="rollups_pkey"),
    )
