"""Turns users' metadata into columns that have one type each, as a table needs."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from ...spec.jsontext import brief
from .samples import FIELDS, OPTIONAL_FIELDS, to_json

MAX_COLUMNS = 200

# `datasets` has columns of the first names, and takes one that ends like the others for media.
_RESERVED = re.compile(
    "|".join([*FIELDS, *OPTIONAL_FIELDS, "split", "video", "image", "", ".*file_names?"])
)
# A number with a leading zero, such as 007, is a name.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?")
# `datasets` takes each column's type from the first 10 MB of JSON. This leaves room for actions.
_SURELY_SEEN = 2_000_000


class Columns:
    """`survey` every record first, and then `complete` each."""

    def __init__(self, untyped: Collection[str], split_column: str | None) -> None:
        """The `untyped` columns come from a table, where even a number is text."""
        self._untyped = {name for name in untyped if not re.search(r"(^|[_ -])id$", name, re.I)}
        self._kinds: dict[str, set[type]] = {}
        self._dates: dict[str, set[bool]] = defaultdict(set)
        self._only_in_metadata: set[str] = set()
        self._characters, self._starts_late = 0, False
        self._filled: Counter[str] = Counter()
        self._records = 0
        # A column `split` that gives the splits becomes that field, so nothing of it is lost.
        self._in_use = {"split"} if (split_column or "").lower() == "split" else set()

    def survey(self, record: dict[str, Any]) -> None:
        self._records += 1
        for name, value in self._values(record).items():
            self._filled[name] += 1
            if name not in self._kinds:
                if len(self._kinds) >= MAX_COLUMNS and name not in OPTIONAL_FIELDS:
                    self._only_in_metadata.add(name)
                    continue
                self._starts_late |= self._characters > _SURELY_SEEN
            self._kinds.setdefault(name, set()).add(_kind(self._parsed(name, value)))
            self._dates[name].add(bool(_DATE.fullmatch(str(value))))
        for name in "id", "prompt":
            self._dates[name] |= {False, bool(_DATE.fullmatch(record[name]))}
        self._only_in_metadata.update(filter(_RESERVED.fullmatch, json.loads(record["metadata"])))
        self._characters += sum(len(str(value)) for value in record.values())

    @property
    def types(self) -> dict[str, type]:
        return {name: _common(kinds) for name, kinds in self._kinds.items()}

    @property
    def misread_as_json(self) -> bool:
        """Whether `datasets` might guess a wrong type, as it does for ids that are dates."""
        return self._starts_late or any(len(both) > 1 for both in self._dates.values())

    def warnings(self) -> Iterator[str]:
        if names := sorted(self._only_in_metadata - self._in_use):
            yield (
                f"The column(s) {brief(names, 200)} are only inside metadata, since a record has "
                f"such a field itself, or already has {MAX_COLUMNS} of your columns"
            )

    def complete(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record with a value or None in every column, and without those of earlier exports."""
        values, columns = self._values(record), {}
        for name, kinds in self._kinds.items():
            kind, value = _common(kinds), values.get(name)
            if value is not None and kind is str:
                value = value if isinstance(value, str) else to_json(value)
            elif value is not None:  # An outdated record was not surveyed, so it may not fit.
                value = self._parsed(name, value)
                value = kind(value) if _common({_kind(value), *kinds}) is kind else None
            columns[name] = value
        return {name: record[name] for name in FIELDS} | columns

    def without_nulls(self, record: dict[str, Any]) -> dict[str, Any]:
        """A completed record in which each column has one JSON type, whichever rows a reader sees.

        A column with gaps has NaN in them if it is numbers, and otherwise becomes text, with "".
        """
        filled = dict(record)
        for name, kinds in self._kinds.items():
            value = record.get(name)
            if self._filled[name] == self._records and value is not None:
                continue
            if kinds <= {int, float}:
                filled[name] = math.nan if value is None else float(value)
            elif not isinstance(value, str):
                filled[name] = "" if value is None else to_json(value)
        return filled

    def _values(self, record: dict[str, Any]) -> dict[str, Any]:
        own = {name: record.get(name) for name in OPTIONAL_FIELDS}
        users = json.loads(record["metadata"]).items()
        both = own | {name: value for name, value in users if not _RESERVED.fullmatch(name)}
        return {name: value for name, value in both.items() if value is not None}

    def _parsed(self, name: str, value: object) -> object:
        if name not in self._untyped or not isinstance(value, str):
            return value
        if _INTEGER.fullmatch(value):
            return int(value)
        if _DECIMAL.fullmatch(value):
            return float(value)
        return {"true": True, "false": False}.get(value.lower(), value)


class _Long:
    """The kind of an integer that a float cannot hold exactly."""


def _kind(value: object) -> type:
    if type(value) is int and abs(value) > 2**53:
        return _Long if abs(value) < 2**63 else str
    return type(value) if isinstance(value, bool | int | float) else str


def _common(kinds: set[type]) -> type:
    if kinds <= {int, _Long}:
        return int
    if kinds <= {int, float}:
        return float
    return bool if kinds == {bool} else str
