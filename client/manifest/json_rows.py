"""Reads JSON Lines, a JSON array, or JSON values one after another, one row at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ...spec.jsontext import brief
from .encoding import lines
from .records import MAX_RECORD_CHARACTERS, Record, Unreadable

_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(file: TextIO, named_as_lines: bool) -> Iterator[Record]:
    """`named_as_lines` is whether the name suggests JSON Lines. The file's start overrules it."""
    first = file.read(MAX_RECORD_CHARACTERS).lstrip().partition("\n")[0].rstrip()
    file.seek(0)
    whole_object = first.startswith("{") and first.endswith("}")
    if whole_object or (named_as_lines and first != "{" and not first.startswith("[")):
        return _read_lines(file)
    return _read_stream(_Stream(file))


def _read_lines(file: TextIO) -> Iterator[Record]:
    """Read JSON Lines, in which a broken line does not affect the others."""
    decoder = _Decoder()
    for number, line in enumerate(lines(file), 1):
        if text := line.strip():
            try:
                yield decoder.record(f"line {number}", decoder.decode(text))
            except (ValueError, RecursionError) as error:
                decoder.repeated = None
                yield Record(f"line {number}", problem=_explain(error))


def _read_stream(stream: "_Stream") -> Iterator[Record]:
    while stream.peek():
        if not stream.take("["):
            yield stream.record(f"line {stream.line}")
            continue
        item = 0
        while not stream.take("]"):
            item += 1
            yield stream.record(f"line {stream.line} (item {item})")
            if not stream.take(",") and stream.peek() != "]":
                lack = "a comma is missing" if stream.peek() else "the file ends inside the array"
                raise Unreadable(f"line {stream.line}: after item {item}, {lack}")


class _Decoder(json.JSONDecoder):
    """Notes a repeated key, of which `json` would silently keep the last value."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=self._object)
        self.repeated: str | None = None

    def record(self, place: str, value: object) -> Record:
        repeated, self.repeated = self.repeated, None
        if repeated is not None:
            return Record(place, problem=f"the key {brief(repeated)} is given twice; keep one")
        if isinstance(value, dict | str):
            return Record(place, value if isinstance(value, dict) else {"prompt": value})
        return Record(place, problem=f'a row is an object with a "prompt", not {brief(value)}')

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            seen: set[str] = set()
            for key, _ in pairs:
                if key in seen:
                    self.repeated = key
                seen.add(key)
        return result


class _Stream:
    """Buffers as much as the longest record, so a value that fails to parse is truly broken."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._decoder = file, _Decoder()
        self._text, self._at, self._more = "", 0, True
        self.line = 1

    def peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            if self._more and len(self._text) - self._at < MAX_RECORD_CHARACTERS:
                block = self._file.read(2 * MAX_RECORD_CHARACTERS)
                self._text, self._at, self._more = self._text[self._at :] + block, 0, bool(block)
            spaces = _SPACE.match(self._text, self._at)
            if not spaces or spaces.end() == self._at:
                return self._text[self._at : self._at + 1]
            self._advance(spaces.end())

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def record(self, place: str) -> Record:
        try:
            value, end = self._decoder.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            if self._more and error.pos - self._at >= MAX_RECORD_CHARACTERS // 2:
                raise Unreadable(
                    f"{place}: this value is far longer than a row may be; if it wraps the rows, "
                    "save just their array"
                ) from None
            self._advance(error.pos)
            raise Unreadable(f"line {self.line}: the JSON is broken: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"{place}: {_explain(error)}") from None
        self._advance(end)
        return self._decoder.record(place, value)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._at, end)
        self._at = end


def _explain(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"the JSON is broken at column {error.colno}: {error.msg}"
    return "the JSON nests too deeply, or holds a number thousands of digits long"
