"""Clips can be rejected and scored, rows can be pruned, and each export has a hold of its own."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TEXTS = ("decision", "reason", "sha256", "request", "request_negative")


def upgrade() -> None:
    op.add_column("batches", sa.Column("pruned", sa.Integer(), server_default="0", nullable=False))
    op.add_column("batch_rows", sa.Column("sources", sa.Text()))
    op.drop_column("batches", "held_until")
    op.create_table(
        "batch_holds",
        sa.Column("batch_id", sa.Integer(), nullable=False),
        sa.Column("holder", sa.Text(), nullable=False),
        sa.Column("held_until", sa.DateTime(timezone=True), nullable=False),
        _batch_key("batch_holds"),
        sa.PrimaryKeyConstraint("batch_id", "holder", name="batch_holds_pkey"),
    )
    op.create_table(
        "reviews",
        sa.Column("job_id", NAME, nullable=False),
        sa.Column("batch_id", sa.Integer(), nullable=False),
        sa.Column("identity", NAME, nullable=False),
        *(sa.Column(name, sa.Text()) for name in TEXTS),
        sa.Column("score", sa.Double()),
        *(sa.Column(name, sa.Text()) for name in ("answer", "model", "question")),
        sa.CheckConstraint("decision IN ('accepted', 'rejected')", name="reviews_decision"),
        _batch_key("reviews"),
        sa.PrimaryKeyConstraint("job_id", name="reviews_pkey"),
    )
    op.create_index("reviews_of_batch", "reviews", ["batch_id", "decision", "job_id"])
    op.create_index("reviews_of_row", "reviews", ["identity"])


def _batch_key(table: str) -> sa.ForeignKeyConstraint:
    name = f"{table}_batch_id_fkey"
    return sa.ForeignKeyConstraint(["batch_id"], ["batches.id"], name=name, ondelete="CASCADE")
