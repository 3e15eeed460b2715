"""`reelq jobs` shows, cancels, downloads and deletes jobs on a server."""

import itertools
import json
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from ...client import Client, JobFailed
from ...client.admin import AdminClient
from ...spec.admin import Attempt
from ...spec.errors import ReelqError
from ...spec.filters import JobFilter
from ...spec.job import ACTIONS, VIDEO, Job, Status
from ...spec.jsontext import as_text
from ...spec.request import Priority
from ...spec.views import prompt_of
from ..output import (
    ApiKey,
    AsJson,
    Url,
    file_name,
    has_subcommand,
    print_json,
    print_table,
    reporting,
    writable,
    writing,
)

app = typer.Typer(help="List, follow, cancel, download and delete jobs.")

JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]


def _parse_time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text} is not like 2026-03-01 or 2026-03-01T14:30Z") from None


def _time_option(text: str) -> Any:
    return typer.Option(
        parser=_parse_time, metavar="TIME", help=f"{text} Without a zone it is local."
    )


def list_jobs(
    context: typer.Context,
    status: Annotated[Status | None, typer.Option(help="Only jobs in this state.")] = None,
    pool: Annotated[str | None, typer.Option(help="Only jobs of this pool.")] = None,
    priority: Annotated[Priority | None, typer.Option(help="Only jobs of this priority.")] = None,
    batch: Annotated[str | None, typer.Option(help="Only jobs of this batch.")] = None,
    error_code: Annotated[str | None, typer.Option(help="Only jobs with this error.")] = None,
    created_after: Annotated[datetime | None, _time_option("Only jobs after this time.")] = None,
    created_before: Annotated[datetime | None, _time_option("Only jobs before this time.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="The most jobs to show.")] = 20,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first. `reelq jobs` alone does the same."""
    if has_subcommand(context):
        return
    # The flags above `limit` are named after the filter's fields, and are passed on by name.
    filters = {name: context.params[name] for name in JobFilter.model_fields}
    with reporting(as_json), Client(url, api_key) as client:
        jobs = list(itertools.islice(client.jobs(**filters), limit))
    if as_json:
        print_json(jobs)
        return
    rows = [(job.id, _state(job), job.created_at, _prompt(job)) for job in jobs]
    print_table([("ID", "STATUS", "CREATED", "PROMPT"), *rows])


app.callback(invoke_without_command=True)(list_jobs)
app.command("list")(list_jobs)


@app.command()
def show(job_id: JobId, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show one job, with the time of each stage, and the worker and outcome of each attempt."""
    with reporting(as_json), AdminClient(url, api_key) as client:
        job = client.get(job_id)
        _print_job(job, as_json, [] if as_json else client.attempts(job))


@app.command()
def wait(
    job_id: JobId,
    timeout: Annotated[float, typer.Option(min=0, help="The most seconds to wait.")] = float("inf"),
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Wait until a job ends. Exits with 1 unless it succeeded."""
    with reporting(as_json), Client(url, api_key) as client:
        try:
            job = client.wait(job_id, timeout=timeout)
        except TimeoutError as error:
            raise ReelqError(str(error)) from None
    _print_job(job, as_json)
    if job.status != "succeeded":
        raise JobFailed(job)


@app.command()
def download(
    job_id: JobId,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write. Default: ID.mp4 or ID.png."),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Save a job's clip, and any actions or cameras' clips beside it, waiting until it is ready."""
    with reporting(as_json), Client(url, api_key) as client:
        writable(output or Path("clip"))
        job = client.wait(job_id)
        path = output or file_name(job)
        with writing(path):
            client.download(job, path)
        paths = {"path": path} | save_beside(client, job, path)
    if as_json:
        print_json({"id": job.id} | paths)
    else:
        print(*paths.values(), sep="\n")


def save_beside(client: Client, job: Job, clip: Path) -> dict[str, Path]:
    """Write the job's other artifacts beside its clip. Returns them as `actions_path` and so on."""
    paths = {}
    for name in sorted(job.artifacts.keys() - {VIDEO}):
        extension = "json" if name == ACTIONS else "mp4"
        path = clip.with_suffix(f".{name}.{extension}")
        with writing(path):
            paths[f"{name}_path"] = client.download(job, path, name)
    return paths


@app.command()
def cancel(job_id: JobId, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Stop a job that is queued or running."""
    with reporting(as_json), Client(url, api_key) as client:
        _print_job(client.cancel(job_id), as_json)


@app.command()
def delete(job_id: JobId, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Remove a job and its clip."""
    with reporting(as_json), Client(url, api_key) as client:
        client.delete(job_id)
    print(json.dumps({"id": job_id, "deleted": True}) if as_json else f"Deleted {job_id}")


def _state(job: Job) -> str:
    if job.status == "running":
        return f"running {job.progress.step}/{job.progress.steps}"
    return "paused" if job.paused else job.status


def _prompt(job: Job) -> str:
    prompt = prompt_of(job.request)
    text = as_text(prompt)
    return text if len(text) <= 50 else f"{text[:47]}..."


def _stages(job: Job) -> str | None:
    timed = job.timings.model_dump(exclude_none=True)
    return ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in timed.items()) or None


def _outcome(attempt: Attempt) -> str:
    outcome = attempt.outcome.replace("_", " ")
    line = f"{outcome} on {attempt.replica} ({attempt.layout}), {attempt.gpu_seconds:.2f} GPU s"
    return f"{line}, {attempt.error.code}: {attempt.error.message}" if attempt.error else line


def _print_job(job: Job, as_json: bool, attempts: Sequence[Attempt] = ()) -> None:
    if as_json:
        print_json(job)
        return
    rows = [
        ("id", job.id),
        ("status", _state(job)),
        ("prompt", _prompt(job)),
        ("created", job.created_at),
        ("worker", attempts[-1].worker if attempts and job.status != "queued" else None),
        ("attempts", job.attempts),
        *((f"attempt {attempt.number}", _outcome(attempt)) for attempt in attempts),
        ("stages", _stages(job)),
        ("queue position", job.queue_position),
        ("seconds to go", job.eta_seconds),
        *(("warning", warning) for warning in job.warnings),
        ("error", f"{job.error.code}: {job.error.message}" if job.error else None),
        ("url", job.output.url if job.output else None),
        ("poster", job.output.poster_url if job.output else None),
        *((camera, clip.url) for camera, clip in job.views.items()),
    ]
    print_table((label, value) for label, value in rows if value is not None)
