"""The queue: jobs, their lanes and attempts, pools and replicas."""

import secrets

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "garbage",
        sa.Column("prefix", sa.Text(), nullable=False),
        sa.Column("due_at", TIME, nullable=False),
        sa.Column("forget_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("prefix", name="garbage_pkey"),
    )
    op.create_index("garbage_due", "garbage", ["due_at"])
    op.create_table(
        "installation",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("url_secret", sa.Text(), nullable=False),
        sa.Column("store", sa.Text()),
        sa.PrimaryKeyConstraint("id", name="installation_pkey"),
    )
    op.create_table(
        "lanes",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("priority", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("batch", sa.Text(), nullable=False),
        sa.Column("open", sa.Boolean(), server_default=sa.true(), nullable=False),
        sa.Column("started", sa.Double(), server_default="0", nullable=False),
        sa.Column("served", sa.Double(), server_default="0", nullable=False),
        sa.CheckConstraint("priority IN ('interactive', 'normal', 'bulk')", name="lanes_priority"),
        sa.PrimaryKeyConstraint("id", name="lanes_pkey"),
        sa.UniqueConstraint(
            "pool", "priority", "tenant", "batch", name="lanes_pool_priority_tenant_batch_key"
        ),
    )
    op.create_table(
        "pools",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("binding", sa.Text(), nullable=False),
        sa.Column("card", sa.Text(), nullable=False),
        sa.Column("bound_at", TIME, nullable=False),
        sa.Column("bulk_credit", sa.Double(), server_default="0", nullable=False),
        sa.Column("mean_work", sa.Double()),
        sa.Column("mean_busy_seconds", sa.Double()),
        sa.Column("mean_finish_seconds", sa.Double()),
        sa.PrimaryKeyConstraint("name", name="pools_pkey"),
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("layout", sa.Text(), nullable=False),
        sa.Column("gpus", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("trouble", sa.Text()),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("seen_at", TIME, nullable=False),
        sa.Column("live_until", TIME, nullable=False),
        sa.CheckConstraint(
            "state IN ('starting', 'idle', 'woken', 'busy', 'unwell', 'stopping')",
            name="replicas_state",
        ),
        sa.PrimaryKeyConstraint("id", name="replicas_pkey"),
    )
    op.create_table(
        "shares",
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("priority", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("started", sa.Double(), server_default="0", nullable=False),
        sa.Column("served", sa.Double(), server_default="0", nullable=False),
        sa.PrimaryKeyConstraint("pool", "priority", "tenant", name="shares_pkey"),
    )
    op.create_table(
        "texts",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("body", sa.Text(), nullable=False),
        sa.Column("used_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("digest", name="texts_pkey"),
    )
    op.create_index("texts_by_use", "texts", ["used_at"])
    op.create_table(
        "jobs",
        sa.Column("id", ID, nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("lane_id", sa.Integer(), nullable=False),
        sa.Column("place", sa.BigInteger(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.Column("priority", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("request", sa.Text(), nullable=False),
        sa.Column("request_negative", sa.Text()),
        sa.Column("recipe", sa.Text()),
        sa.Column("recipe_negative", sa.Text()),
        sa.Column("idempotency_key", sa.Text()),
        sa.Column("request_digest", sa.Text()),
        sa.Column("webhook_url", sa.Text()),
        sa.Column("work", sa.Double()),
        sa.Column("step", sa.Integer(), server_default="0", nullable=False),
        sa.Column("steps", sa.Integer()),
        sa.Column("attempt", sa.Integer(), server_default="0", nullable=False),
        sa.Column("attempts", sa.Integer(), server_default="0", nullable=False),
        sa.Column("not_before", TIME),
        sa.Column("replica_id", sa.Text()),
        sa.Column("claimed_at", TIME),
        sa.Column("lease_until", TIME),
        sa.Column("attempt_gpu_seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("gpu_seconds", sa.Double(), server_default="0", nullable=False),
        sa.Column("provenance", sa.JSON()),
        sa.Column("warnings", sa.JSON()),
        sa.Column("timings", sa.JSON()),
        sa.Column("output_key", sa.Text()),
        sa.Column("output", sa.JSON()),
        sa.Column("error_code", sa.Text()),
        sa.Column("error_message", sa.Text()),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("started_at", TIME),
        sa.Column("finished_at", TIME),
        sa.CheckConstraint("(status = 'failed') = (error_code IS NOT NULL)", name="jobs_error"),
        sa.CheckConstraint("(status = 'running') = (lease_until IS NOT NULL)", name="jobs_lease"),
        sa.CheckConstraint("(status = 'succeeded') = (output_key IS NOT NULL)", name="jobs_output"),
        sa.CheckConstraint(
            "(status IN ('queued', 'running')) = (finished_at IS NULL)", name="jobs_finish"
        ),
        sa.CheckConstraint(
            "status IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')",
            name="jobs_status",
        ),
        sa.ForeignKeyConstraint(["lane_id"], ["lanes.id"], name="jobs_lane_id_fkey"),
        sa.PrimaryKeyConstraint("id", name="jobs_pkey"),
    )
    op.create_index("jobs_by_status", "jobs", ["status", "created_at", "id"])
    op.create_index(
        "jobs_finished",
        "jobs",
        ["finished_at"],
        postgresql_where=sa.text("finished_at IS NOT NULL"),
        sqlite_where=sa.text("finished_at IS NOT NULL"),
    )
    op.create_index(
        "jobs_idempotency",
        "jobs",
        ["tenant", "idempotency_key"],
        unique=True,
        postgresql_where=sa.text("idempotency_key IS NOT NULL"),
        sqlite_where=sa.text("idempotency_key IS NOT NULL"),
    )
    op.create_index(
        "jobs_of_tenant",
        "jobs",
        ["tenant", "status", "created_at", "id"],
        postgresql_ops={"created_at": "NULLS FIRST"},
    )
    op.create_index(
        "jobs_ready",
        "jobs",
        ["lane_id", "place", "id"],
        postgresql_where=sa.text("status = 'queued'"),
        sqlite_where=sa.text("status = 'queued'"),
    )
    op.create_index(
        "jobs_recipe_negative",
        "jobs",
        ["recipe_negative"],
        postgresql_where=sa.text("recipe_negative IS NOT NULL"),
        sqlite_where=sa.text("recipe_negative IS NOT NULL"),
    )
    op.create_index(
        "jobs_request_negative",
        "jobs",
        ["request_negative"],
        postgresql_where=sa.text("request_negative IS NOT NULL"),
        sqlite_where=sa.text("request_negative IS NOT NULL"),
    )
    op.create_table(
        "replica_pools",
        sa.Column("replica_id", sa.Text(), nullable=False),
        sa.Column("pool", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(
            ["replica_id"],
            ["replicas.id"],
            name="replica_pools_replica_id_fkey",
            ondelete="CASCADE",
        ),
        sa.PrimaryKeyConstraint("replica_id", "pool", name="replica_pools_pkey"),
    )
    op.create_table(
        "attempts",
        sa.Column("job_id", ID, nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("replica_id", sa.Text(), nullable=False),
        sa.Column("layout", sa.Text(), nullable=False),
        sa.Column("outcome", sa.Text(), nullable=False),
        sa.Column("error_code", sa.Text()),
        sa.Column("error_message", sa.Text()),
        sa.Column("gpu_seconds", sa.Double(), nullable=False),
        sa.Column("started_at", TIME, nullable=False),
        sa.Column("ended_at", TIME, nullable=False),
        sa.CheckConstraint(
            "outcome IN ('succeeded', 'failed', 'cancelled', 'handed_back')",
            name="attempts_outcome",
        ),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name="attempts_job_id_fkey", ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("job_id", "attempt", name="attempts_pkey"),
    )
    op.create_index("attempts_by_end", "attempts", ["ended_at"])
    identity = sa.text("INSERT INTO installation (id, url_secret) VALUES (:id, :secret)")
    op.execute(identity.bindparams(id=secrets.token_hex(8), secret=secrets.token_hex(32)))
    if op.get_bind().dialect.name == "postgresql":
        # By default, a fifth of a million rows would be dead before any vacuum, and each claim
        # would wade through them.
        op.execute(
            "ALTER TABLE jobs SET "
            "(autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000)"
        )
