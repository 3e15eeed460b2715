"""The records that every reader yields, and the reader of the rows that a program gives."""

import math
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief

# This is several times the largest request. It bounds how much of a file is held in memory.
MAX_RECORD_CHARACTERS = 2 << 20

Warn = Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Record:
    """A row as it was written, or the reason why it cannot be read."""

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
    group: str | None = None
    """What it shares with the records of its episode's other cameras."""
    attachments: dict[str, str] = field(default_factory=dict)
    """The paths of files that travel with it, besides those in its cells."""
    placeholders: dict[str, str] = field(default_factory=dict)
    """The text for each `{NAME}` in its prompt that is the record's own."""


class Unreadable(InvalidRequest):
    """The file as a whole cannot be read, so not even its good rows are known."""

    code = "unreadable_manifest"


def entries_of(source: Any) -> Iterable[Any]:
    """Return the rows of a pandas, Polars or Arrow table as dicts, and any other iterable as it
    is."""
    if hasattr(source, "notna") and hasattr(source, "columns"):
        if any(source.index.names):  # A named index, such as `id`, is a column too.
            source = source.reset_index()
        rows = source.astype(object).where(source.notna(), math.nan).itertuples(index=False)
        return (dict(zip(source.columns, row, strict=True)) for row in rows)
    for method in "to_dicts", "to_pylist":
        if hasattr(source, method):
            return list(getattr(source, method)())
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InvalidRequest(
            f"A {type(source).__name__} has no rows; give a path, a DataFrame, or a list of "
            "dicts or of prompts"
        )
    return source


def read_entries(entries: Iterable[Any], text_column: str = "prompt") -> Iterator[Record]:
    """Yield a record for each dict. A text or a number is a row with only `text_column`."""
    for number, entry in enumerate(entries, 1):
        place = f"row {number}"
        cells = entry if isinstance(entry, Mapping) else {text_column: entry}
        try:
            values = {str(column): plain(value) for column, value in cells.items()}
        except (PydanticSerializationError, ValueError) as error:
            yield Record(place, problem=f"has a value that JSON cannot hold: {error}")
        else:  # NaN is how NumPy and pandas mark an empty cell.
            yield Record(
                place, {name: value for name, value in values.items() if not _is_nan(value)}
            )


def plain(value: object) -> Any:
    """Convert a value to JSON's types, also if it holds a path, a date, an array or a tensor."""
    return to_jsonable_python(value, fallback=_from_array)


def _is_nan(value: object) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _from_array(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ValueError(f"{brief(value)} is a {type(value).__name__}")


class RecordFile:
    """A source's records in a temporary file, since a generator can be read only once."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 (`close` closes it)
        self.count = 0
        for record in records:
            self._file.write(pickle.dumps(record))
            self.count += 1

    def __iter__(self) -> Iterator[Record]:
        self._file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
