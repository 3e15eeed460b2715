"""Gives columns of their own to a job's wait for its prompt, and to the job that it retries.

Only the rows in those states are written. The new columns and names change no other row.
"""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"

NEW_NAMES = {
    "attempt": "attempt_number",
    "attempts": "attempts_used",
    "upsampling": "upsampling_key",
}
# SQLite adds a check without copying the table only as part of a new column.
ADD_AWAITS_PROMPT = """
    ALTER TABLE jobs ADD COLUMN awaits_prompt BOOLEAN DEFAULT false NOT NULL
    CONSTRAINT jobs_awaits_prompt CHECK (status = 'queued' OR NOT awaits_prompt)
"""
# A job that awaited its prompt had 2**62 taken off its place, and kept that if it ended meanwhile.
# The upsampler borrowed three more columns. A failed job's message is its own, though.
CONVERT_WAITS = f"""
    UPDATE jobs SET
        place = place + {2**62},
        awaits_prompt = (status = 'queued'),
        upsampling_due_at = not_before,
        upsampling_failures = deferrals,
        upsampling_warning = CASE WHEN status <> 'failed' THEN error_message END,
        not_before = NULL,
        deferrals = 0,
        error_message = CASE WHEN status = 'failed' THEN error_message END
    WHERE upsampling_key IS NOT NULL AND place < 0
"""
# A retry had the key "retry of " and a job's id. The key stays, since a caller may have chosen it.
CONVERT_RETRIES = """
    UPDATE jobs SET retry_of = substr(idempotency_key, 10)
    WHERE substr(idempotency_key, 1, 13) = 'retry of job_' AND length(idempotency_key) = 41
"""


def upgrade() -> None:
    op.drop_index("jobs_ready", "jobs")
    for old_name, new_name in NEW_NAMES.items():
        op.execute(f"ALTER TABLE jobs RENAME COLUMN {old_name} TO {new_name}")
    op.execute(ADD_AWAITS_PROMPT)
    for column in (
        sa.Column("upsampling_due_at", sa.DateTime(timezone=True)),
        sa.Column("upsampling_failures", sa.Integer(), nullable=False, server_default="0"),
        sa.Column("upsampling_warning", sa.Text()),
        sa.Column("retry_of", sa.Text()),
    ):
        op.add_column("jobs", column)
    op.execute(CONVERT_WAITS)
    op.execute(CONVERT_RETRIES)

    queued = sa.text("status = 'queued'")
    op.create_index(
        "jobs_queued",
        "jobs",
        ["lane_id", "awaits_prompt", "place", "id"],
        postgresql_where=queued,
        sqlite_where=queued,
    )
    retries = sa.text("retry_of IS NOT NULL")
    op.create_index(
        "jobs_retries",
        "jobs",
        ["tenant", "retry_of"],
        unique=True,
        postgresql_where=retries,
        sqlite_where=retries,
    )
