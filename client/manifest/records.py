"""Every reader yields records. Each is a row as it was written, or why it cannot be read."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...spec.errors import InvalidRequest

# This is several times the largest request. It bounds how much of a file is held in memory.
MAX_RECORD_CHARACTERS = 2 << 20

Warn = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Record:
    place: str
    """Where the row is in its file, such as "line 12"."""
    cells: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    suggested: dict[str, Any] = field(default_factory=dict)
    """Request fields that the file suggests. Unlike its cells, they give way to flags."""
    file: str | None = None
    """The name of its file, if the manifest is a folder."""
    untyped: bool = False
    """Whether it comes from a table, where every value is text."""
    source: str | None = None
    """Where its input comes from, if the file that `cells` names is only a temporary one."""


class Unreadable(InvalidRequest):
    """The file as a whole cannot be read, so not even its good rows are known."""

    code = "unreadable_manifest"
