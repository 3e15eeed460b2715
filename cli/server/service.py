"""The commands that run the service: serve, api, worker and migrate."""

import re
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ...spec.errors import CannotServe
from ...spec.job import DEFAULT_POOL
from ...spec.options import EngineOptions
from ...spec.request import POOL_PATTERN
from ..flags.engine import with_engine_flags
from .logs import log_to_stderr


def _check_pool_names(names: list[str] | None) -> list[str] | None:
    for name in names or ():
        if not re.fullmatch(POOL_PATTERN, name):
            raise typer.BadParameter(f"{name!r} should be up to 63 letters, digits and . _ -")
    return names


def _check_worker_name(name: str | None) -> str | None:
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,252}", name):
        raise typer.BadParameter(f"{name!r} should be up to 253 letters, digits and . _ -")
    return name


Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[
    int, typer.Option(min=0, max=65535, help="The port to listen on. 0 picks a free one.")
]
NoAuth = Annotated[
    bool,
    typer.Option(
        "--no-auth", help="Accept connections from other machines although no API key exists."
    ),
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        help="The folder for the queue and the clips, unless REELQ_DATABASE_URL and "
        "REELQ_STORAGE_URL are set. Default: .reelq."
    ),
]
MediaPath = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        file_okay=False,
        help="Let requests to /v1 name files in this folder as their input.",
    ),
]
Pools = Annotated[
    list[str] | None,
    typer.Option(
        "--pool",
        callback=_check_pool_names,
        help="The pool whose jobs to run. Repeat it to serve further pools while the first has no "
        "work. Default: the pool named default.",
    ),
]
Rebind = Annotated[
    bool,
    typer.Option(
        "--rebind",
        help="Switch pools that serve another model, and their queued jobs, to this one.",
    ),
]


@partial(with_engine_flags, worker=True)
def serve(
    engine: EngineOptions,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    no_auth: NoAuth = False,
    data_dir: DataDir = None,
    allowed_local_media_path: MediaPath = None,
    pools: Pools = None,
    rebind: Rebind = False,
) -> None:
    """Run the API and a worker together."""
    from ...deployment import Deployment, place_in_pools
    from ...jobs.settings import load_settings

    log_to_stderr()
    settings = load_settings(data_dir=data_dir, allowed_local_media_path=allowed_local_media_path)
    pools = pools or [DEFAULT_POOL]
    placement = place_in_pools(engine, settings, pools, rebind=rebind)
    with Deployment(settings) as deployment:
        deployment.add_api(host, port, no_auth=no_auth, alone=False)
        deployment.add_worker(placement, pools, rebind=rebind)
        deployment.run()


def api(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    no_auth: NoAuth = False,
    data_dir: DataDir = None,
    allowed_local_media_path: MediaPath = None,
) -> None:
    """Run the API alone. It needs no GPU."""
    from ...deployment import Deployment
    from ...jobs.settings import load_settings

    log_to_stderr()
    settings = load_settings(data_dir=data_dir, allowed_local_media_path=allowed_local_media_path)
    with Deployment(settings) as deployment:
        deployment.add_api(host, port, no_auth=no_auth, alone=True)
        deployment.run()


@partial(with_engine_flags, worker=True)
def worker(
    engine: EngineOptions,
    data_dir: DataDir = None,
    pools: Pools = None,
    rebind: Rebind = False,
    name: Annotated[
        str | None,
        typer.Option(
            callback=_check_worker_name,
            help="A name that no other live worker has. Restarted under it, the worker keeps its "
            "drain and frees its old jobs at once. Default: the host's name and a random ending.",
        ),
    ] = None,
    health_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            help="Answer /health/live and /health/ready on this port, at every address.",
        ),
    ] = None,
    exit_when_idle: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Exit with 0 after this long without a job."),
    ] = None,
) -> None:
    """Run a worker alone, with the API's REELQ_* settings."""
    from ...deployment import Deployment, place_in_pools
    from ...jobs.settings import load_settings

    log_to_stderr()
    settings = load_settings(data_dir=data_dir)
    pools = pools or [DEFAULT_POOL]
    placement = place_in_pools(engine, settings, pools, rebind=rebind)
    if settings.database_url is None and not settings.sqlite_path.exists():
        raise CannotServe(
            f"REELQ_DATABASE_URL is not set, and {settings.data_dir} holds no queue. Give this "
            "worker the API's settings, or run both together with `reelq serve`"
        )
    with Deployment(settings) as deployment:
        if health_port:
            deployment.add_probes(health_port)
        deployment.add_worker(placement, pools, rebind=rebind, name=name)
        deployment.run(exit_when_idle)


def migrate(
    data_dir: DataDir = None,
    adopt_store: Annotated[
        bool,
        typer.Option(
            "--adopt-store", help="Record that you have moved the clips to REELQ_STORAGE_URL."
        ),
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Migrate even if other processes use the database.")
    ] = False,
) -> None:
    """Create the database's tables, or upgrade them to this version."""
    from ...deployment import with_retries
    from ...jobs.db import schema
    from ...jobs.db.database import open_database
    from ...jobs.settings import load_settings
    from ...jobs.storage import marker
    from ...jobs.storage.store import open_store

    log_to_stderr()
    settings = load_settings(data_dir=data_dir)
    with closing(open_database(settings)) as db:
        revision = with_retries(lambda: schema.upgrade(db, force=force))
        print(f"The database is at schema {revision}.")
        if adopt_store:
            store = open_store(settings)
            marker.adopt_store(db, store, force=True)
            print(f"Its clips are in {store.location}.")
