"""`reelq export` downloads a batch as a dataset."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer

from ...client import Client
from ...client.export.exporter import DELETED, DOWNLOAD_FAILED, Exported
from ...client.export.folder import DEFAULT_SHARD_SIZE, Format
from ...spec.errors import ReelqError
from ..output import ApiKey, AsJson, Url, print_json, printable, reporting, say
from .batch import Name
from .progress import progress

_NAMES_SHOWN = 5


def export(
    name: Name,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="The local folder for the dataset.")],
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
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Download a batch's clips as a dataset. Run it again to resume or update it."""
    with reporting(as_json), Client(url, api_key) as client, progress() as report:
        done = client.batches.export(
            name,
            folder,
            format=format,
            include_flagged=include_flagged,
            shard_size=shard_size,
            on_progress=partial(report, "Exporting"),
        )
    if as_json:
        print_json(done)
    else:
        print(f"{printable(folder)}: {done.clips:,} clip(s), {done.downloaded:,} of them new.")
    say(_details(done), as_json)
    if failed := done.left_out.get(DOWNLOAD_FAILED):
        raise ReelqError(f"{failed:,} clip(s) could not be downloaded; left_out.csv says why")


def _details(done: Exported) -> Iterator[str]:
    for names, what in (
        (done.replaced, "were removed and replaced by their row's new clip"),
        (done.removed, "were removed because they are blank or frozen"),
        (done.outdated, "are from an earlier job of their row, and stay until it has a new clip"),
        (done.only_here, "stay here although the server no longer has them"),
    ):
        if names:
            more = ", and more that --json lists" if len(names) > _NAMES_SHOWN else ""
            yield f"{len(names):,} clip(s) {what}: {', '.join(names[:_NAMES_SHOWN])}{more}."
    if done.left_out:
        reasons = ", ".join(f"{rows:,} {reason}" for reason, rows in done.left_out.items())
        yield f"Left out, and listed in left_out.csv: {reasons}."
    if gone := done.left_out.get(DELETED.code):
        yield (
            f"{gone:,} row(s) are missing because the server no longer has their clips: retention "
            "or a user deleted their jobs. Submitting them again renders them again."
        )
    if done.unfinished:
        yield f"{done.unfinished:,} row(s) have yet to end; export again to add them."
