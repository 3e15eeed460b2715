"""The length and frame rate of an uploaded video, from which a job's chunks are planned."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("uploads", sa.Column("num_frames", sa.Integer()))
    op.add_column("uploads", sa.Column("fps", sa.Double()))
