"""Each job and batch records the release that stored it, whose defaults it keeps."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    # Release 1 had release 2's defaults, so the two need not be told apart.
    for table in "jobs", "batches":
        op.add_column(table, sa.Column("release", sa.Integer(), nullable=False, server_default="2"))
