"""Turns users' metadata into columns that have one type each, as a table needs."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

from ...spec.jsontext import as_text, brief
from .samples import FIELDS, OPTIONAL_FIELDS, Cell, Sample, to_json

MAX_COLUMNS = 200

# These names are reelq's, or mean something to `datasets`, which takes `*file_name` for media.
_RESERVED = re.compile(
    "|".join([*FIELDS, *OPTIONAL_FIELDS, "split", "video", "image", "", ".*file_names?"])
)
# A number with a leading zero, such as 007, is a name.
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.+Z-]+)?")
# `datasets` takes each column's type from the first 10 MB of JSON. This leaves room for actions.
TYPE_SAMPLE_CHARACTERS = 2_000_000


class Columns:
    """A dataset's columns and their types. `survey` all samples, and then `complete` each.

    The `untyped` columns come from a table, where even a number is text.
    """

    def __init__(self, untyped: Collection[str], split_column: str | None) -> None:
        self._untyped = {name for name in untyped if not re.search(r"(^|[_ -])id$", name, re.I)}
        self._kinds: dict[str, set[type]] = {}
        self._with_dates: set[str] = set()
        self._with_other_values = {"id", "prompt"}  # These must stay text, even if all are dates.
        self._only_in_metadata: set[str] = set()
        self._value_counts: Counter[str] = Counter()
        self._samples = self._characters = 0
        self._has_late_column = False
        # A column `split` that gives the splits becomes that field, so nothing of it is lost.
        self._used_as_fields = {"split"} if (split_column or "").lower() == "split" else set()

    def survey(self, sample: Sample) -> None:
        self._samples += 1
        for name, value in _values_of(sample).items():
            self._value_counts[name] += 1
            if name not in self._kinds:
                if len(self._kinds) >= MAX_COLUMNS and name not in OPTIONAL_FIELDS:
                    self._only_in_metadata.add(name)
                    continue
                if self._characters > TYPE_SAMPLE_CHARACTERS:
                    self._has_late_column = True
            self._kinds.setdefault(name, set()).add(_kind(self._parsed(name, value)))
            self._note_if_date(name, str(value))
        self._note_if_date("id", sample.id)
        self._note_if_date("prompt", sample.prompt)
        self._only_in_metadata.update(filter(_RESERVED.fullmatch, sample.user_metadata))
        self._characters += sum(len(str(value)) for value in sample.record().values())

    @property
    def types(self) -> dict[str, type]:
        return {name: _common_kind(kinds) for name, kinds in self._kinds.items()}

    @property
    def misread_as_json(self) -> bool:
        """Whether `datasets` might guess a wrong type, as it does for ids that are dates."""
        return self._has_late_column or bool(self._with_dates & self._with_other_values)

    def warnings(self) -> Iterator[str]:
        if names := sorted(self._only_in_metadata - self._used_as_fields):
            yield (
                f"The column(s) {brief(names, 200)} are only inside metadata, since a record has "
                f"such a field itself, or already has {MAX_COLUMNS} of your columns"
            )

    def complete(self, sample: Sample) -> Sample:
        """Return the sample with a value or None in every column of the dataset, and no other."""
        values = _values_of(sample)
        columns = {name: self._cell(name, values.get(name)) for name in self._kinds}
        return replace(sample, columns=columns)

    def without_nulls(self, sample: Sample) -> dict[str, Cell]:
        """Return a record in which each column has one JSON type, whichever rows a reader sees.

        A column with gaps has NaN in them if it is numbers, and otherwise becomes text, with "".
        """
        record = sample.record()
        for name, kinds in self._kinds.items():
            value = record.get(name)
            if self._value_counts[name] == self._samples and value is not None:
                continue
            if kinds <= {int, float}:
                record[name] = math.nan if value is None else float(value)
            elif not isinstance(value, str):
                record[name] = "" if value is None else to_json(value)
        return record

    def _cell(self, name: str, value: object) -> Cell:
        """Convert a value to its column's type."""
        if value is None:
            return None
        kinds = self._kinds[name]
        column_kind = _common_kind(kinds)
        if column_kind is str:
            return as_text(value)
        value = self._parsed(name, value)
        if _common_kind(kinds | {_kind(value)}) is not column_kind:
            return None  # An outdated sample was not surveyed, so its value may not fit.
        cell: Cell = column_kind(value)
        return cell

    def _note_if_date(self, name: str, text: str) -> None:
        if _DATE.fullmatch(text):
            self._with_dates.add(name)
        else:
            self._with_other_values.add(name)

    def _parsed(self, name: str, value: object) -> object:
        """Return the number or boolean that a text of an untyped column spells, if it does."""
        if name not in self._untyped or not isinstance(value, str):
            return value
        if _INTEGER.fullmatch(value):
            return int(value)
        if _DECIMAL.fullmatch(value):
            return float(value)
        return {"true": True, "false": False}.get(value.lower(), value)


class _LongInteger:
    """The kind of an integer that a float cannot hold exactly."""


def _values_of(sample: Sample) -> dict[str, object]:
    """Return the optional fields, cameras' paths and user's columns that the sample has."""
    values: dict[str, object] = {name: sample.columns.get(name) for name in OPTIONAL_FIELDS}
    values |= sample.camera_paths
    for name, value in sample.user_metadata.items():
        if not _RESERVED.fullmatch(name):
            values[name] = value
    return {name: value for name, value in values.items() if value is not None}


def _kind(value: object) -> type:
    """Return the type that a value needs in a table. A nested value becomes text."""
    if type(value) is int and abs(value) > 2**53:
        return _LongInteger if abs(value) < 2**63 else str
    return type(value) if isinstance(value, bool | int | float) else str


def _common_kind(kinds: set[type]) -> type:
    """Return the narrowest type that holds values of all these kinds."""
    if kinds <= {int, _LongInteger}:
        return int
    if kinds <= {int, float}:
        return float
    return bool if kinds == {bool} else str
