"""The `reelq batch` commands that list, reject, accept, reseed, score and judge a batch's clips."""

import itertools
import math
import operator
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer

from ...client import Client
from ...client.clip_lists import read_clips, with_scores
from ...client.judge import DEFAULT_CONCURRENCY, DEFAULT_FRAMES
from ...spec.batch import DEFAULT_SCORE, BatchRow, RowKind
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.jsontext import brief
from ...spec.prompts import plain_text
from ...spec.review import Reviewed, camera_score
from ...spec.views import prompt_of
from ..output import (
    ApiKey,
    AsJson,
    Url,
    note,
    print_json,
    print_json_list,
    print_table,
    reporting,
    warn,
)
from .batch import Name
from .progress import ProgressDisplay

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
Where = Annotated[
    list[str] | None,
    typer.Option(metavar="COLUMN=VALUE", help="Only rows with this value. Repeats."),
]
Below = Annotated[float | None, typer.Option(help="Only clips whose score is below this.")]
AtLeast = Annotated[float | None, typer.Option(help="Only clips whose score is this or more.")]
Score = Annotated[
    str | None,
    typer.Option("--score", metavar="NAME", help="The score to go by, such as fidelity."),
]
NewScore = Annotated[
    str, typer.Option("--score", metavar="NAME", help="The name to store the scores under.")
]
AllClips = Annotated[
    bool, typer.Option("--all", help="Take every clip of the file, although it has scores.")
]

_PROMPT_SHOWN = 60
_ROWS_PER_TABLE = 10_000


def rows(
    name: Name,
    status: Annotated[
        list[str] | None,
        typer.Option(help=f"Only rows that ended so: {', '.join(get_args(RowKind))}. Repeats."),
    ] = None,
    where: Where = None,
    below: Below = None,
    at_least: AtLeast = None,
    score: Score = None,
    sort: Annotated[
        Literal["score", "-score"] | None,
        typer.Option(help="List the lowest score first, or with -score the highest."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most rows to show.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """List a batch's rows with their jobs, scores and reasons."""
    with reporting(as_json), Client(url, api_key) as client:
        kinds: Any = status or ()  # The server checks them.
        if sort or below is not None or at_least is not None:
            _require_a_name(client, name, score)
        found = client.batches.rows(
            name,
            status=kinds,
            where=_columns(where),
            score=score,
            score_at_least=at_least,
            score_below=below,
            sort=sort,
        )
        found = itertools.islice(found, limit)
        if as_json:
            return print_json_list(found)
        lines = (_cells(row, score) for row in found)
        page = list(itertools.islice(lines, _ROWS_PER_TABLE))
        if not page:
            note("No row matches.")
        while page:  # A long list is several tables, so that memory does not grow with it.
            print_table([("ID", "OUTPUT", "STATUS", "SCORE", "JOB", "PROMPT OR REASON"), *page])
            page = list(itertools.islice(lines, _ROWS_PER_TABLE))


def reject(
    name: Name,
    ids: Ids = None,
    file: File = None,
    where: Where = None,
    below: Below = None,
    score: Score = None,
    all_clips: AllClips = False,
    reason: Annotated[str | None, typer.Option(help="Why. Exports list it.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Keep clips out of every export. They stay on the server, and accept takes this back."""
    if below is not None:
        reason = reason or f"Its {score or 'score'} is below {below:g}"
    with reporting(as_json), Client(url, api_key) as client:
        clips = _chosen_clips(client, name, ids, file, where, all_clips, "below", below, score)
        _print(client.batches.reject(name, clips, reason=reason), "rejected", as_json)


def accept(
    name: Name,
    ids: Ids = None,
    file: File = None,
    where: Where = None,
    at_least: AtLeast = None,
    score: Score = None,
    all_clips: AllClips = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Take a rejection back, or let a blank or frozen clip into exports."""
    with reporting(as_json), Client(url, api_key) as client:
        clips = _chosen_clips(
            client, name, ids, file, where, all_clips, "at_least", at_least, score
        )
        _print(client.batches.accept(name, clips), "accepted", as_json)


def reseed(
    name: Name,
    ids: Ids = None,
    file: File = None,
    where: Where = None,
    below: Below = None,
    score: Score = None,
    all_clips: AllClips = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Render clips again with another seed. The earlier ones stay on the server."""
    with reporting(as_json), Client(url, api_key) as client:
        clips = _chosen_clips(client, name, ids, file, where, all_clips, "below", below, score)
        _print(client.batches.reseed(name, clips), "reseeded", as_json)


def score(
    name: Name,
    file: Annotated[
        Path, typer.Argument(help="A table or JSON with score, and job_id or id and output_index.")
    ],
    score: NewScore = DEFAULT_SCORE,
    model: Annotated[
        str | None, typer.Option(help="The model that gave them, to mark them as model-labelled.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Store your own scores with the clips, for --best and --below. Higher is better.

    With several cameras, a column `camera` scores each on its own, and the clip gets the lowest.
    """
    with reporting(as_json), Client(url, api_key) as client:
        scores = with_scores(read_clips(file, warn), warn)
        _print(client.batches.score(name, scores, score=score, model=model), "scored", as_json)


def judge(
    name: Name,
    question: Annotated[
        str,
        typer.Option(help="A yes-or-no question, to which yes is good. {COLUMN} is filled in."),
    ],
    score: NewScore = DEFAULT_SCORE,
    source: Annotated[
        bool, typer.Option("--source", help="Show each clip's input on its left.")
    ] = False,
    hide_prompt: Annotated[
        bool,
        typer.Option("--hide-prompt", help="Leave out the prompt, which misleads a small model."),
    ] = False,
    reject_below: Annotated[
        float | None, typer.Option(help="Also reject the clips with a lower score, from 0 to 1.")
    ] = None,
    llm_url: Annotated[
        str | None,
        typer.Option(envvar="REELQ_LLM_URL", help="The endpoint, such as http://gpu1:8000/v1."),
    ] = None,
    llm_model: Annotated[
        str | None, typer.Option(envvar="REELQ_LLM_MODEL", help="The model to ask there.")
    ] = None,
    frames: Annotated[int, typer.Option(help="How many frames it is shown.")] = DEFAULT_FRAMES,
    concurrency: Annotated[
        int, typer.Option(help="The most clips to ask about at once.")
    ] = DEFAULT_CONCURRENCY,
    again: Annotated[
        bool, typer.Option("--again", help="Also ask about the clips that have a verdict.")
    ] = False,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Have a vision model at an OpenAI-compatible endpoint score each clip.

    Run it again to resume. The endpoint's key, if it has one, is read from REELQ_LLM_KEY.
    """
    with reporting(as_json), Client(url, api_key) as client, ProgressDisplay() as progress:
        done = client.batches.judge(
            name,
            question,
            score=score,
            source=source,
            hide_prompt=hide_prompt,
            llm_url=llm_url,
            llm_model=llm_model,
            frames=frames,
            concurrency=concurrency,
            reject_below=reject_below,
            again=again,
            on_progress=partial(progress.report, "Judging"),
        )
    if as_json:
        print_json(done)
    else:
        rejected = "" if reject_below is None else f", {done.rejected:,} rejected"
        counts = f"{done.judged:,} clip(s) judged, {done.already_judged:,} judged before{rejected}"
        print(f"{counts}. The scores are model-labelled.")
    if done.replaced:
        note(f"{done.replaced:,} of them had another score, which is replaced. --score keeps both.")
    if done.failed:
        job_id, cause = next(iter(done.failed.items()))
        raise ReelqError(
            f"{len(done.failed):,} clip(s) got no verdict; run it again to try those. "
            f"For {job_id}: {cause}"
        )


def _columns(where: list[str] | None) -> dict[str, str]:
    """Parse each `--where COLUMN=VALUE`."""
    pairs = where or []
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise InvalidRequest(f"--where: {brief(wrong[0])} should look like color=red")
    columns = dict(pair.split("=", 1) for pair in pairs)
    if len(columns) < len(pairs):
        raise InvalidRequest("--where: a row must match all of them, so name a column once")
    return columns


def _chosen_clips(
    client: Client,
    name: str,
    ids: list[str] | None,
    file: Path | None,
    where: list[str] | None,
    all_clips: bool,
    bound: Literal["below", "at_least"],
    threshold: float | None,
    score: str | None,
) -> Iterator[Any]:
    """Yield the clips that a command line names. `bound` says what its `threshold` means."""
    flag = f"--{bound.replace('_', '-')}"
    if threshold is not None and (ids or all_clips or not math.isfinite(threshold)):
        raise InvalidRequest(f"{flag} takes a number, and picks the clips itself; give no ids")
    if where and (ids or file):
        raise InvalidRequest("--where picks the clips itself; give no ids and no --file")
    if score is not None and (file or threshold is None):
        raise InvalidRequest(
            f"--score names the stored score that {flag} goes by; give {flag} and no --file"
        )
    if file and threshold is not None:
        compare = operator.lt if bound == "below" else operator.ge
        scored = with_scores(read_clips(file, warn), warn)
        yield from (clip for clip in scored if compare(clip["score"], threshold))
    elif where or threshold is not None:
        if threshold is not None:
            _require_a_name(client, name, score)
        filters: dict[str, Any] = {"where": _columns(where), f"score_{bound}": threshold}
        yield from (
            {"job_id": row.job_id} for row in client.batches.rows(name, score=score, **filters)
        )
    elif ids or file:
        yield from ids or ()
        if file:
            for clip in read_clips(file, warn):
                if "score" in clip and not all_clips:
                    raise InvalidRequest(
                        f"{file} has scores; pass {flag} SCORE to go by them, or --all"
                    )
                yield clip
    else:
        raise InvalidRequest(
            f"Name the clips by their ids, or with --file, --where or {flag} SCORE"
        )


def _require_a_name(client: Client, name: str, score: str | None) -> None:
    """Refuse to go by the default score if the batch has only others, as --score was forgotten."""
    if score is None and (names := client.batches.get(name).scores) and DEFAULT_SCORE not in names:
        raise InvalidRequest(
            f"Say which score to go by with --score; batch {name} has {brief(names, 400)}"
        )


def _print(done: Reviewed, verb: str, as_json: bool) -> None:
    if as_json:
        return print_json(done.model_dump(exclude={"job_ids"}))
    unchanged = f", {done.unchanged:,} were so already" if done.unchanged else ""
    skipped = f", {done.skipped:,} skipped for having no clip" if done.skipped else ""
    print(f"{done.changed:,} clip(s) {verb}{unchanged}{skipped}.")


def _cells(row: BatchRow, score: str | None) -> tuple[object, ...]:
    prompt = plain_text(prompt_of(row.job.request)) if row.job else ""
    about = row.reason.message if row.reason else prompt
    if len(about) > _PROMPT_SHOWN:
        about = f"{about[: _PROMPT_SHOWN - 1]}…"
    return (
        row.id,
        row.output_index,
        row.decision or row.status,
        _scores(row, score),
        row.job_id,
        about,
    )


def _scores(row: BatchRow, only: str | None) -> str | None:
    """Return the score that was asked for, or else all of them, each but the default by name.

    A camera's own score is left out, if the clip has the lowest of them.
    """
    cameras = row.job.views if row.job else ()
    hidden = {camera_score(name, camera) for name in row.scores for camera in cameras}
    shown = [
        f"{verdict.score:g}" if name in (only, DEFAULT_SCORE) else f"{name}={verdict.score:g}"
        for name, verdict in row.scores.items()
        if name == only or (only is None and name not in hidden)
    ]
    return ",".join(shown) or None
