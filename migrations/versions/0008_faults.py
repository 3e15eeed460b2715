"""Bounded hand-backs, lasting drains, job sizes, artifacts, and bindings as keys."""

import json
import re

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

SENTENCE = r"(.*?)(?: at revision ([0-9a-f]+))? with guardrails (required|on|off)"


def upgrade() -> None:
    for column in (
        sa.Column("recipe_binding", sa.Text()),
        sa.Column("need_tokens", sa.Integer()),
        sa.Column("need_pixels", sa.Integer()),
        sa.Column("deferrals", sa.Integer(), server_default="0", nullable=False),
        sa.Column("busy_until", sa.DateTime(timezone=True)),
        sa.Column("intake_warnings", sa.JSON()),
        sa.Column("artifacts", sa.JSON()),
    ):
        op.add_column("jobs", column)
    op.execute(
        "UPDATE jobs SET intake_warnings = warnings "
        "WHERE finished_at IS NULL AND warnings IS NOT NULL"
    )
    op.drop_index("jobs_of_tenant", "jobs")
    op.create_index(
        "jobs_of_tenant",
        "jobs",
        ["tenant", "status", "pool", "priority", "created_at", "id"],
        postgresql_ops={"created_at": "NULLS FIRST"},
    )
    _upgrade_scheduling()
    op.create_table(
        "drains",
        sa.Column("worker", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("worker", name="drains_pkey"),
    )
    op.execute("INSERT INTO drains SELECT DISTINCT worker FROM replicas WHERE drained")
    op.drop_column("replicas", "drained")
    for table in ("pools", "batches"):
        _turn_sentences_into_keys(sa.table(table, sa.column("binding")))


def _upgrade_scheduling() -> None:
    for table, name in (("pools", "normal_credit"), ("shares", "lane_clock")):
        op.add_column(table, sa.Column(name, sa.Double(), server_default="0", nullable=False))
    op.execute("""
        UPDATE shares SET lane_clock = coalesce((
            SELECT max(started) FROM lanes WHERE lanes.pool = shares.pool
            AND lanes.priority = shares.priority AND lanes.tenant = shares.tenant), 0)
    """)
    op.drop_column("lanes", "started")
    op.create_index(
        "lanes_by_turn", "lanes", ["pool", "open", "priority", "tenant", "served", "id"]
    )


def _turn_sentences_into_keys(table: sa.TableClause) -> None:
    connection = op.get_bind()
    for sentence in connection.scalars(sa.select(table.c.binding).distinct()).all():
        if parts := re.fullmatch(SENTENCE, sentence or "", re.DOTALL):
            key = json.dumps(parts.groups())
            connection.execute(table.update().filter_by(binding=sentence).values(binding=key))
