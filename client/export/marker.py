"""The file that says which batch an export holds, and with which options it was made."""

from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

from pydantic import ValidationError

from ...spec.batch import Batch
from ...spec.errors import InvalidRequest
from .destination import Destination
from .options import REMEMBERED, Options
from .splits import SPLITS

_NAME = ".reelq-export.json"
_WRITTEN = ("clips", "metadata.jsonl", "left_out.csv", "SHA256SUMS", "train-*.tar")
_ALSO_WRITTEN = {
    "videofolder": [f"{split}/metadata.parquet" for split in SPLITS],
    "webdataset": [f"{split}-[0-9]*.tar" for split in SPLITS],
    "lerobot": ("meta", "data", "videos"),
    "cosmos-sft": [f"{split}.jsonl" for split in SPLITS],
}


class Marker(Options):
    batch: str
    created_at: datetime

    def write(self, destination: Destination) -> None:
        destination.write(_NAME, self.model_dump_json(exclude_none=True).encode())


def marker_for(
    destination: Destination, batch: Batch, given: Options, reset_flags: bool
) -> tuple[Marker, dict[str, Any]]:
    """The marker of this export, and those of its options that come from the last one."""
    new = Marker(batch=batch.name, created_at=batch.created_at, **dict(given))
    try:
        old = Marker.model_validate_json(b"".join(destination.lines(_NAME)))
    except ValidationError:
        patterns = (*_WRITTEN, *_ALSO_WRITTEN[new.format])
        names = destination.names()
        for split in set(names).intersection(SPLITS):
            names += destination.names(split)
        for name in names:
            if any(fnmatchcase(name, pattern) for pattern in patterns):
                raise InvalidRequest(
                    f"{name} in {destination} would be overwritten; export into another folder"
                ) from None
        return new, {}
    if (old.batch, old.created_at, old.format) != (new.batch, new.created_at, new.format):
        raise InvalidRequest(
            f"{destination} holds batch {old.batch} of {old.created_at:%Y-%m-%d %H:%M} as a "
            f"{old.format}; export that with --format {old.format}, or use another folder"
        )
    if "shard_size" in given.model_fields_set and new.shard_size != old.shard_size:
        raise InvalidRequest(f"{destination} has shards of {old.shard_size} rows; keep that size")
    replaced = given.model_fields_set | ({"split", "split_column"} if given.has_splits else set())
    kept = {} if reset_flags else old.model_dump(include=REMEMBERED - replaced, exclude_none=True)
    if given.split_column:
        kept.pop("split_by", None)
    return new.model_copy(update=kept | {"shard_size": old.shard_size}), kept
