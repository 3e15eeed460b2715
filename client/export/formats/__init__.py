"""The formats of an export. A new one needs a `FormatWriter`, and a name and an entry here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from ...installation import require
from ..samples import SPLITS
from .cosmos_sft import CosmosSft
from .videofolder import VideoFolder
from .webdataset import WebDataset
from .writer import FormatWriter, Workspace

Format = Literal["videofolder", "webdataset", "lerobot", "cosmos-sft"]


@dataclass(frozen=True)
class FormatEntry:
    """What is known of a format before its writer is made."""

    new_writer: Callable[[Workspace], FormatWriter]
    own_names: Sequence[str]
    """Patterns of the names that only this format writes. A first export must find none of them."""
    records_file: str = "metadata.jsonl"
    takes_shard_size: bool = False
    takes_name_pattern: bool = False


def _new_lerobot_writer(workspace: Workspace) -> FormatWriter:
    require("lerobot", "An export for LeRobot")
    from .lerobot.writer import LeRobot  # NumPy and pyarrow are slow to import, and are extras.

    return LeRobot(workspace)


FORMATS: dict[Format, FormatEntry] = {
    "videofolder": FormatEntry(
        VideoFolder,
        own_names=[f"{split}/metadata.parquet" for split in SPLITS],
        takes_name_pattern=True,
    ),
    "webdataset": FormatEntry(
        WebDataset,
        own_names=[f"{split}-[0-9]*.tar" for split in SPLITS],
        takes_shard_size=True,
    ),
    "lerobot": FormatEntry(
        _new_lerobot_writer,
        own_names=[
            folder + name
            for folder in ("", *(f"{split}/" for split in SPLITS))
            for name in ("meta", "data", "videos")
        ],
        records_file="meta/clips.jsonl",
    ),
    "cosmos-sft": FormatEntry(
        CosmosSft,
        own_names=[f"{split}.jsonl" for split in SPLITS],
        takes_name_pattern=True,
    ),
}
