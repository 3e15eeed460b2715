"""A tenant's budget of GPU hours for each calendar month, in UTC.

Submissions count the tenant's usage afresh. Claims must stay quick, so they only read a mark that
upkeep leaves on each tenant whose budget is used up. The mark runs out at the end of the month.
"""

from collections.abc import Collection
from datetime import datetime

import sqlalchemy as sa

from ...spec.admin import GpuSeconds
from ...spec.job import Tenant
from ...spec.keys import TenantUsage
from ..db.database import Database, Moment, now
from ..db.tables import has_status, jobs, ledger, rollups, tenants
from ..errors import BudgetExhausted
from .buckets import periods

_NAMES = sa.bindparam("names", type_=sa.Text, expanding=True)
_SINCE = sa.bindparam("since", type_=Moment)
_USES = [f"gpu.{use}" for use in GpuSeconds.model_fields if use not in ("idle", "total", "running")]
_FOLDED = sum(
    (sa.func.coalesce(rollups.c.sums[use].as_float(), 0) for use in _USES), start=sa.literal(0.0)
)
# One statement sees one snapshot, so seconds that move between these tables are counted once.
_PARTS = sa.union_all(
    sa.select(rollups.c.tenant, _FOLDED.label("seconds")).where(
        rollups.c.step == "month", rollups.c.start == _SINCE, rollups.c.tenant.in_(_NAMES)
    ),
    sa.select(ledger.c.tenant, ledger.c.gpu_seconds).where(
        ledger.c.kind == "attempt", ledger.c.ended_at >= _SINCE, ledger.c.tenant.in_(_NAMES)
    ),
    sa.select(jobs.c.tenant, jobs.c.attempt_gpu_seconds).where(
        has_status("running"), jobs.c.tenant.in_(_NAMES)
    ),
).subquery()
_SECONDS = sa.select(_PARTS.c.tenant, sa.func.sum(_PARTS.c.seconds)).group_by(_PARTS.c.tenant)
_WATCHED = sa.select(tenants).where(
    tenants.c.max_gpu_hours.is_not(None) | tenants.c.over_budget_until.is_not(None)
)


def usage_of(connection: sa.Connection, tenant: Tenant) -> TenantUsage:
    """Return a tenant's GPU hours this month, with its limits."""
    since, until = _this_month(connection)
    return TenantUsage(
        tenant=tenant.name,
        since=since,
        until=until,
        gpu_hours=_hours_used(connection, [tenant.name], since)[tenant.name],
        max_gpu_hours=tenant.max_gpu_hours,
        max_queued=tenant.max_queued,
        max_priority=tenant.max_priority,
    )


def require_budget(connection: sa.Connection, tenant: Tenant) -> None:
    """Refuse new jobs of a tenant whose budget is used up."""
    if tenant.max_gpu_hours is None:
        return
    usage = usage_of(connection, tenant)
    if usage.gpu_hours >= tenant.max_gpu_hours:
        raise BudgetExhausted(
            f"Tenant {tenant.name} has used {usage.gpu_hours:g} GPU hours this month, and its "
            f"budget is {tenant.max_gpu_hours:g}. Submit again from {usage.until:%Y-%m-%d} UTC, or "
            "ask the operator to raise it. Jobs that are already queued wait until then"
        )


def over_budget_warning(tenant: str) -> str:
    """Return the warning on the queued jobs and batches of a tenant whose budget is used up."""
    return (
        f"Tenant {tenant} has used up this month's GPU hours. Its queued jobs wait until the next "
        "month begins in UTC, or until the operator raises its budget"
    )


def mark_exhausted(db: Database) -> None:
    """Hold the queued jobs of tenants whose budget is used up, and release those of the others."""
    with db.connect() as connection:
        watched = connection.execute(_WATCHED).all()
        if not watched:
            return
        since, until = _this_month(connection)
        hours = _hours_used(connection, [tenant.name for tenant in watched], since)
        for tenant in watched:
            budget = tenant.max_gpu_hours
            mark = until if budget is not None and hours[tenant.name] >= budget else None
            if mark != tenant.over_budget_until:
                # An admin may have changed the budget since it was read.
                unchanged = tenants.update().filter_by(name=tenant.name, max_gpu_hours=budget)
                connection.execute(unchanged.values(over_budget_until=mark))


def _this_month(connection: sa.Connection) -> tuple[datetime, datetime]:
    moment = connection.execute(sa.select(now())).scalar_one()
    return next(periods(moment, moment, "month"))


def _hours_used(
    connection: sa.Connection, names: Collection[str], since: datetime
) -> dict[str, float]:
    seconds = dict(connection.execute(_SECONDS, {"names": names, "since": since}).all())
    return {name: seconds.get(name, 0) / 3600 for name in names}
