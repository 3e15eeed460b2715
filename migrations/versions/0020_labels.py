"""Rows have attachments and groups, and a clip has any number of named scores."""

import sqlalchemy as sa
from alembic import op

revision = "0020"
down_revision = "0019"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
FROM_CLIPS = """
    INSERT INTO scores (clip_id, name, batch_id, score, answer, model, question)
    SELECT id, 'default', batch_id, score, answer, model, question
    FROM clips WHERE score IS NOT NULL
"""


def upgrade() -> None:
    op.add_column("batch_rows", sa.Column("group_name", NAME))
    op.add_column("batch_rows", sa.Column("attachments", sa.Text()))
    named = sa.text("group_name IS NOT NULL")
    op.create_index(
        "batch_rows_by_group",
        "batch_rows",
        ["group_name"],
        postgresql_where=named,
        sqlite_where=named,
    )

    op.add_column("uploads", sa.Column("sha256", sa.Text()))
    op.create_table(
        "attached",
        sa.Column("upload_id", sa.Text(), nullable=False),
        sa.Column("job_id", NAME, nullable=False),
        sa.ForeignKeyConstraint(
            ["upload_id"], ["uploads.id"], name="attached_upload_id_fkey", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("upload_id", "job_id", name="attached_pkey"),
    )
    op.create_index("attached_to_job", "attached", ["job_id"])

    op.create_table(
        "scores",
        *(sa.Column(name, NAME, nullable=False) for name in ("clip_id", "name")),
        sa.Column("batch_id", sa.Integer(), nullable=False),
        sa.Column("score", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Text()) for name in ("answer", "model", "question")),
        sa.ForeignKeyConstraint(
            ["clip_id"], ["clips.id"], name="scores_clip_id_fkey", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("clip_id", "name", name="scores_pkey"),
    )
    op.execute(FROM_CLIPS)
    op.create_index("scores_of_batch", "scores", ["batch_id", "name"])
    for name in "score", "answer", "model", "question":
        op.drop_column("clips", name)
