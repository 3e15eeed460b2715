"""`reelq keys` manages API keys, and the limits of their tenants."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from ...spec.job import Tenant
from ...spec.keys import MAX_LIMIT, Key, Limits, NewKey
from ...spec.request import Priority
from ..output import ApiKey, AsJson, note, print_json, print_table, reporting
from .key_stores import key_store
from .service import DataDir

app = typer.Typer(
    help="Create, list and revoke API keys, and limit tenants. Needs the server's REELQ_* settings "
    "or --data-dir, or else its --url and an admin key.",
    no_args_is_help=True,
)

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
_HEADER = (
    "ID",
    "TENANT",
    "ROLE",
    "MAX QUEUED",
    "MAX PRIORITY",
    "MAX GPU HOURS",
    "CREATED",
    "EXPIRES",
    "REVOKED",
    "LABEL",
)


def _parse_expiry(text: str) -> datetime:
    """Parse a length of time from now, or a date."""
    try:
        if length := re.fullmatch(r"([0-9]+)([smhd])", text):
            return datetime.now(UTC) + timedelta(**{_UNITS[length[2]]: int(length[1])})
        moment = datetime.fromisoformat(text)
    except (ValueError, OverflowError):
        raise typer.BadParameter(
            "give a length such as 90d or 12h, or a date as YYYY-MM-DD"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


ServerUrl = Annotated[
    str | None,
    typer.Option(help="Work through this server. Default: the database, or else REELQ_URL."),
]
TenantName = Annotated[
    str, typer.Option(help="The team or user. All keys of a tenant share its jobs and limits.")
]
MaxQueued = Annotated[
    str | None,
    typer.Option(
        metavar="N|none", help="The most jobs that the tenant may queue, or none to lift the limit."
    ),
]
MaxPriority = Annotated[
    Priority | None, typer.Option(help="The highest priority that the tenant may ask for.")
]
MaxGpuHours = Annotated[
    str | None,
    typer.Option(
        metavar="HOURS|none",
        help="The tenant's budget for each calendar month, or none to lift it.",
    ),
]


@app.command()
def create(
    tenant: TenantName = Tenant.name,
    admin: Annotated[
        bool, typer.Option("--admin", help="Let the key see and control the work of all tenants.")
    ] = False,
    read_only: Annotated[
        bool,
        typer.Option(
            "--read-only",
            help="Let the key change nothing and read no secret. For Prometheus, add --admin.",
        ),
    ] = False,
    expires: Annotated[
        datetime | None,
        typer.Option(
            parser=_parse_expiry,
            metavar="WHEN",
            help="End the key after a time such as 90d or 12h, or at the start of a date in UTC.",
        ),
    ] = None,
    label: Annotated[str, typer.Option(help="A note on what the key is for.")] = "",
    max_queued: MaxQueued = None,
    max_priority: MaxPriority = None,
    max_gpu_hours: MaxGpuHours = None,
    data_dir: DataDir = None,
    url: ServerUrl = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Create a key and print it. It is shown only once, and from now on requests need a key."""
    limits = _limit_changes(max_queued, max_priority, max_gpu_hours)
    new = NewKey(
        tenant=tenant, admin=admin, read_only=read_only, expires_at=expires, label=label, **limits
    )
    with reporting(as_json), key_store(url, api_key, data_dir, may_be_new=True) as store:
        created = store.create_key(new)
    if as_json:
        return print_json(created)
    note(f"Created {created.id} for tenant {created.tenant}. Its secret is shown only now:")
    print(created.key)


@app.command("list")
def list_keys(
    data_dir: DataDir = None, url: ServerUrl = None, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """List all keys, including revoked and expired ones, with their tenants' limits."""
    with reporting(as_json), key_store(url, api_key, data_dir) as store:
        found = store.list_keys()
    if as_json:
        return print_json(found)
    print_table([_HEADER, *map(_row, found)])


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="The key's id, or the key itself.")],
    data_dir: DataDir = None,
    url: ServerUrl = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key permanently. Every API process refuses it by the time this returns."""
    with reporting(as_json), key_store(url, api_key, data_dir) as store:
        revoked = store.revoke_key(key)
    if as_json:
        return print_json(revoked)
    print(f"Revoked {revoked.id} of tenant {revoked.tenant}")


@app.command()
def limit(
    tenant: TenantName,
    max_queued: MaxQueued = None,
    max_priority: MaxPriority = None,
    max_gpu_hours: MaxGpuHours = None,
    data_dir: DataDir = None,
    url: ServerUrl = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Change a tenant's limits, and show them. A limit that you leave out stays as it is."""
    limits = Limits(**_limit_changes(max_queued, max_priority, max_gpu_hours))
    with reporting(as_json), key_store(url, api_key, data_dir) as store:
        after = store.set_limits(tenant, limits)
    if as_json:
        return print_json(after)
    jobs = after.max_queued or "any number of"
    sentence = f"Tenant {tenant} may queue {jobs} jobs, at priorities up to {after.max_priority}"
    if after.max_gpu_hours is not None:
        sentence += f", and use {after.max_gpu_hours:g} GPU hours a month"
    print(sentence)


def _limit_changes(
    max_queued: str | None, max_priority: Priority | None, max_gpu_hours: str | None
) -> dict[str, Any]:
    """Return the limits that the flags name, with None for one that is to be lifted."""
    changes: dict[str, Any] = {"max_priority": max_priority} if max_priority else {}
    for name, text, remedy in (
        ("max_queued", max_queued, f"give a number of jobs from 1 to {MAX_LIMIT:,}, or none"),
        ("max_gpu_hours", max_gpu_hours, "give a number of hours such as 500, or none"),
    ):
        if text is None:
            continue
        try:
            limit = Limits.model_validate({name: None if text.lower() == "none" else text})
        except ValueError:
            raise typer.BadParameter(remedy, param_hint=f"'--{name.replace('_', '-')}'") from None
        changes |= limit.changes()
    return changes


def _row(key: Key) -> tuple[object, ...]:
    role = "admin" if key.admin else "user"
    if key.read_only:
        role += ",read-only"
    hours = None if key.max_gpu_hours is None else f"{key.max_gpu_hours:g}"
    return (
        key.id,
        key.tenant,
        role,
        key.max_queued,
        key.max_priority,
        hours,
        key.created_at,
        key.expires_at,
        key.revoked_at,
        key.label,
    )
