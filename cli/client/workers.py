"""`reelq workers` lists, drains and resumes a server's workers."""

import time
from collections import Counter
from typing import Annotated

import typer

from ...client.admin import AdminClient
from ...spec.admin import Worker
from ...spec.errors import ReelqError
from ..output import (
    ApiKey,
    AsJson,
    Url,
    has_subcommand,
    note,
    print_json,
    print_table,
    reporting,
    warn,
)

app = typer.Typer(help="List, drain and resume workers. Needs an admin key, if there are keys.")

Name = Annotated[str, typer.Argument(help="The worker's name.")]
NameUnlessAll = Annotated[str | None, typer.Argument(help="The worker's name.")]
AllWorkers = Annotated[bool, typer.Option("--all", help="Every live worker, instead of one.")]

_POLL_SECONDS = 0.5
_HEADER = ("NAME", "STATE", "POOLS", "REPLICAS", "GPUS", "MEMORY", "JOBS", "VERSION", "LAST SEEN")


def list_workers(
    context: typer.Context, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False
) -> None:
    """List the live workers and the lost ones. `reelq workers` alone does the same."""
    if has_subcommand(context):
        return
    with reporting(as_json), AdminClient(url, api_key) as client:
        found = client.workers()
    if as_json:
        return print_json(found)
    rows = [_row(worker, _state(worker)) for worker in found.data]
    rows += [_row(worker, "lost") for worker in found.lost]
    print_table([_HEADER, *rows])
    for worker in (*found.data, *found.lost):
        troubles = [replica.trouble for replica in worker.replicas if replica.trouble]
        for trouble in dict.fromkeys(troubles):
            note(f"{worker.name}: {trouble}")
    for pool in found.unserved:
        warn(pool.message)


app.callback(invoke_without_command=True)(list_workers)
app.command("list")(list_workers)


@app.command()
def drain(
    name: NameUnlessAll = None,
    all_workers: AllWorkers = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Return only when its jobs have ended.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Have a worker finish its jobs and take no new ones, until it is resumed."""
    with reporting(as_json), AdminClient(url, api_key) as client:
        names = _chosen_names(client, name, all_workers)
        workers = [client.set_drained(chosen, True) for chosen in names]
        busy = [worker.name for worker in workers if worker.drain == "draining"]
        if wait and busy:
            note(f"Waiting for the jobs of {', '.join(busy)}")
        while wait and any(worker.drain == "draining" for worker in workers):
            time.sleep(_POLL_SECONDS)
            workers = [worker for worker in client.workers().data if worker.name in names]
    _print_states(workers, as_json)


@app.command()
def resume(
    name: NameUnlessAll = None,
    all_workers: AllWorkers = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Let a drained worker take jobs again."""
    with reporting(as_json), AdminClient(url, api_key) as client:
        names = _chosen_names(client, name, all_workers)
        workers = [client.set_drained(chosen, False) for chosen in names]
    _print_states(workers, as_json)


@app.command()
def forget(name: Name, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Stop listing a lost worker. That happens by itself after a day."""
    with reporting(as_json), AdminClient(url, api_key) as client:
        client.forget_worker(name)
    if as_json:
        return print_json({"name": name, "forgotten": True})
    print(f"Forgot {name}")


def _chosen_names(client: AdminClient, name: str | None, all_workers: bool) -> list[str]:
    if (name and all_workers) or not (name or all_workers):
        raise ReelqError("Give either a worker's name or --all; `reelq workers` lists the names")
    return [name] if name else [worker.name for worker in client.workers().data]


def _print_states(workers: list[Worker], as_json: bool) -> None:
    if as_json:
        return print_json(workers)
    lines = [f"{worker.name} is {_state(worker)}" for worker in workers]
    print("\n".join(lines) or "No worker is running")


def _state(worker: Worker) -> str:
    if worker.drain:
        return worker.drain
    states = Counter(replica.state for replica in worker.replicas)
    if len(states) == 1:
        return worker.replicas[0].state
    return ", ".join(f"{count} {state}" for state, count in states.items())


def _row(worker: Worker, state: str) -> tuple[object, ...]:
    first = worker.replicas[0]
    device = (first.hardware or "").partition(" x ")[2] or "GPU"
    return (
        worker.name,
        state,
        ",".join(worker.pools),
        f"{len(worker.replicas)} x {'elastic' if first.elastic else first.layout}",
        f"{sum(replica.gpus for replica in worker.replicas)} x {device}",
        f"{first.memory_mb / 1024:.1f} GiB" if first.memory_mb else first.memory_mb,
        sum(len(replica.jobs) for replica in worker.replicas),
        worker.version,
        worker.seen_at,
    )
