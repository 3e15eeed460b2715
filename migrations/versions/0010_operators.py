"""What each worker runs on, keys that only read or that expire, and tenants' budgets."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    for table, column in (
        ("replicas", sa.Column("process", sa.Text(), server_default="", nullable=False)),
        ("replicas", sa.Column("version", sa.Text())),
        ("replicas", sa.Column("capacity", sa.Text())),
        (
            "api_keys",
            sa.Column("read_only", sa.Boolean(), server_default=sa.false(), nullable=False),
        ),
        ("api_keys", sa.Column("expires_at", sa.DateTime(timezone=True))),
        ("tenants", sa.Column("max_gpu_hours", sa.Double())),
        ("tenants", sa.Column("over_budget_until", sa.DateTime(timezone=True))),
    ):
        op.add_column(table, column)
