"""Reads the rows that a program gives: a DataFrame, or an iterable of dicts or of prompts."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from .records import Record


def entries_of(source: Any) -> Iterable[Any]:
    """The rows of a pandas, Polars or Arrow table as dicts. Any other iterable stays as it is."""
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
    """A record for each dict. A text or a number is a row with only that column."""
    for number, entry in enumerate(entries, 1):
        place = f"row {number}"
        cells = entry if isinstance(entry, Mapping) else {text_column: entry}
        try:
            values = {str(column): plain(value) for column, value in cells.items()}
        except (PydanticSerializationError, ValueError) as error:
            yield Record(place, problem=f"has a value that JSON cannot hold: {error}")
        else:  # NaN is how NumPy and pandas mark an empty cell.
            yield Record(place, {name: value for name, value in values.items() if value == value})


def plain(value: object) -> Any:
    """The value in JSON's types, also if it is or holds a path, a date, an array or a tensor."""
    return to_jsonable_python(value, fallback=_from_array)


def _from_array(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise ValueError(f"{brief(value)} is a {type(value).__name__}")
