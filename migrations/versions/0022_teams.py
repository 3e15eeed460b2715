"""The replicas of an elastic node join teams, and a team's time comes out of their uptime."""

import sqlalchemy as sa
from alembic import op

revision = "0022"
down_revision = "0021"


def upgrade() -> None:
    op.add_column("replicas", sa.Column("elastic_ranks", sa.Integer()))
    op.add_column("replicas", sa.Column("joined_job", sa.Text()))
    op.add_column("replicas", sa.Column("joined_attempt", sa.Integer()))
    op.add_column("ledger", sa.Column("home_layout", sa.Text()))
