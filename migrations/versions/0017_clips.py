"""A clip outlives its jobs, and a batch knows whether its last submission was finished."""

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
REVIEW = "decision, reason, sha256, request, request_negative, score, answer, model, question"
FROM_REVIEWS = f"""
    INSERT INTO clips (id, job_id, batch_id, identity, {REVIEW})
    SELECT job_id, job_id, batch_id, identity, {REVIEW} FROM reviews
"""
FROM_SUPERSEDED_JOBS = """
    INSERT INTO clips (id, job_id, batch_id, identity)
    SELECT old.job_id, old.job_id, batch_rows.batch_id, old.identity
    FROM superseded_jobs AS old JOIN batch_rows ON batch_rows.identity = old.identity
    WHERE NOT EXISTS (SELECT 1 FROM reviews WHERE reviews.job_id = old.job_id)
"""


def upgrade() -> None:
    op.create_table(
        "clips",
        *(sa.Column(name, NAME, nullable=False) for name in ("id", "job_id", "identity")),
        sa.Column("batch_id", sa.Integer(), nullable=False),
        sa.Column("set_aside_at", sa.DateTime(timezone=True)),
        *(sa.Column(name, sa.Text()) for name in ("request", "request_negative", "sha256")),
        *(sa.Column(name, sa.Text()) for name in ("upsampled_prompt", "upsampled_by")),
        *(sa.Column(name, sa.Text()) for name in ("decision", "reason")),
        sa.Column("score", sa.Double()),
        *(sa.Column(name, sa.Text()) for name in ("answer", "model", "question")),
        sa.CheckConstraint("decision IN ('accepted', 'rejected')", name="clips_decision"),
        sa.ForeignKeyConstraint(
            ["batch_id"], ["batches.id"], name="clips_batch_id_fkey", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("id", name="clips_pkey"),
        sa.UniqueConstraint("job_id", name="clips_job_id_key"),
    )
    op.execute(FROM_REVIEWS)
    op.execute(FROM_SUPERSEDED_JOBS)
    op.create_index("clips_of_batch", "clips", ["batch_id", "decision", "job_id"])
    op.create_index("clips_of_row", "clips", ["identity"])
    op.drop_table("reviews")
    op.drop_table("superseded_jobs")

    if op.get_bind().dialect.name == "postgresql":  # SQLite compares bytes already.
        op.alter_column("batch_rows", "row_id", type_=NAME)
    op.create_index("batch_rows_by_id", "batch_rows", ["row_id"])
    op.add_column("batch_flags", sa.Column("earlier", sa.Text()))
