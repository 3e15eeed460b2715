"""The tables that know what is in the store."""

import sqlalchemy as sa
from sqlalchemy import Column, Integer, Text

from ..database import Moment
from .base import Id, Json, metadata

installation = sa.Table(
    "installation",
    metadata,
    Column("id", Text, primary_key=True),
    Column("url_secret", Text, nullable=False),
    Column("store", Text),  # This is the API's store, or null until an API has started.
)

# Only objects that are listed here are ever deleted from the store.
garbage = sa.Table(
    "garbage",
    metadata,
    Column("prefix", Text, primary_key=True),
    Column("due_at", Moment, nullable=False),
    Column("forget_at", Moment, nullable=False),
    sa.Index("garbage_due", "due_at"),
)

# See storage/states.py.
states = sa.Table(
    "states",
    metadata,
    Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("chunk", Integer, primary_key=True),
    Column("step", Integer, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("layouts", Json, nullable=False),
    Column("made_for", Text, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("bytes", sa.BigInteger, nullable=False),
)

uploads = sa.Table(
    "uploads",
    metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    # The key is new each time the file is stored, since an old one may still be listed as garbage.
    Column("key", Text, nullable=False),
    Column("bytes", sa.BigInteger, nullable=False),
    # These are 0 for an attachment, which is never decoded.
    Column("width", Integer, nullable=False),
    Column("height", Integer, nullable=False),
    Column("used_at", Moment, nullable=False),
    # These are null for an upload from before migration 0009, and `fps` is for any image.
    Column("num_frames", Integer),
    Column("fps", sa.Double),
    Column("pixels", Text),  # This is null for an upload from before migration 0019.
    Column("sha256", Text),  # Only an attachment has this.
    sa.Index("uploads_by_use", "used_at"),
)

# The attachments that a row had with each of its jobs. An entry keeps its upload from expiring
# while that job exists or is still its row's.
attached = sa.Table(
    "attached",
    metadata,
    Column("upload_id", sa.ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True),
    Column("job_id", Id, primary_key=True),
    sa.Index("attached_to_job", "job_id"),
)

# The uploads that a job's `views` name, which are kept as long as the job is. Its other inputs
# are columns of `jobs`.
view_inputs = sa.Table(
    "view_inputs",
    metadata,
    Column("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("upload_id", Text, nullable=False),
    sa.Index("view_inputs_by_upload", "upload_id"),
)
