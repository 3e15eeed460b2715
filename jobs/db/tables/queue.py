"""The tables of jobs, their attempts, and the lanes in which they wait."""

import sqlalchemy as sa
from sqlalchemy import Boolean, Column, Double, Integer, Text

from ....spec.job import Status
from ....spec.upload import INPUT_NAMES
from ..database import Moment
from .base import Id, Json, metadata, partial_index

# A tenant's account at one priority. `started` and `served` are the virtual times, in GPU seconds,
# at which its last job began and ended; queue/scheduling.py explains them.
shares = sa.Table(
    "shares",
    metadata,
    Column("pool", Text, primary_key=True),
    Column("priority", Text, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("started", Double, nullable=False, server_default="0"),
    Column("served", Double, nullable=False, server_default="0"),
    # The same job's start, on the clock by which the tenant's own lanes take turns.
    Column("lane_clock", Double, nullable=False, server_default="0"),
)

lanes = sa.Table(
    "lanes",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("pool", Text, nullable=False),
    Column("priority", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("batch", Text, nullable=False),  # This is empty for single jobs.
    Column("open", Boolean, nullable=False, server_default=sa.true()),  # Claims skip closed ones.
    Column("served", Double, nullable=False, server_default="0"),
    sa.UniqueConstraint("pool", "priority", "tenant", "batch"),
    sa.CheckConstraint("priority IN ('interactive', 'normal', 'bulk')", name="lanes_priority"),
    partial_index("lanes_of_single_jobs", "id", where="batch = ''"),
    sa.Index("lanes_by_turn", "pool", "open", "priority", "tenant", "served", "id"),
)

texts = sa.Table(
    "texts",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("body", Text, nullable=False),
    Column("used_at", Moment, nullable=False),
    sa.Index("texts_by_use", "used_at"),
)

jobs = sa.Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("status", Text, nullable=False),
    # --- Where it waits ---
    Column("lane_id", sa.ForeignKey("lanes.id"), nullable=False),
    Column("place", sa.BigInteger, nullable=False),  # Lower places in a lane are claimed first.
    # These three repeat the lane's columns, so that lists need no join.
    Column("pool", Text, nullable=False),
    Column("priority", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("not_before", Moment),  # The backoff after an attempt ends at this time.
    Column("start_by", Moment),  # The job expires at this time. Its first claim clears it.
    Column("awaited_until", Moment),  # See queue/hang_ups.py.
    # --- What was asked for ---
    # Requests and recipes are JSON kept as text, since the order of a prompt's keys changes the
    # video. A long negative prompt is stored in `texts`, under the digest in the next column.
    Column("request", Text, nullable=False),
    Column("request_negative", Text),
    Column("recipe", Text),
    Column("recipe_negative", Text),
    Column("recipe_binding", Text),  # The recipe was resolved for this model and policy.
    # The job keeps the defaults of this release. See spec/releases.py.
    Column("release", Integer, nullable=False, server_default="2"),
    *(Column(name, Text) for name in INPUT_NAMES),  # These uploads are kept as long as the job is.
    Column("webhook_url", Text),
    Column("idempotency_key", Text),
    Column("request_digest", Text),  # This shows whether a repeated key has the same request.
    Column("retry_of", Text),  # An operator retried that job, which may since have been deleted.
    Column("token_id", Text),  # The job was submitted with this token, which may read it.
    # --- What it needs ---
    Column("work", Double),  # Times are estimated from these floating-point operations.
    # A replica must hold this size to take the job. See spec/admission.py.
    Column("need_tokens", Integer),
    Column("need_pixels", Integer),
    Column("steps", Integer),
    # --- Upsampling; see queue/upsampling.py ---
    # While this is true, the job waits for a language model and no replica claims it.
    Column("awaits_prompt", Boolean, nullable=False, server_default=sa.false()),
    Column("upsampling_key", Text),  # Jobs with the same key share one upsampled prompt.
    # No process asks for the prompt before this time, as another is asking or has just failed.
    Column("upsampling_due_at", Moment),
    Column("upsampling_failures", Integer, nullable=False, server_default="0"),
    Column("upsampling_warning", Text),  # The job shows the last failure while it waits.
    Column("upsampled_prompt", Text),
    Column("upsampled_by", Text),
    # --- Attempts ---
    # The number of the latest attempt. It rises with every claim, and fences every write.
    Column("attempt_number", Integer, nullable=False, server_default="0"),
    # The attempts that count against REELQ_MAX_ATTEMPTS, which the API shows as `attempts`.
    Column("attempts_used", Integer, nullable=False, server_default="0"),
    # How often it was handed back after a fault that it may not have caused.
    Column("deferrals", Integer, nullable=False, server_default="0"),
    # The highest step saved so far, and the attempt that saved it. The step is null until the
    # first save begins, so only a job that has one can have states in the store.
    Column("furthest_step", Integer),
    Column("furthest_attempt", Integer),
    Column("step", Integer, nullable=False, server_default="0"),
    Column("replica_id", Text),
    Column("claimed_at", Moment),
    Column("lease_until", Moment),
    Column("attempt_gpu_seconds", Double, nullable=False, server_default="0"),
    Column("gpu_seconds", Double, nullable=False, server_default="0"),  # Ended attempts add to it.
    Column("busy_until", Moment),  # The running attempt's GPU seconds last grew at this time.
    # --- The result ---
    Column("provenance", Json),
    Column("warnings", Json),
    Column("intake_warnings", Json),  # These are true whichever model the job runs on.
    Column("timings", Json),
    Column("output_key", Text),  # This is the clip's key, or another file's if there is no clip.
    Column("output", Json),
    Column("artifacts", Json),  # Jobs that ended before migration 0008 have only the two above.
    Column("error_code", Text),
    Column("error_message", Text),
    Column("created_at", Moment, nullable=False),
    Column("started_at", Moment),
    Column("finished_at", Moment),
    sa.CheckConstraint(
        "status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')", name="jobs_status"
    ),
    sa.CheckConstraint("(status = 'running') = (lease_until IS NOT NULL)", name="jobs_lease"),
    sa.CheckConstraint("(status = 'succeeded') = (output_key IS NOT NULL)", name="jobs_output"),
    sa.CheckConstraint("(status = 'failed') = (error_code IS NOT NULL)", name="jobs_error"),
    sa.CheckConstraint(
        "(status IN ('queued', 'running')) = (finished_at IS NULL)", name="jobs_finish"
    ),
    sa.CheckConstraint("status = 'queued' OR NOT awaits_prompt", name="jobs_awaits_prompt"),
    # Each index below has an order of its own, so the query planner cannot pick a wrong one.
    # In the first, the jobs that await a prompt have their own range, which no claim reads.
    partial_index(
        "jobs_queued", "lane_id", "awaits_prompt", "place", "id", where="status = 'queued'"
    ),
    # `created_at` is never null. NULLS FIRST only makes the order differ from `jobs_by_status`.
    sa.Index(
        "jobs_of_tenant",
        "tenant",
        "status",
        "pool",
        "priority",
        "created_at",
        "id",
        postgresql_ops={"created_at": "NULLS FIRST"},
    ),
    sa.Index("jobs_by_status", "status", "created_at", "id"),
    partial_index("jobs_finished", "lane_id", "finished_at", where="finished_at IS NOT NULL"),
    partial_index(
        "jobs_idempotency",
        "tenant",
        "idempotency_key",
        where="idempotency_key IS NOT NULL",
        unique=True,
    ),
    partial_index(
        "jobs_request_negative", "request_negative", where="request_negative IS NOT NULL"
    ),
    partial_index("jobs_recipe_negative", "recipe_negative", where="recipe_negative IS NOT NULL"),
    *(partial_index(f"jobs_{name}", name, where=f"{name} IS NOT NULL") for name in INPUT_NAMES),
    partial_index("jobs_upsampling", "upsampling_key", where="upsampling_key IS NOT NULL"),
    partial_index("jobs_retries", "tenant", "retry_of", where="retry_of IS NOT NULL", unique=True),
    partial_index(
        "jobs_expiring", "start_by", where="start_by IS NOT NULL AND finished_at IS NULL"
    ),
    partial_index(
        "jobs_awaited", "awaited_until", where="awaited_until IS NOT NULL AND finished_at IS NULL"
    ),
)

# A row is written when an attempt ends. The running attempt is described by its job's row.
attempts = sa.Table(
    "attempts",
    metadata,
    Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("attempt", Integer, primary_key=True),
    Column("replica_id", Text, nullable=False),
    Column("layout", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("error_code", Text),
    Column("error_message", Text),
    Column("gpu_seconds", Double, nullable=False),
    Column("started_at", Moment, nullable=False),
    Column("ended_at", Moment, nullable=False),
    sa.CheckConstraint(
        "outcome IN ('succeeded', 'failed', 'cancelled', 'handed_back')", name="attempts_outcome"
    ),
    sa.Index("attempts_by_end", "ended_at"),
)


def has_status(status: Status, table: sa.FromClause = jobs) -> sa.ColumnElement[bool]:
    """Return the condition that a job has this status.

    The status is a literal, since with a parameter a prepared plan uses no partial index.
    """
    return table.c.status == sa.literal_column(f"'{status}'")
