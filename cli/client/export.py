"""`reelq export` downloads a batch as a dataset."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer

from ...client import Client
from ...client.export.destination import REMOVED
from ...client.export.exporter import Exported
from ...client.export.formats import Format
from ...client.export.options import DEFAULT_SHARD_SIZE
from ...client.export.remote import DOWNLOAD_FAILED
from ...client.export.selection import DELETED, UNJUDGED
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.jsontext import brief
from ..flags.request import as_flags
from ..output import ApiKey, AsJson, Url, print_json, printable, reporting, say, warn
from .batch import Name, warning_lines
from .progress import ProgressDisplay

_NAMES_SHOWN = 5


def export(
    name: Name,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A folder, or s3://BUCKET/PREFIX.")],
    format: Annotated[Format, typer.Option(help="The dataset's layout.")] = "videofolder",
    include_flagged: Annotated[
        bool | None,
        typer.Option(
            "--include-flagged/--exclude-flagged",
            help="Add blank and frozen clips, or remove them. Default: add none, and keep those "
            "that the folder has.",
        ),
    ] = None,
    shard_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=5000,
            help=f"The most rows in one shard of a webdataset. Default: {DEFAULT_SHARD_SIZE}.",
        ),
    ] = None,
    best: Annotated[
        int | None, typer.Option(min=1, help="Keep this many outputs of each row, by score.")
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The score that --best ranks by, such as fidelity."),
    ] = None,
    split: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=SHARE", help="Set scenes apart from train, as in val=0.1. It repeats."
        ),
    ] = None,
    split_by: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Keep rows with one value in this column, or one id, in the same split. Default: "
            "rows that share their episode or input, or else a control, or else their prompt.",
        ),
    ] = None,
    split_column: Annotated[
        str | None, typer.Option(help="Take each row's split from this column.")
    ] = None,
    name_pattern: Annotated[
        str | None,
        typer.Option(help="Name the clips after their columns, as in '{id}-{output_index}'."),
    ] = None,
    reset_flags: Annotated[
        bool, typer.Option("--reset-flags", help="Forget the flags of earlier exports to DIR.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Download a batch's clips as a dataset. Run it again to resume or update it.

    DIR remembers --best, --score, --split, --split-by, --split-column and --name-pattern.
    """
    with reporting(as_json), Client(url, api_key) as client, ProgressDisplay() as progress:
        done = client.batches.export(
            name,
            folder,
            format=format,
            include_flagged=include_flagged,
            shard_size=shard_size,
            best=best,
            score=score,
            split=_shares(split or []),
            split_by=split_by,
            split_column=split_column,
            name_pattern=name_pattern,
            reset_flags=reset_flags,
            on_progress=partial(progress.report, "Exporting"),
        )
    if as_json:
        print_json(done)
    else:
        print(f"{printable(folder)}: {done.clips:,} clip(s), {done.downloaded:,} of them new.")
    say(_details(done), as_json)
    for warning in done.warnings:
        warn(printable(warning))
    if failed := done.left_out.get(DOWNLOAD_FAILED):
        raise ReelqError(f"{failed:,} clip(s) could not be downloaded; left_out.csv says why")
    if not done.clips and done.left_out.get(DELETED.code):
        raise ReelqError("The export is empty, since the server no longer has the batch's clips")


def _shares(flags: list[str]) -> dict[str, float]:
    """Parse each `--split NAME=SHARE`."""
    shares = {}
    pairs = [pair for flag in flags for pair in flag.split(",")]
    for pair in pairs:
        name, _, share = pair.partition("=")
        try:
            shares[name.strip()] = float(share)
        except ValueError:
            raise InvalidRequest(
                f"--split: {brief(pair)} should look like val=0.1; a column is named with "
                "--split-column"
            ) from None
    return shares


def _details(done: Exported) -> Iterator[str]:
    """Yield a sentence for each thing that the export did or left out."""
    if flags := dict(done.inherited_flags):
        if shares := flags.get("split"):
            flags["split"] = ",".join(f"{name}={share:g}" for name, share in shares.items())
        yield f"The export remembers these flags: {as_flags(flags)}"
    if done.splits:
        counts = ", ".join(f"{clips:,} {name}" for name, clips in sorted(done.splits.items()))
        yield f"Splits: {counts}."
    if done.moved:
        yield f"{done.moved:,} clip(s) moved to another split."
    for names, what in (
        (done.replaced, "were removed and replaced by their row's new clip"),
        (done.removed, "were removed because they are blank or frozen"),
        (done.rejected, "were removed because they are rejected"),
        (done.pruned, "were removed because their rows are pruned"),
        (done.not_best, "were removed because they are not among their row's best"),
        (done.unfit, "were removed because the format's reader would drop them"),
        (done.incomplete, "were removed because another camera of their episode has no clip"),
        (done.outdated, "are from an earlier job of their row, and stay until it has a new clip"),
        (done.only_here, "stay here although the server no longer has them"),
    ):
        if names:
            more = ", and more that --json lists" if len(names) > _NAMES_SHOWN else ""
            yield f"{len(names):,} clip(s) {what}: {', '.join(names[:_NAMES_SHOWN])}{more}."
    if done.set_aside:
        yield (
            f"{len(done.set_aside):,} file(s) that the server cannot give back are kept in "
            f"{REMOVED}/. Delete them there once you are sure."
        )
    if done.left_out:
        reasons = ", ".join(f"{rows:,} {reason}" for reason, rows in done.left_out.items())
        yield f"Left out, and listed in left_out.csv: {reasons}."
    if gone := done.left_out.get(DELETED.code):
        yield (
            f"{gone:,} row(s) are missing because the server no longer has their clips: retention "
            "or a user deleted their jobs. Submitting them again renders them again."
        )
    if unjudged := done.left_out.get(UNJUDGED.code):
        yield f"{unjudged:,} clip(s) wait for a score, as from `reelq batch judge`."
    yield from warning_lines(done.job_warnings, "have")
    if done.unfinished:
        yield f"{done.unfinished:,} row(s) have yet to end; export again to add them."
