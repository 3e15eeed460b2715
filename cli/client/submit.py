"""`reelq submit` queues a file of prompts as a batch."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from typer.core import TyperCommand

from ...client import ApiError, BadRows, Client, Manifest, Unreachable
from ...client.batches import check_name
from ...client.export.destination import REMOVED
from ...client.submission.estimate import Forecast
from ...client.submission.plan import Changes
from ...client.submission.submit import Submitted
from ...spec.batch import MAX_OUTPUTS
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.request import ACTION_FIELDS, TRANSFER_FIELDS, fields_with
from ...spec.traits import Trait
from ..flags.request import as_flags, parse_vary, with_request_flags
from ..output import ApiKey, AsJson, Url, note, print_json, printable, reporting, say, warn
from .batch import how_to_finish_or_undo, how_to_undo, warning_lines
from .progress import ProgressDisplay

# Flags that no group lists, such as that of a new request field, come under a last heading.
_HELP_GROUPS = {
    "Arguments": ["file"],
    "Everyday": [
        "name",
        "dry_run",
        "size",
        "num_frames",
        "num_outputs",
        "vary",
        "sample",
        "prompt",
        "negative_prompt_file",
        "speedup",
        "help",
    ],
    "The batch": ["skip_invalid", "prune", "paused", "reset_flags", "webhook_url", "model", "pool"],
    "Reading the file": [
        "prompt_column",
        "metadata_column",
        "attach",
        "verbatim",
        "encoding",
        "sheet",
        "camera",
    ],
    "The server": ["url", "api_key", "as_json"],
    "Inputs and controls": ["input", "control", "controls", "view", "views", *TRANSFER_FIELDS],
    "Actions": ["action_mode", *ACTION_FIELDS],
}
_NOT_IN_HELP = ("priority", *fields_with(Trait.SINGLE_JOB_ONLY))  # A batch always runs at `bulk`.


class SubmitCommand(TyperCommand):
    """Lists the many flags of `reelq submit` under headings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = {}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record and parameter.name not in _NOT_IN_HELP:
                records[str(parameter.name)] = record
        grouped = {name for names in _HELP_GROUPS.values() for name in names}
        others = [name for name in records if name not in grouped]
        for heading, names in (_HELP_GROUPS | {"Other request fields": others}).items():
            with formatter.section(heading):
                formatter.write_dl([records[name] for name in names])


@with_request_flags
def submit(
    fields: dict[str, Any],
    file: Annotated[
        Path,
        typer.Argument(
            help="A JSONL, JSON, CSV, TSV, xlsx or text file, a folder of JSON files, images or "
            "videos, or a LeRobot dataset."
        ),
    ],
    name: Annotated[
        str | None,
        typer.Option(help="The batch's name. Use it again to add missing or changed rows."),
    ] = None,
    num_outputs: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_OUTPUTS,
            help="How many clips each row gets, with consecutive seeds. Default: 1.",
        ),
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B",
            help="Make a row for each value, in place of {NAME} in the prompts. Repeat it for "
            "every combination of several names.",
        ),
    ] = None,
    sample: Annotated[
        int | None,
        typer.Option(min=1, help="Submit only a spread of this many rows, as a pilot."),
    ] = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Take rows that the file lacks out of the batch.")
    ] = False,
    paused: Annotated[
        bool, typer.Option("--paused", help="Start no row until `reelq batch resume`.")
    ] = False,
    prompt: Annotated[
        str | None, typer.Option(help="The prompt of the rows that have none, such as images.")
    ] = None,
    prompt_column: Annotated[
        str | None, typer.Option(help="The column that holds the prompts. Default: prompt.")
    ] = None,
    metadata_column: Annotated[
        list[str] | None,
        typer.Option(help="Keep this column as metadata, even if it is named like a field."),
    ] = None,
    attach: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN",
            help="Put the files or folders that this column names beside the clips in every "
            "export. It repeats.",
        ),
    ] = None,
    verbatim: Annotated[
        bool,
        typer.Option(
            "--verbatim", help="Accept prompts that look like mistakes, such as 1969 or None."
        ),
    ] = False,
    reset_flags: Annotated[
        bool,
        typer.Option("--reset-flags", help="Forget the flags of the batch's earlier submissions."),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Check every row and, with --name, show what would change. Queue nothing.",
        ),
    ] = False,
    skip_invalid: Annotated[
        bool, typer.Option("--skip-invalid", help="Submit the good rows even if others are bad.")
    ] = False,
    encoding: Annotated[
        str | None,
        typer.Option(help="The code page of a file that is not Unicode, such as cp1250."),
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(help="The sheet to read, if several in the workbook have prompts.")
    ] = None,
    camera: Annotated[
        list[str] | None,
        typer.Option(
            help="The camera of a LeRobot dataset to use. With --control it repeats, or is `all`."
        ),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Queue a file of prompts as a batch.

    A request flag, such as --size, applies to the rows that do not set that field. The batch
    remembers these flags, --num-outputs, --vary, --prompt and those for reading the file, so you
    can leave them out the next time.

    --webhook-url is called once, when the batch completes. --dry-run --json prints each request.
    """
    # A dry run prints its requests on stdout, so its error must not go there.
    with reporting(as_json and not dry_run):
        if name is None and not dry_run:
            raise InvalidRequest("Name the batch with --name, or only check it with --dry-run")
        if name is not None:
            check_name(name)
        webhook_url = fields.pop("webhook_url", None)
        progress = ProgressDisplay()
        manifest = Manifest(
            file,
            num_outputs=num_outputs,
            vary=parse_vary(vary or []),
            sample=sample,
            prompt=prompt,
            prompt_column=prompt_column,
            metadata_columns=metadata_column or (),
            attach=attach or (),
            verbatim=verbatim,
            encoding=encoding,
            sheet=sheet,
            camera=camera,
            on_progress=functools.partial(progress.report, "Reading"),
            **fields,
        )
        options: dict[str, Any] = {"reset_flags": reset_flags, "prune": prune}
        with manifest:
            if name is None or dry_run:
                with Client(url, api_key, retry_seconds=0) as client, progress:
                    lines = _preview(
                        client, manifest, name, options | {"on_progress": progress.report}
                    )
                return _print_dry_run(manifest, lines, skip_invalid, as_json)
            options |= {"paused": paused, "webhook_url": webhook_url, "skip_invalid": skip_invalid}
            try:
                with Client(url, api_key) as client, progress:
                    done = client.batches.submit(
                        name, manifest, on_progress=progress.report, **options
                    )
            except BadRows:
                _print_reading(manifest)
                _report_bad_rows(manifest, skip_invalid)
                raise
            except (KeyboardInterrupt, ReelqError) as error:
                _report_interruption(url, api_key, name, error)
                raise
            _print_reading(manifest)
            _report_bad_rows(manifest, skip_invalid)
        _print_submitted(name, done, as_json)
        if sample:
            note("This is a pilot. Leave out --sample to add the rest; its clips are kept.")


def _preview(
    client: Client, manifest: Manifest, name: str | None, options: dict[str, Any]
) -> list[str]:
    """Return what the server says of the rows, as sentences."""
    try:
        if name is None:
            return list(_cost(client.batches.estimate(manifest)))
        changes = client.batches.compare(name, manifest, **options)
    except (Unreachable, ApiError) as error:
        if error.code in ("invalid_request", "conflict"):  # The real run would be refused too.
            raise
        lacking = "estimate, and no comparison with the batch," if name else "estimate"
        return [f"There is no {lacking} without a server. {error}"]
    return [
        *_cost(changes.forecast),
        f"Batch {name} would get: {_counts(changes)}.",
        *_details(changes, "would be"),
    ]


def _cost(cost: Forecast) -> Iterator[str]:
    basis = "its pool's recent jobs" if cost.measured else "nominal figures for an H100"
    yield (
        f"The {cost.clips:,} that are left to render come to about {_hours(cost.gpu_hours)} and "
        f"{decimal(cost.bytes)} on {cost.model}, going by {basis}."
    )
    if cost.unknown_lengths:
        yield (
            f"It may be far more: {cost.unknown_lengths:,} clip(s) follow a video whose length is "
            "not known here. It is a URL or is unreadable, or reelq-client[video] is missing."
        )
    yield from warning_lines(cost.warnings, "would get")


def _print_dry_run(manifest: Manifest, lines: list[str], skip_invalid: bool, as_json: bool) -> None:
    if as_json:
        for request in manifest.requests():
            print(json.dumps(request))
    _print_reading(manifest)
    say([f"{len(manifest):,} clip(s) in the good rows. Nothing was queued.", *lines], as_json)
    _report_bad_rows(manifest, skip_invalid)


def _print_submitted(name: str, done: Submitted, as_json: bool) -> None:
    if as_json:
        print_json(done)
    else:
        print(f"Batch {name}: {_counts(done)}.")
    say(_details(done, "are"), as_json)
    if done.superseded_clips:
        undo = how_to_undo(done.earlier_flags)
        say([f"They stay on the server. To undo this and get them back, {undo}"], as_json)
    if done.batch.rejected:
        say([f"{done.batch.rejected:,} rejected clip(s) stay out of its exports."], as_json)
    if done.batch.status == "paused":
        note(f"The batch is paused. Start it with: reelq batch resume {name}")
    elif done.batch.unfinished and not as_json:
        note(f"Follow it with: reelq batch watch {name}")


def _report_interruption(url: Url, api_key: ApiKey, name: str, cause: BaseException) -> None:
    """Say whether a submission that has stopped left its batch half changed."""
    try:
        with Client(url, api_key, retry_seconds=0) as client:
            if client.batches.get(name).incomplete:
                advice = how_to_finish_or_undo(client.batches.flags(name))
                return note(f"The submission was interrupted, so {name} is incomplete. {advice}")
    except ReelqError as error:
        if error.code != "not_found" and isinstance(cause, KeyboardInterrupt):
            return note("The submission was interrupted. Run the same command again to finish it.")
    if isinstance(cause, KeyboardInterrupt):
        note("The submission was interrupted. The batch is not left half changed.")


def _counts(changes: Changes) -> str:
    skipped = f", {changes.skipped:,} skipped" if changes.skipped else ""
    return (
        f"{changes.added:,} added, {changes.changed:,} changed, "
        f"{changes.unchanged:,} unchanged{skipped}"
    )


def _details(changes: Changes, verb: str) -> Iterator[str]:
    """Yield a sentence for each kind of change. `verb` is "are" or "would be"."""
    if changes.inherited_flags:
        yield f"The batch remembers these flags: {as_flags(changes.inherited_flags)}"
    if changes.updated:
        yield f"{changes.updated:,} row(s) {verb} updated in place, with no need to render again."
    if changes.restored:
        yield f"{changes.restored:,} row(s) {verb} given back a clip that they had earlier."
    if changes.redone:
        yield f"{changes.redone:,} row(s) {verb} rendered again, as their jobs were deleted."
    if changes.others:
        yield (
            f"The batch also has {changes.others:,} row(s) that this file lacks. They stay, unless "
            "you pass --prune."
        )
        if changes.added > changes.redone:
            yield "Note that a row without an id becomes a new row when any of its columns changes."
    if kept := changes.pruned - changes.pruned_for_good:
        yield (
            f"{kept:,} row(s) {verb} pruned. The server keeps their clips, and gives them back if "
            "you submit those rows again."
        )
    if changes.pruned_for_good:
        yield (
            f"{changes.pruned_for_good:,} row(s) whose clips the server no longer has {verb} "
            f"pruned. An export that has those moves them to {REMOVED}/."
        )
    if changes.superseded_clips:
        yield (
            f"{changes.superseded_clips:,} finished clip(s), which took "
            f"{_hours(changes.superseded_gpu_hours)}, {verb} superseded."
        )


def _hours(hours: float) -> str:
    if hours >= 100:
        digits = 0
    elif hours >= 0.1:
        digits = 2
    else:
        digits = 4
    return f"{hours:,.{digits}f} GPU hours"


def _print_reading(manifest: Manifest) -> None:
    note(printable(manifest.summary))
    for warning in manifest.warnings:
        warn(printable(warning))


def _report_bad_rows(manifest: Manifest, skip_invalid: bool) -> None:
    """List every bad row, and fail if they stop the submission."""
    bad = 0
    for problem in manifest.problems():
        note(printable(problem))
        bad += 1
    if bad and len(manifest) == 0:
        raise BadRows(f"All {bad:,} row(s) are bad, so nothing was queued")
    if bad and not skip_invalid:
        raise BadRows(
            f"{bad:,} row(s) are bad, so nothing was queued; correct them, or pass --skip-invalid"
        )
