"""What a user has chosen for an export."""

from typing import Any, Literal, get_args

from pydantic import BaseModel

from ...spec.errors import InvalidRequest
from .names import NamePattern
from .splits import check_shares

Format = Literal["videofolder", "webdataset", "lerobot", "cosmos-sft"]

# A shard of this many clips is about a gigabyte at 720p.
DEFAULT_SHARD_SIZE = 200
REMEMBERED = {"best", "split", "split_by", "split_column", "name_pattern"}
"""A later export into the same place applies those of these that it leaves out."""


class Options(BaseModel):
    format: Format
    shard_size: int = DEFAULT_SHARD_SIZE
    best: int | None = None
    split: dict[str, float] | None = None
    split_by: str | None = None
    split_column: str | None = None
    name_pattern: str | None = None

    @property
    def has_splits(self) -> bool:
        return bool(self.split or self.split_column)


def given_options(format: Format, **given: Any) -> Options:
    """Checks a caller's options. Those that are None count as left out."""
    if format not in get_args(Format):
        raise InvalidRequest(f"format: {format!r} is not one of {', '.join(get_args(Format))}")
    options = Options(
        format=format, **{name: value for name, value in given.items() if value is not None}
    )
    if given["shard_size"] is not None and (format != "webdataset" or options.shard_size < 1):
        raise InvalidRequest("shard_size: is a number of rows, and only for a webdataset")
    if options.best is not None and options.best < 1:
        raise InvalidRequest(f"best: {options.best} is not a number of clips")
    if options.split and options.split_column:
        raise InvalidRequest("split: give shares or a column, not both")
    if options.split_by and options.split_column:
        raise InvalidRequest("split_by: groups the rows for --split; leave it out with a column")
    if options.has_splits and format == "lerobot":
        raise InvalidRequest("split: a LeRobot export has no splits; make a batch for each")
    check_shares(options.split or {})
    if options.name_pattern is not None:
        if format not in ("videofolder", "cosmos-sft"):
            raise InvalidRequest(f"name_pattern: the format {format} needs names of its own")
        NamePattern(options.name_pattern)
    return options
