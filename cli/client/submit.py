"""`reelq submit`: a file of prompts becomes a batch."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from ...client import ApiError, BadRows, Client, Manifest, Unreachable
from ...client.batches import check_name
from ...spec.batch import MAX_OUTPUTS
from ...spec.errors import InvalidRequest
from ..flags.request import with_request_flags
from ..output import ApiKey, AsJson, Url, note, print_json, printable, reporting
from .progress import progress


@with_request_flags
def submit(
    fields: dict[str, Any],
    file: Annotated[
        Path,
        typer.Argument(help="JSONL, JSON, CSV, TSV, xlsx, text, or a folder of JSON files."),
    ],
    name: Annotated[
        str | None, typer.Option(help="The batch. Use it again to add missing or changed rows.")
    ] = None,
    num_outputs: Annotated[
        int, typer.Option(min=1, max=MAX_OUTPUTS, help="Clips a row, over consecutive seeds.")
    ] = 1,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check every row, and queue nothing.")
    ] = False,
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Go on without the bad rows.")
    ] = False,
    encoding: Annotated[
        str | None, typer.Option(help="The file's code page, such as cp1250; detected if unset.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(help="The sheet to read, where several have prompts.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Queue a file of prompts as a batch. Request flags are defaults for its rows.

    --webhook-url gets one batch.completed, and --dry-run --json prints the requests.
    """
    # The requests of a dry run have stdout to themselves.
    with reporting(as_json and not dry_run):
        if name is None and not dry_run:
            raise InvalidRequest("Name the batch with --name, or only check it with --dry-run")
        if name is not None:
            check_name(name)
        webhook_url = fields.pop("webhook_url", None)
        with progress() as report:
            manifest = Manifest(
                file,
                num_outputs=num_outputs,
                encoding=encoding,
                sheet=sheet,
                on_progress=lambda rows: report("Reading", rows),
                **fields,
            )
        with manifest:
            for warning in manifest.warnings:
                note(f"warning: {printable(warning)}")
            if name is None or dry_run:
                with Client(url, api_key, retry_seconds=0) as client:
                    _dry_run(client, manifest, name, as_json)
                _judge(manifest, skip_invalid)
            else:
                with Client(url, api_key) as client:
                    _submit(client, manifest, name, webhook_url, skip_invalid, as_json)


def _dry_run(client: Client, manifest: Manifest, name: str | None, as_json: bool) -> None:
    try:
        cost = client.batches.estimate(manifest, name)
    except (Unreachable, ApiError) as error:
        if error.code == "invalid_request":  # Such as a model that is not served.
            raise
        estimate = f"No estimate without a server. {error}"
    else:
        basis = "its pool's recent jobs" if cost.measured else "nominal figures for an H100"
        hours = f"{cost.gpu_hours:,.{0 if cost.gpu_hours >= 100 else 2}f}"
        estimate = f"About {hours} GPU hours and {decimal(cost.bytes)} on {cost.model}, by {basis}."
    summary = f"{len(manifest):,} clip(s) in the good rows. Nothing was queued.\n{estimate}"
    if as_json:
        for request in manifest.requests():
            print(json.dumps(request))
        note(summary)
    else:
        print("\n".join(map(printable, summary.split("\n"))), flush=True)


def _submit(
    client: Client,
    manifest: Manifest,
    name: str,
    webhook_url: str | None,
    skip_invalid: bool,
    as_json: bool,
) -> None:
    try:
        with progress() as report:
            done = client.batches.submit(
                name,
                manifest,
                skip_invalid=skip_invalid,
                webhook_url=webhook_url,
                on_progress=report,
            )
    except BadRows:
        _judge(manifest, skip_invalid)
        raise
    _judge(manifest, skip_invalid)
    if as_json:
        return print_json(done)
    skipped = f", {done.skipped:,} skipped" if done.skipped else ""
    print(
        f"Batch {name}: {done.added:,} added, {done.changed:,} changed, "
        f"{done.unchanged:,} unchanged{skipped}."
    )
    if done.others > 0:
        note(f"It also has {done.others:,} row(s) that this file lacks. They stay.")
    note(f"Follow it with: reelq batch watch {name}")


def _judge(manifest: Manifest, skip_invalid: bool) -> None:
    """List every bad row, and fail if they stop the submission."""
    bad = 0
    for problem in manifest.problems():
        note(printable(problem))
        bad += 1
    if bad and not manifest:
        raise BadRows(f"All {bad:,} row(s) are bad, so nothing was queued")
    if bad and not skip_invalid:
        raise BadRows(
            f"{bad:,} row(s) are bad, so nothing was queued; mend them, or pass --skip-invalid"
        )
