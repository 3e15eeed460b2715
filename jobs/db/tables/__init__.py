"""The whole schema. A test checks that the migrations produce exactly these tables."""

from .auth import api_keys, tenants, tokens
from .base import metadata
from .batches import (
    HELD,
    NOT_COMPLETED,
    NOT_EXPIRED,
    OUTCOMES,
    WITH_JOBS,
    BatchRecord,
    BatchState,
    RowRecord,
    Variant,
    batch_flags,
    batch_holds,
    batch_rows,
    batches,
    clips,
    identity_of,
    scores,
)
from .fleet import drains, paces, pools, replica_pools, replicas
from .job_record import JobRecord, StoredArtifact
from .queue import attempts, has_status, jobs, lanes, shares, texts
from .stats import KEY, ledger, rollups
from .storage import attached, garbage, installation, states, uploads, view_inputs
from .webhooks import deliveries, webhook_secrets

__all__ = [
    "HELD",
    "KEY",
    "NOT_COMPLETED",
    "NOT_EXPIRED",
    "OUTCOMES",
    "WITH_JOBS",
    "BatchRecord",
    "BatchState",
    "JobRecord",
    "RowRecord",
    "StoredArtifact",
    "Variant",
    "api_keys",
    "attached",
    "attempts",
    "batch_flags",
    "batch_holds",
    "batch_rows",
    "batches",
    "clips",
    "deliveries",
    "drains",
    "garbage",
    "has_status",
    "identity_of",
    "installation",
    "jobs",
    "lanes",
    "ledger",
    "metadata",
    "paces",
    "pools",
    "replica_pools",
    "replicas",
    "rollups",
    "scores",
    "shares",
    "states",
    "tenants",
    "texts",
    "tokens",
    "uploads",
    "view_inputs",
    "webhook_secrets",
]
