"""What a format has to do. Rows come in groups, by their number, so a row never moves."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from .samples import Sample

Fetch = Callable[[list[Sample], Path], list[Sample]]
"""Makes sure that a folder has these clips, intact, and returns those that it now has."""


class Layout(Protocol):
    group_rows: int

    def folder_of(self, group: int) -> str:
        """What goes before a clip's name in its record's `file_name`."""

    def earlier(self, group: int, key: str) -> Sample | None:
        """The sample of that key in the last export."""

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        """Make a group hold these samples alone. Returns the SHA-256 of each file, by its path."""

    def groups_on_disk(self) -> set[int]: ...
