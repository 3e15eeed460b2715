"""`reelq batch` follows and controls batches."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import typer

from ...client import Batch, Client, Job
from ...client.batches import Batches
from ...spec.batch import JobWarning
from ...spec.errors import ReelqError
from ...spec.prompts import is_structured
from ..flags.request import as_flags
from ..output import ApiKey, AsJson, Url, print_json, print_table, reporting, say, warn, warn_once
from .progress import ProgressDisplay

app = typer.Typer(help="Follow, steer, review and delete batches.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(help="The batch's name.")]


@app.command("list")
def list_batches(url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """List batches, newest first."""
    with reporting(as_json), Client(url, api_key) as client:
        batches = list(client.batches.list())
    if as_json:
        return print_json(batches)
    rows = [
        (
            batch.name,
            batch.status,
            f"{batch.rows - batch.unfinished:,}/{batch.rows:,}",
            f"{batch.counts.failed:,}",
            _duration(batch.eta_seconds),
            batch.created_at,
        )
        for batch in batches
    ]
    print_table([("NAME", "STATUS", "ENDED", "FAILED", "TO GO", "CREATED"), *rows])


@app.command()
def status(name: Name, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show a batch's counts, rate, time and cost to go, failures by cause, and jobs' warnings."""
    with reporting(as_json), Client(url, api_key) as client:
        batch, warnings = client.batches.get(name), client.batches.warnings(name)
        gpu_seconds_left = client.batches.cost(name).gpu_seconds_left
        advice = []
        if batch.incomplete:
            advice.append(how_to_finish_or_undo(client.batches.flags(name)))
    if as_json:
        return print_json(
            batch.model_dump() | {"gpu_seconds_left": gpu_seconds_left, "job_warnings": warnings}
        )
    _print_batch(batch, as_json, gpu_seconds_left)
    say([*warning_lines(warnings, "have"), *advice], as_json)


@app.command()
def watch(name: Name, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show a batch's progress until it ends. Exits with 1 if a row failed or was cancelled."""
    warned: set[str] = set()
    # A batch may run for weeks, so this outlasts an hour in which the server is down.
    with (
        reporting(as_json),
        Client(url, api_key, retry_seconds=3600) as client,
        ProgressDisplay() as progress,
    ):

        def show(batch: Batch) -> None:
            for warning in set(batch.warnings) - warned:
                warned.add(warning)
                warn(warning)
            failed = f"{batch.counts.failed:,} failed" if batch.counts.failed else None
            detail = ", ".join(filter(None, (failed, _pace(batch))))
            stage = "Paused" if batch.status == "paused" else "Running"
            progress.report(stage, batch.rows - batch.unfinished, batch.rows, detail)

        batch = client.batches.wait(name, on_update=show)
    _print_batch(batch, as_json)
    if lost := batch.counts.failed + batch.counts.cancelled:
        raise ReelqError(
            f"{lost:,} row(s) have no clip; `reelq batch retry {name}` queues them again"
        )


@app.command()
def prompts(name: Name, url: Url = None, api_key: ApiKey = None) -> None:
    """Print each row's upsampled prompt as a line of JSON, waiting for those that are not done."""
    warn_of = warn_once()
    seen = set()
    with reporting(False), Client(url, api_key) as client:
        for row in client.batches.rows(name):
            if row.job is None or not row.job.request.get("upsample_prompt") or row.id in seen:
                continue
            seen.add(row.id)
            job = _when_upsampled(client, row.job, warn_of)
            line = {
                "id": row.id,
                "prompt": job.request["prompt"],
                "upsampled_prompt": job.upsampled_prompt,
            }
            if job.error and not job.upsampled_prompt:
                line["error"] = job.error.message
            print(json.dumps(line), flush=True)
    if not seen:
        raise ReelqError(f"No row of batch {name} was submitted with --upsample-prompt")


@app.command()
def pause(name: Name, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Start no more of a batch's jobs until it is resumed. Running jobs finish."""
    _ask_and_print(Batches.pause, name, url, api_key, as_json)


@app.command()
def resume(name: Name, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Let a paused batch run again."""
    _ask_and_print(Batches.resume, name, url, api_key, as_json)


@app.command()
def cancel(name: Name, url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Cancel every row that has not ended. Finished clips stay."""
    _ask_and_print(Batches.cancel, name, url, api_key, as_json)


@app.command()
def retry(
    name: Name,
    reseed: Annotated[
        bool, typer.Option("--reseed", help="Also give blank and frozen rows another seed.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Queue failed and cancelled rows again."""
    with reporting(as_json), Client(url, api_key) as client:
        result = client.batches.retry(name, reseed=reseed)
    if as_json:
        print_json(result)
    else:
        print(f"Batch {name}: {result.retried:,} row(s) queued again.")
    if result.left:
        raise ReelqError(f"{result.left:,} more did not fit in the queue; retry again later")


@app.command()
def delete(
    name: Name,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Delete a batch from the server, with all of its clips. Exports are not touched."""
    with reporting(as_json), Client(url, api_key) as client:
        batch = client.batches.get(name)
        question = (
            f"Delete batch {name} for good, with its {batch.rows:,} row(s) and their clips, which "
            f"took {_duration(batch.gpu_seconds)} of GPU time?"
        )
        if not (yes or _confirmed(question)):
            raise ReelqError("Nothing was deleted; answer y, or pass --yes")
        client.batches.delete(name)
    if as_json:
        return print_json({"name": name, "deleted": True})
    print(f"Batch {name} is deleted.")


def warning_lines(warnings: Iterable[JobWarning], verb: str) -> Iterator[str]:
    """Yield a sentence for each warning. `verb` is "have" or "would get"."""
    for warning in warnings:
        example = f"{warning.example_id}: {warning.message}"
        yield f"{warning.rows:,} clip(s) {verb} a warning like that of {example}"


def how_to_undo(earlier_flags: dict[str, Any] | None) -> str:
    """Return the advice on how to undo a submission, as the end of a sentence."""
    flags = "and the flags of that time" if earlier_flags is None else as_flags(earlier_flags)
    return f"submit the earlier file again with --reset-flags {flags}".rstrip()


def how_to_finish_or_undo(earlier_flags: dict[str, Any] | None) -> str:
    """Return the advice for a batch whose last submission was interrupted."""
    finish = "To finish the submission, run it again."
    if earlier_flags is None:
        return finish
    return f"{finish} To undo it, adding --prune if it has added rows, {how_to_undo(earlier_flags)}"


def _when_upsampled(client: Client, job: Job, warn_of: Callable[[str], None]) -> Job:
    """Wait until a job has its upsampled prompt, or will get none."""
    if is_structured(job.request["prompt"]):
        return job
    while job.status == "queued" and job.upsampled_prompt is None:
        for warning in job.warnings:
            warn_of(warning)
        time.sleep(0.25)
        job = client.get(job.id)
    return job


def _confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _ask_and_print(
    ask: Callable[[Batches, str], Batch], name: str, url: Url, api_key: ApiKey, as_json: bool
) -> None:
    with reporting(as_json), Client(url, api_key) as client:
        _print_batch(ask(client.batches, name), as_json)


def _print_batch(batch: Batch, as_json: bool, gpu_seconds_left: float | None = None) -> None:
    if as_json:
        return print_json(batch)
    ended = batch.rows - batch.unfinished
    filled = 24 * ended // max(batch.rows, 1)
    counts = (f"{rows:,} {state}" for state, rows in batch.counts if rows)
    lines = [
        ("batch", batch.name),
        ("status", batch.status),
        ("model", " at ".join(filter(None, (batch.model, batch.revision)))),
        ("progress", f"[{'#' * filled:.<24}] {ended:,}/{batch.rows:,}"),
        ("rows", ", ".join(counts)),
        ("rejected", f"{batch.rejected:,} of those" if batch.rejected else None),
        ("pruned", f"{batch.pruned:,} others" if batch.pruned else None),
        ("rate", _pace(batch)),
        ("GPU time", _cost(batch.gpu_seconds, gpu_seconds_left)),
        ("scores", ", ".join(batch.scores)),
    ]
    lines += [("warning", warning) for warning in batch.warnings]
    print_table((label, value) for label, value in lines if value)
    if batch.failures:
        causes = [
            (cause.code, f"{cause.rows:,}", f"{cause.example_id}: {cause.message[:200]}")
            for cause in batch.failures
        ]
        print()
        print_table([("CAUSE", "ROWS", "FOR EXAMPLE"), *causes])


def _cost(spent: float, left: float | None) -> str | None:
    if left:
        return f"{_duration(spent)} so far, about {_duration(left)} to go"
    return _duration(spent) if spent else None


def _pace(batch: Batch) -> str | None:
    if not (batch.rows_per_hour and batch.unfinished):
        return None
    digits = 0 if batch.rows_per_hour >= 10 else 1
    return f"{batch.rows_per_hour:,.{digits}f} rows an hour, {_duration(batch.eta_seconds)} to go"


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    for unit, length in ("days", 86400), ("h", 3600), ("min", 60):
        if seconds >= 2 * length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds:.0f} s"
