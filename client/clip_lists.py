"""Reads the clips that a caller names, perhaps with a reason or a score for each."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from ..spec.batch import Reading
from ..spec.errors import InvalidRequest
from ..spec.jsontext import brief
from .manifest.names import letters
from .manifest.readers import read_records
from .manifest.records import Record, Unreadable, Warn, entries_of, read_entries
from .manifest.tables import NoHeader
from .manifest.text import lines, open_text
from .manifest.values import decimal, integer

ClipList = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]
"""A file, a DataFrame, or one or more ids, rows or dicts."""


class NamedClip(TypedDict, total=False):
    """What a row says about a clip. The review checks the values before they are sent."""

    id: str | int
    job_id: str
    output_index: int
    reason: str
    score: float
    answer: str
    camera: str


_COLUMNS = {letters(name): name for name in (*NamedClip.__annotations__, "first_job_id")}


def read_clips(named: ClipList, warn: Warn = lambda warning: None) -> Iterator[NamedClip]:
    """Yield the clips that a file or some rows name. A text is an id, and never a path."""
    if isinstance(named, os.PathLike):
        records = _records_in(Path(named), warn)
        where = f"{named} "
    else:
        entries = [named] if isinstance(named, str | int | Mapping) else entries_of(named)
        records = read_entries(entries, text_column="id")
        where = ""
    for record in records:
        try:
            yield _clip(record)
        except (InvalidRequest, ValueError) as error:
            raise InvalidRequest(f"{where}{record.place}: {error}") from None


def with_scores(
    clips: Iterable[NamedClip], warn: Warn = lambda warning: None
) -> Iterator[NamedClip]:
    """Yield the clips that have a score. Raise an error if there are clips and none has one."""
    scored = unscored = 0
    for clip in clips:
        if "score" in clip:
            scored += 1
            yield clip
        else:
            unscored += 1
    if unscored and not scored:
        raise InvalidRequest('No row has a score; put them in a column named "score"')
    if unscored:
        warn(f"{unscored:,} row(s) of the file have no score, and are left out")


def _records_in(path: Path, warn: Warn) -> Iterator[Record]:
    """Read a table or JSON with an `id` or `job_id`, or a text with an id on each line."""
    if not path.is_file():
        raise Unreadable(f"{path}: there is no such file")
    for column in "id", "job_id", "first_job_id":
        try:
            yield from read_records(path, Reading(prompt_column=column), warn)
            return
        except NoHeader:
            continue
    if path.suffix.lower() not in (".txt", ""):
        raise Unreadable(f'{path}: has no column named "id" or "job_id"; add a header')
    with open_text(path) as file:
        for number, line in enumerate(lines(file), 1):
            if line.strip():
                yield Record(f"line {number}", {"id": line.strip()})


def _clip(record: Record) -> NamedClip:
    if record.problem:
        raise InvalidRequest(record.problem)
    clip = {
        _COLUMNS[letters(column)]: value
        for column, value in record.cells.items()
        if letters(column) in _COLUMNS and value not in (None, "")
    }
    if "first_job_id" in clip:  # It stays the same when the clip gets another job.
        clip["job_id"] = clip.pop("first_job_id")
    if "id" not in clip and "job_id" not in clip:
        raise InvalidRequest('names no clip; give it an "id" or a "job_id"')
    if not isinstance(clip.get("reason", ""), str):  # `reelq batch rows --json` has an object here.
        del clip["reason"]
    if "camera" in clip:  # For a clip without views, it may be any column of the user's.
        clip["camera"] = str(clip["camera"]).strip()
    if "output_index" in clip:
        clip["output_index"] = integer(clip["output_index"])
    if "score" in clip:
        score = decimal(clip["score"])
        if not isinstance(score, int | float) or math.isnan(score):
            raise InvalidRequest(f"score: {brief(clip['score'])} is not a number")
        clip["score"] = score
    return cast(NamedClip, clip)
