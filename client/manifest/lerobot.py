"""Reads a LeRobot v3 dataset as a manifest."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...spec.batch import Flags
from ..installation import require
from .records import Record, Warn


def is_dataset(path: Path) -> bool:
    """Whether a folder is a LeRobot dataset, and not one of JSON files with rows."""
    with suppress(OSError):
        has_frames = (path / "data").is_dir() or (path / "videos").is_dir()
        return (path / "meta/info.json").is_file() and (has_frames or not any(path.glob("*.json*")))
    return False


def read_episodes(root: Path, flags: Flags, scratch: Path, warn: Warn) -> Iterator[Record]:
    """Yield the episodes' records, and save the files that they name in the folder `scratch`.

    With controls, each camera of an episode is restyled. Otherwise each episode is a rollout.
    """
    require("lerobot", "Reading a LeRobot dataset")
    # Their libraries are slow to import, and are extras.
    from .lerobot_files import LeRobotFiles
    from .lerobot_records import Restylings, Rollouts

    files = LeRobotFiles(root)
    if "controls" in flags.defaults:
        return files.records(Restylings(files, flags, scratch).records_of)
    return files.records(Rollouts(files, flags, scratch, warn).records_of)
