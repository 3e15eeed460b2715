"""Chooses the reader for a file, by its content first and its name second."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from .encoding import lines, open_text
from .json_rows import read_json
from .records import Record, Unreadable, Warn
from .tables import NO_HEADER, Header, find_dialect, read_delimited

_JSON_LINES = (".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')
_FORMATS = "use .jsonl, .json, .csv, .tsv, .xlsx, .txt or a folder of JSON files"


def read_records(
    path: Path, encoding: str | None, sheet: str | None, warn: Warn
) -> Iterator[Record]:
    if not path.is_dir():
        with _naming(path):
            yield from _read_file(path, encoding, sheet, lambda text: warn(f"{path.name}: {text}"))
        return
    with _naming(path):
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    for entry in entries:
        if entry.is_dir():
            if any(map(_is_json, entry.rglob("*"))):
                warn(f"the JSON files in subfolder {entry.name} are not read as rows")
        elif _is_json(entry):
            yield from _read_member(entry, encoding, warn)


def _read_member(path: Path, encoding: str | None, warn: Warn) -> Iterator[Record]:
    """Read one file of a folder. A broken file counts as a bad row, and the others are read."""
    empty = True
    try:
        for record in read_records(path, encoding, None, warn):
            record.place, empty = f"{path.name} {record.place}", False
            yield record
    except Unreadable as error:
        yield Record(path.name, problem=error.message.removeprefix(f"{path}: "))
    else:
        if empty:
            yield Record(path.name, problem="has no rows")


def _read_file(path: Path, encoding: str | None, sheet: str | None, warn: Warn) -> Iterator[Record]:
    if path.exists() and not path.is_file():
        raise Unreadable("is a pipe or a device; save the rows to a file")
    suffix = path.suffix.lower()
    with path.open("rb") as raw:
        magic = raw.read(4)
    if not magic:
        raise Unreadable("is empty")
    if magic == b"PK\x03\x04":
        from .workbook import read_workbook  # openpyxl is slow to import.

        yield from read_workbook(path, sheet, warn)
        return
    if magic.startswith((b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b", b"%PDF")):
        raise Unreadable(f"is a binary, packed or encrypted file; {_FORMATS}")
    with open_text(path, encoding, warn) as file:
        if _is_json(path) or _STARTS_AS_JSON.match(file.read(4096)):
            file.seek(0)
            yield from read_json(file, named_as_lines=suffix != ".json")
        elif (dialect := find_dialect(file)) and (suffix != ".txt" or _is_table(*dialect)):
            yield from read_delimited(file, *dialect, warn)
        elif suffix == ".txt":
            yield from _read_prompts(file)
        else:
            raise Unreadable(NO_HEADER if suffix in (".csv", ".tsv") else f"is unknown; {_FORMATS}")


def _is_table(separator: str, header: Header) -> bool:
    """Whether a .txt file is a table, and not prompts of which one contains ", prompt,"."""
    return separator == "\t" or header.known > 1 or (header.number == len(header.names) == 1)


def _read_prompts(file: TextIO) -> Iterator[Record]:
    file.seek(0)
    for number, line in enumerate(lines(file), 1):
        if (text := line.strip()).startswith(("# ", "```")):
            yield Record(f"line {number}", problem="looks like a comment, not a prompt; remove it")
        elif text:
            yield Record(f"line {number}", {"prompt": text})


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in (".json", *_JSON_LINES)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        raise Unreadable(f"{path}: {error}") from None
    except OSError as error:
        raise Unreadable(f"{path}: cannot be read: {error.strerror}") from None
