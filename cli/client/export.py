"""`reelq export`: a batch becomes a dataset on disk."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ...client import Client
from ...client.export.exporter import DOWNLOAD_FAILED
from ...client.export.folder import DEFAULT_SHARD_SIZE, Format
from ...spec.errors import ReelqError
from ..output import ApiKey, AsJson, Url, print_json, printable, reporting
from .batch import Name
from .progress import progress


def export(
    name: Name,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the dataset goes.")],
    format: Annotated[Format, typer.Option(help="The dataset's layout.")] = "videofolder",
    include_flagged: Annotated[
        bool, typer.Option("--include-flagged", help="Keep blank and frozen clips.")
    ] = False,
    shard_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=5000, help=f"Rows a webdataset shard; {DEFAULT_SHARD_SIZE} if unset."
        ),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Download a batch's clips as a dataset. Run it again to resume it, or to catch up."""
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
        print(f"{printable(str(folder))}: {done.clips:,} clip(s), {done.downloaded:,} of them new.")
        if done.left_out:
            reasons = ", ".join(f"{rows:,} {reason}" for reason, rows in done.left_out.items())
            print(f"Left out, and listed in left_out.csv: {reasons}.")
        if done.unfinished:
            print(f"{done.unfinished:,} row(s) have yet to end; export again to add them.")
    if failed := done.left_out.get(DOWNLOAD_FAILED):
        raise ReelqError(f"{failed:,} clip(s) could not be downloaded; left_out.csv says why")
