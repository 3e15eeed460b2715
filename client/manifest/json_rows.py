"""Reads JSON Lines, a JSON array, or JSON values one after another, one row at a time."""

import json
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from ...spec.jsontext import brief
from .records import MAX_RECORD_CHARACTERS, Record, Unreadable
from .text import lines


def read_json(file: TextIO, named_as_lines: bool) -> Iterator[Record]:
    """`named_as_lines` is whether the name suggests JSON Lines. The file's start overrules it."""
    first = file.read(MAX_RECORD_CHARACTERS).lstrip().partition("\n")[0].rstrip()
    file.seek(0)
    whole_object = first.startswith("{") and first.endswith("}")
    if whole_object or (named_as_lines and first != "{" and not first.startswith("[")):
        return _read_lines(file)
    return _read_items(file, is_array=first.startswith("["))


class _Object(dict[str, Any]):
    """Notes a repeated key, of which a parser would silently keep the last value."""

    repeated: str | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.repeated = key
        super().__setitem__(key, value)

    @classmethod
    def of(cls, pairs: list[tuple[str, Any]]) -> "_Object":
        made = cls()
        for key, value in pairs:
            made[key] = value
        return made


def _read_lines(file: TextIO) -> Iterator[Record]:
    """Read JSON Lines, in which a broken line does not affect the others."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object.of)
    for number, line in enumerate(lines(file), 1):
        place = f"line {number}"
        try:
            if line.strip():
                yield _record(place, decoder.decode(line))
        except json.JSONDecodeError as error:
            yield Record(place, problem=f"the JSON is broken at column {error.colno}: {error.msg}")
        except (ValueError, RecursionError):
            yield Record(place, problem="the JSON nests too deeply, or holds a far too long number")


def _read_items(file: TextIO, is_array: bool) -> Iterator[Record]:
    utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())  # The parser takes bytes.
    prefix, count = "item" if is_array else "", 0
    values = ijson.items(utf8, prefix, map_type=_Object, multiple_values=True, use_float=True)
    try:
        for count, value in enumerate(values, 1):
            yield _record(f"item {count}", value)
    except ijson.JSONError as error:
        cause = " ".join(str(error).split("\n")[:2]).split()
        raise Unreadable(f"item {count + 1}: the JSON is broken: {' '.join(cause)}") from None


def _record(place: str, value: object) -> Record:
    if isinstance(value, str):
        return Record(place, {"prompt": value})
    if not isinstance(value, dict):
        return Record(place, problem=f'a row is an object with a "prompt", not {brief(value)}')
    try:
        return Record(place, _plain(value))
    except KeyError as error:
        return Record(place, problem=f"the key {brief(error.args[0])} is given twice; keep one")
    except RecursionError:
        return Record(place, problem="the JSON nests too deeply")


def _plain(value: Any) -> Any:
    """The value with ordinary dicts. Raises KeyError for a key that was given twice."""
    if isinstance(value, _Object):
        if value.repeated is not None:
            raise KeyError(value.repeated)
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
