"""Keys and their tenants, webhook secrets and deliveries."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

ID = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "tenants",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("max_queued", sa.Integer()),
        sa.Column("max_priority", sa.Text(), server_default="interactive", nullable=False),
        sa.PrimaryKeyConstraint("name", name="tenants_pkey"),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("admin", sa.Boolean(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("created_at", TIME, nullable=False),
        sa.Column("revoked_at", TIME),
        sa.PrimaryKeyConstraint("id", name="api_keys_pkey"),
        sa.UniqueConstraint("digest", name="api_keys_digest_key"),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], name="api_keys_tenant_fkey"),
    )
    op.create_table(
        "webhook_secrets",
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("secret", sa.Text(), nullable=False),
        sa.Column("previous", sa.Text()),
        sa.Column("previous_until", TIME),
        sa.PrimaryKeyConstraint("tenant", name="webhook_secrets_pkey"),
    )
    op.create_table(
        "deliveries",
        sa.Column("id", ID, nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("job_id", ID),
        sa.Column("data", sa.Text()),
        sa.Column("url", sa.Text(), nullable=False),
        sa.Column("receiver", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("failures", sa.Integer(), server_default="0", nullable=False),
        sa.Column("attempts", sa.JSON(), nullable=False),
        sa.Column("due_at", TIME),
        sa.Column("created_at", TIME, nullable=False),
        sa.PrimaryKeyConstraint("id", name="deliveries_pkey"),
        sa.ForeignKeyConstraint(
            ["job_id"], ["jobs.id"], name="deliveries_job_id_fkey", ondelete="CASCADE"
        ),
        sa.CheckConstraint("status IN ('pending', 'delivered', 'failed')", "deliveries_status"),
        sa.CheckConstraint("(status = 'pending') = (due_at IS NOT NULL)", "deliveries_pending"),
        sa.CheckConstraint("(job_id IS NULL) <> (data IS NULL)", "deliveries_subject"),
    )
    waiting = sa.text("due_at IS NOT NULL")
    op.create_index(
        "deliveries_due", "deliveries", ["due_at"], postgresql_where=waiting, sqlite_where=waiting
    )
    op.create_index("deliveries_of_job", "deliveries", ["job_id"])
    op.create_index("deliveries_of_tenant", "deliveries", ["tenant", "id"])
