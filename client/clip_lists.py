"""Reads a file that names clips of a batch, perhaps with a reason or a score for each."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..spec.errors import InvalidRequest
from ..spec.jsontext import brief
from .manifest.columns import letters
from .manifest.encoding import lines, open_text
from .manifest.readers import read_records
from .manifest.records import Reading, Record, Unreadable, Warn
from .manifest.tables import NoHeader
from .manifest.values import decimal, integer

_COLUMNS = {letters(name): name for name in ("id", "job_id", "output_index", "reason", "score")}


def read_clips(path: Path, warn: Warn) -> list[dict[str, Any]]:
    """The file is a table or JSON with an `id` or `job_id`, or text with an id on each line."""
    if not path.is_file():
        raise Unreadable(f"{path}: there is no such file")
    clips = []
    for record in _records(path, warn):
        try:
            clips.append(_clip(record))
        except (InvalidRequest, ValueError) as error:
            raise InvalidRequest(f"{path} {record.place}: {error}") from None
    return clips


def _records(path: Path, warn: Warn) -> Iterator[Record]:
    for column in "id", "job_id":
        try:
            yield from read_records(path, Reading(prompt_column=column), warn)
            return
        except NoHeader:
            continue
    if path.suffix.lower() not in (".txt", ""):
        raise Unreadable(f'{path}: has no column named "id" or "job_id"; add a header')
    with open_text(path, None, warn) as file:
        for number, line in enumerate(lines(file), 1):
            if line.strip():
                yield Record(f"line {number}", {"id": line.strip()})


def _clip(record: Record) -> dict[str, Any]:
    if record.problem:
        raise InvalidRequest(record.problem)
    clip = {
        _COLUMNS[letters(column)]: value
        for column, value in record.cells.items()
        if letters(column) in _COLUMNS and value not in (None, "")
    }
    if "id" not in clip and "job_id" not in clip:
        raise InvalidRequest('names no clip; give it an "id" or a "job_id"')
    if not isinstance(clip.get("reason", ""), str):  # `reelq batch rows --json` has an object here.
        del clip["reason"]
    if "output_index" in clip:
        clip["output_index"] = integer(clip["output_index"])
    if "score" in clip:
        score = decimal(clip["score"])
        if not isinstance(score, int | float) or math.isnan(score):
            raise InvalidRequest(f"score: {brief(clip['score'])} is not a number")
        clip["score"] = score
    return clip
