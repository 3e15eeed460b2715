"""What a user has chosen for an export, and the marker file in which the export remembers it."""

import re
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel, ValidationError

from ...spec.batch import Batch
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from .destination import Destination
from .formats import FORMATS, Format
from .samples import SPLITS, Sample
from .splits import check_shares

# A shard of this many clips is about a gigabyte at 720p.
DEFAULT_SHARD_SIZE = 200
_REMEMBERED = {"best", "score", "split", "split_by", "split_column", "name_pattern"}
"""The options that a later export into the same place inherits, if it leaves them out."""
_MARKER = ".reelq-export.json"
_COMMON_NAMES = ("clips", "metadata.jsonl", "left_out.csv", "SHA256SUMS", "train-*.tar")
"""Patterns of the names that a first export must not find, whatever its format."""
_MAX_NAME_BYTES = 251  # File systems allow 255, and the suffix takes four.
_MAX_PATH_BYTES = 800  # S3 allows 1,024 with the export's own prefix.
_FIELD = re.compile(r"\{([^{}:]+)(?::(\d{0,2}(?:\.\d{1,3})?[dfs]?))?\}")
_FORBIDDEN = re.compile(r'[\0-\x1f\x7f/\\:*?"<>|]')
# These would hide a file, leave the folder, or not work on Windows.
_BAD_START = re.compile(r"(?=\.|__|$|(con|prn|aux|nul|com\d|lpt\d)(\.|$))", re.I)


class Options(BaseModel):
    format: Format
    shard_size: int = DEFAULT_SHARD_SIZE
    best: int | None = None
    score: str | None = None
    split: dict[str, float] | None = None
    split_by: str | None = None
    split_column: str | None = None
    name_pattern: str | None = None

    @property
    def has_splits(self) -> bool:
        return bool(self.split or self.split_column)


def given_options(format: Format, **given: Any) -> Options:
    """Check a caller's options. Those that are None count as left out."""
    if format not in list(FORMATS):
        raise InvalidRequest(f"format: {format!r} is not one of {', '.join(FORMATS)}")
    entry = FORMATS[format]
    given = {name: value for name, value in given.items() if value is not None}
    options = Options(format=format, **given)
    if "shard_size" in given and (not entry.takes_shard_size or options.shard_size < 1):
        raise InvalidRequest("shard_size: is a number of rows, and only for a webdataset")
    if options.best is not None and options.best < 1:
        raise InvalidRequest(f"best: {options.best} is not a number of clips")
    if options.split and options.split_column:
        raise InvalidRequest("split: give shares or a column, not both")
    if options.split_by and options.split_column:
        raise InvalidRequest("split_by: groups the rows for --split; leave it out with a column")
    check_shares(options.split or {})
    if options.name_pattern is not None:
        if not entry.takes_name_pattern:
            raise InvalidRequest(f"name_pattern: the format {format} needs names of its own")
        NamePattern(options.name_pattern)
    return options


class Marker(Options):
    """The file that says which batch an export holds, and with which options it was made."""

    batch: str
    created_at: datetime

    def write(self, destination: Destination) -> None:
        destination.write(_MARKER, self.model_dump_json(exclude_none=True).encode())


def marker_for(
    destination: Destination, batch: Batch, given: Options, reset_flags: bool
) -> tuple[Marker, dict[str, Any]]:
    """Return the marker of this export, and those of its options that come from the last one."""
    new = Marker(batch=batch.name, created_at=batch.created_at, **dict(given))
    try:
        old = Marker.model_validate_json(destination.read(_MARKER))
    except ValidationError:
        _refuse_to_overwrite(destination, new.format)
        return new, {}
    if (old.batch, old.created_at, old.format) != (new.batch, new.created_at, new.format):
        raise InvalidRequest(
            f"{destination} holds batch {old.batch} of {old.created_at:%Y-%m-%d %H:%M} as a "
            f"{old.format}; export that with --format {old.format}, or use another folder"
        )
    if "shard_size" in given.model_fields_set and new.shard_size != old.shard_size:
        raise InvalidRequest(f"{destination} has shards of {old.shard_size} rows; keep that size")
    inherited = {} if reset_flags else _inherited_options(old, given)
    return new.model_copy(update=inherited | {"shard_size": old.shard_size}), inherited


def _inherited_options(old: Options, given: Options) -> dict[str, Any]:
    names = _REMEMBERED - given.model_fields_set
    if given.has_splits:  # Either way of splitting replaces the other.
        names -= {"split", "split_column"}
    if given.split_column:
        names.discard("split_by")
    return old.model_dump(include=names, exclude_none=True)


def _refuse_to_overwrite(destination: Destination, format: Format) -> None:
    """Raise an error if a destination without a marker has a name that the export would write."""
    patterns = [*_COMMON_NAMES, *FORMATS[format].own_names]
    names = destination.names()
    for split in set(names).intersection(SPLITS):
        names += destination.names(split)
    for name in names:
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            raise InvalidRequest(
                f"{name} in {destination} would be overwritten; export into another folder"
            ) from None


class NamePattern:
    """Text such as `{scene}/{id}-{output_index}`, whose fields are those of a clip's record."""

    def __init__(self, pattern: str) -> None:
        self._parts = re.sub(r"\.(mp4|png)$", "", pattern).split("/")
        for part in self._parts:
            fixed = _FIELD.sub("x", part)
            if _BAD_START.match(fixed) or _FORBIDDEN.search(fixed) or re.search("[{}]", fixed):
                raise InvalidRequest(
                    f"name_pattern: {brief(pattern)} is not a path inside the folder; write one "
                    "such as {scene}/{id}-{output_index}"
                )

    def name_of(self, sample: Sample) -> str:
        """Return the clip's path without its suffix. No value can add a folder to it."""
        record = sample.record()

        def fill(field: re.Match[str]) -> str:
            value = record.get(field[1])
            if value is None:
                raise InvalidRequest(
                    f"name_pattern: row {brief(sample.id)} has no {brief(field[1])}; it has "
                    + ", ".join(name for name in record if record[name] is not None)
                )
            try:
                return _FORBIDDEN.sub("_", format(value, field[2] or ""))
            except ValueError:
                raise InvalidRequest(
                    f"name_pattern: {field[0]} does not suit the value {brief(value)}"
                ) from None

        parts = [_FIELD.sub(fill, part) for part in self._parts]
        parts = [f"x{part}" if _BAD_START.match(part) else part for part in parts]
        sizes = [len(part.encode()) for part in parts]
        if max(sizes) > _MAX_NAME_BYTES or sum(sizes) > _MAX_PATH_BYTES:
            raise InvalidRequest(
                f"name_pattern: the name of row {brief(sample.id)} is too long for a file; "
                "shorten a field, as in {prompt:.100}"
            )
        return "/".join(parts)
