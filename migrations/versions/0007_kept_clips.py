"""A batch remembers its flags, and each row remembers the jobs that it had before."""

import json
from collections.abc import Iterator

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

NAME = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
BATCHES = sa.text("SELECT id, lane_id FROM batches WHERE superseded > 0")
ROWS = sa.text("""
    SELECT identity, request FROM batch_rows JOIN jobs ON jobs.id = job_id WHERE batch_id = :id
""")
SUPERSEDED = sa.text("""
    SELECT id, request FROM jobs
    WHERE lane_id = :lane_id AND finished_at IS NOT NULL AND status = 'succeeded'
        AND NOT EXISTS (SELECT 1 FROM batch_rows WHERE job_id = jobs.id)
""")


def upgrade() -> None:
    op.create_table(
        "batch_flags",
        sa.Column("batch_id", sa.Integer(), nullable=False),
        sa.Column("flags", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["batch_id"], ["batches.id"], name="batch_flags_batch_id_fkey", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("batch_id", name="batch_flags_pkey"),
    )
    superseded_jobs = op.create_table(
        "superseded_jobs",
        sa.Column("job_id", NAME, nullable=False),
        sa.Column("identity", NAME, nullable=False),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name="superseded_jobs_job_id_fkey", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("job_id", name="superseded_jobs_pkey"),
    )
    op.create_index("superseded_jobs_of_row", "superseded_jobs", ["identity"])
    for batch in op.get_bind().execute(BATCHES).mappings().all():
        op.bulk_insert(superseded_jobs, list(_find_rows(dict(batch))))


def _find_rows(batch: dict[str, int]) -> Iterator[dict[str, str]]:
    """Match superseded jobs to rows by prompt and seed, since release 1 did not record the row.

    A wrong match does no harm, because a job is reused only if it makes the very same clip.
    """
    rows: dict[int, str] = {}
    for identity, request in op.get_bind().execute(ROWS, batch):
        rows |= dict.fromkeys(_clues(request), identity)
    for job_id, request in op.get_bind().execute(SUPERSEDED, batch):
        if found := [rows[clue] for clue in _clues(request) if clue in rows]:
            yield {"job_id": job_id, "identity": found[0]}


def _clues(request: str) -> list[int]:
    """Hashes of what a changed row may have kept, the most telling first."""
    fields = json.loads(request)
    prompt, seed = json.dumps(fields["prompt"]), fields["seed"]
    return [hash((prompt, seed)), hash((prompt, None)), hash((None, seed))]
