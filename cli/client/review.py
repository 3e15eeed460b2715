"""The `reelq batch` commands that list, reject, accept, reseed and score a batch's clips."""

import itertools
import math
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ...client import Client
from ...client.clip_lists import read_clips
from ...spec.batch import BatchRow, RowKind
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.prompts import plain_text
from ...spec.review import Reviewed
from ..output import ApiKey, AsJson, Url, note, print_json, print_table, reporting
from .batch import Name

Ids = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[ID]...", help="A row's id, for all of its outputs, or a job's id, for one clip."
    ),
]
File = Annotated[
    Path | None,
    typer.Option("--file", help="An id on each line, or a table or JSON with an id or job_id."),
]
Below = Annotated[float | None, typer.Option(help="Only clips whose score is below this.")]
AtLeast = Annotated[float | None, typer.Option(help="Only clips whose score is this or more.")]
Every = Annotated[
    bool, typer.Option("--all", help="Take every clip of the file, although it has scores.")
]

_PROMPT_SHOWN = 60


def rows(
    name: Name,
    status: Annotated[
        list[str] | None,
        typer.Option(help=f"Only rows that ended so: {', '.join(get_args(RowKind))}. Repeats."),
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=VALUE", help="Only rows with this value. Repeats."),
    ] = None,
    below: Below = None,
    at_least: AtLeast = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most rows to show.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List a batch's rows with their jobs, scores and reasons."""
    with reporting(as_json), Client(url, api_key) as client:
        if wrong := [pair for pair in where or () if "=" not in pair]:
            raise InvalidRequest(f"--where: {brief(wrong[0])} should look like color=red")
        kinds: Any = status or ()  # The server checks them.
        columns = dict(pair.split("=", 1) for pair in where or ())
        if len(columns) < len(where or ()):
            raise InvalidRequest("--where: a row must match all of them, so name a column once")
        found = client.batches.rows(
            name, status=kinds, where=columns, score_at_least=at_least, score_below=below
        )
        found = itertools.islice(found, limit)
        if as_json:
            return print_json([*found])
        table = [_cells(row) for row in found]
    if not table:
        return note("No row matches.")
    print_table([("ID", "OUTPUT", "STATUS", "SCORE", "JOB", "PROMPT OR REASON"), *table])


def reject(
    name: Name,
    ids: Ids = None,
    file: File = None,
    below: Below = None,
    every: Every = False,
    reason: Annotated[str | None, typer.Option(help="Why. Exports list it.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Keep clips out of every export. They stay on the server, and accept takes this back."""
    if below is not None:
        reason = reason or f"Its score is below {below:g}"
    with reporting(as_json), Client(url, api_key) as client:
        clips = _named(client, name, ids, file, every, below=below)
        _print(client.batches.reject(name, clips, reason=reason), "rejected", as_json)


def accept(
    name: Name,
    ids: Ids = None,
    file: File = None,
    at_least: AtLeast = None,
    every: Every = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Take a rejection back, or let a blank or frozen clip into exports."""
    with reporting(as_json), Client(url, api_key) as client:
        clips = _named(client, name, ids, file, every, at_least=at_least)
        _print(client.batches.accept(name, clips), "accepted", as_json)


def reseed(
    name: Name,
    ids: Ids = None,
    file: File = None,
    below: Below = None,
    every: Every = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Render clips again with another seed. The earlier ones stay on the server."""
    with reporting(as_json), Client(url, api_key) as client:
        clips = _named(client, name, ids, file, every, below=below)
        _print(client.batches.reseed(name, clips), "reseeded", as_json)


def score(
    name: Name,
    file: Annotated[
        Path, typer.Argument(help="A table or JSON with score, and job_id or id and output_index.")
    ],
    model: Annotated[
        str | None, typer.Option(help="The model that gave them, to mark them as model-labelled.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Store your own scores with the clips, for --best and --below. Higher is better."""
    with reporting(as_json), Client(url, api_key) as client:
        scores = _scored(read_clips(file, _warn), file)
        _print(client.batches.score(name, scores, model=model), "scored", as_json)


def _named(
    client: Client,
    name: str,
    ids: list[str] | None,
    file: Path | None,
    every: bool,
    **bound: float | None,
) -> list[Any]:
    """The clips that a command line names. `bound` is the command's `below` or `at_least`."""
    [(kind, threshold)] = bound.items()
    flag = f"--{kind.replace('_', '-')}"
    if threshold is None:
        if not (ids or file):
            raise InvalidRequest(f"Name the clips by their ids, with --file, or with {flag} SCORE")
        listed = read_clips(file, _warn) if file else []
        if any("score" in clip for clip in listed) and not every:
            raise InvalidRequest(f"{file} has scores; pass {flag} SCORE to go by them, or --all")
        return [*(ids or ()), *listed]
    if ids or every or not math.isfinite(threshold):
        raise InvalidRequest(f"{flag} takes a number, and picks the clips itself; give no ids")
    if file is None:
        only: dict[str, Any] = {f"score_{kind}": threshold}
        return [{"job_id": row.job_id} for row in client.batches.rows(name, **only)]
    scores = _scored(read_clips(file, _warn), file)
    return [clip for clip in scores if (clip["score"] < threshold) == (kind == "below")]


def _scored(clips: list[dict[str, Any]], file: Path) -> list[dict[str, Any]]:
    if not (scored := [clip for clip in clips if "score" in clip]):
        raise InvalidRequest(f'{file} has no scores; put them in a column named "score"')
    if lacking := len(clips) - len(scored):
        _warn(f"{lacking:,} row(s) of {file} have no score, and are left out")
    return scored


def _warn(text: str) -> None:
    note(f"warning: {text}")


def _print(done: Reviewed, verb: str, as_json: bool) -> None:
    if as_json:
        return print_json(done.model_dump(exclude={"job_ids"}))
    unchanged = f", {done.unchanged:,} were so already" * bool(done.unchanged)
    skipped = f", {done.skipped:,} skipped for having no clip" * bool(done.skipped)
    print(f"{done.changed:,} clip(s) {verb}{unchanged}{skipped}.")


def _cells(row: BatchRow) -> tuple[object, ...]:
    prompt = plain_text(row.job.request["prompt"]) if row.job else ""
    about = row.reason.message if row.reason else prompt
    return (
        *(row.id, row.output_index, row.decision or row.status),
        row.verdict and f"{row.verdict.score:g}",
        row.job_id,
        about if len(about) <= _PROMPT_SHOWN else f"{about[: _PROMPT_SHOWN - 1]}…",
    )
