"""`reelq keys` manages API keys. It works directly on the database, so it needs no key itself."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ...spec.errors import CannotServe
from ...spec.job import Tenant
from ...spec.request import Priority
from ..output import AsJson, note, print_json, print_table, reporting
from .service import DataDir

if TYPE_CHECKING:
    from ...jobs.db.database import Database

app = typer.Typer(
    help="Create, list and revoke API keys. Needs the server's REELQ_* settings or --data-dir.",
    no_args_is_help=True,
)

TenantName = Annotated[
    str, typer.Option(help="The team or user. All keys of a tenant share its jobs and limits.")
]
MaxQueued = Annotated[
    int | None, typer.Option(min=1, max=10**9, help="The most jobs that the tenant may queue.")
]
MaxPriority = Annotated[
    Priority | None, typer.Option(help="The highest priority that the tenant may ask for.")
]


@app.command()
def create(
    tenant: TenantName = Tenant.name,
    admin: Annotated[
        bool, typer.Option("--admin", help="Let the key see and control the work of all tenants.")
    ] = False,
    label: Annotated[str, typer.Option(help="A note on what the key is for.")] = "",
    max_queued: MaxQueued = None,
    max_priority: MaxPriority = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Create a key and print it. It is shown only once, and from now on requests need a key."""
    from ...jobs.auth import keys

    limits = {"max_queued": max_queued, "max_priority": max_priority}
    given = {name: value for name, value in limits.items() if value is not None}
    with reporting(as_json), _database(data_dir, may_be_new=True) as db:
        key, secret = keys.create(db, tenant, admin=admin, label=label, **given)
    if as_json:
        return print_json({"key": secret, **asdict(key)})
    note(f"Created {key.id} for tenant {key.tenant}. Its secret is shown only now:")
    print(secret)


@app.command("list")
def list_keys(data_dir: DataDir = None, as_json: AsJson = False) -> None:
    """List all keys, including revoked ones, with their tenants' limits."""
    from ...jobs.auth import keys

    with reporting(as_json), _database(data_dir) as db:
        found = keys.describe(db)
    if as_json:
        return print_json(found)
    header = ("ID", "TENANT", "ROLE", "MAX QUEUED", "MAX PRIORITY", "CREATED", "REVOKED", "LABEL")
    rows = [
        (
            *(key.id, key.tenant, "admin" if key.admin else "user"),
            *(key.max_queued, key.max_priority, key.created_at, key.revoked_at, key.label),
        )
        for key in found
    ]
    print_table([header, *rows])


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="The key's id, or the key itself.")],
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Revoke a key permanently. Every API process refuses it by the time this returns."""
    from ...jobs.auth import keys

    with reporting(as_json), _database(data_dir) as db:
        revoked = keys.revoke(db, key)
    if as_json:
        return print_json(revoked)
    print(f"Revoked {revoked.id} of tenant {revoked.tenant}")


@app.command()
def limit(
    tenant: TenantName,
    max_queued: MaxQueued = None,
    max_priority: MaxPriority = None,
    data_dir: DataDir = None,
    as_json: AsJson = False,
) -> None:
    """Replace a tenant's limits. A limit that you leave out is removed."""
    from ...jobs.auth import keys

    limits = Tenant(tenant, max_queued, max_priority or Tenant.max_priority)
    with reporting(as_json), _database(data_dir) as db:
        keys.set_limits(db, limits)
    if as_json:
        return print_json(limits)
    most = max_queued or "any number of"
    print(f"Tenant {tenant} may queue {most} jobs, at priorities up to {limits.max_priority}")


@contextlib.contextmanager
def _database(data_dir: Path | None, *, may_be_new: bool = False) -> Iterator["Database"]:
    from ...jobs.db import schema
    from ...jobs.db.database import open_database
    from ...jobs.settings import load_settings

    settings = load_settings(data_dir=data_dir)
    is_new = settings.database_url is None and not settings.sqlite_path.exists()
    if is_new and not may_be_new:
        raise CannotServe(
            f"REELQ_DATABASE_URL is not set, and {settings.data_dir} holds no queue. Give this "
            "command the server's settings or its --data-dir"
        )
    with contextlib.closing(open_database(settings)) as db:
        if is_new:
            note(f"Starting a new queue in {settings.data_dir.resolve()}")
            schema.upgrade(db)
        schema.require_current(db)
        yield db
