"""Alembic revisions, applied by `reelq migrate`."""
