"""Reads a file or a folder as records. A file's content chooses its reader, and then its name."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from ...spec.batch import Reading
from ...spec.jsontext import brief
from ..folders import has_frames
from ..installation import require
from .files import is_media, is_video
from .records import MAX_RECORD_CHARACTERS, Record, Unreadable, Warn
from .tables import TableDialect, find_dialect, no_header, read_delimited
from .text import lines, open_text

_JSON_LINES = (".jsonl", ".ndjson")
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')
_FORMATS = "use .jsonl, .json, .csv, .tsv, .xlsx, .txt or a folder of JSON or media files"


def read_records(path: Path, reading: Reading, warn: Warn) -> Iterator[Record]:
    """Yield the records of a file, or of a folder of JSON files, images, videos or their frames."""
    if not path.is_dir():
        with _naming(path):
            yield from _read_file(path, reading, lambda text: warn(f"{path.name}: {text}"))
        return
    with _naming(path):
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    files = [entry for entry in entries if not entry.is_dir()]
    has_rows = any(map(_is_json, files))
    has_media = any(is_media(file.name) for file in files)
    recordings = []
    for folder in (entry for entry in entries if entry.is_dir()):
        if not (has_rows or has_media) and has_frames(folder):
            recordings.append(folder)
        elif any(map(_is_json, folder.rglob("*"))):
            warn(f"the JSON files in subfolder {folder.name} are not read as rows")
        elif not has_rows and any(is_media(file.name) for file in folder.rglob("*")):
            warn(f"the images and videos in subfolder {folder.name} are not read as rows")
    if not has_rows:
        yield from _read_media(files, recordings, warn)
    for file in filter(_is_json, files):
        yield from _read_json_in_folder(file, reading, warn)


def is_one_recording(path: Path) -> bool:
    """Whether a folder has numbered frames, and neither rows nor videos."""
    return has_frames(path) and not any(
        _is_json(file) or is_video(file.name) for file in path.iterdir()
    )


def _read_media(files: list[Path], recordings: list[Path], warn: Warn) -> Iterator[Record]:
    """Yield a record for each image, video or folder of frames.

    A text file of the same name holds its prompt.
    """
    media = [file for file in files if is_media(file.name)] + recordings
    stems = Counter(file.stem for file in media)
    captions = {file.stem: file for file in files if file.suffix.lower() == ".txt"}
    used = set(media) | {captions[stem] for stem in stems if stem in captions}
    if others := sorted(set(files) - used):
        warn(f"{len(others):,} file(s), such as {others[0].name}, are no known image or video")
    for file in media:
        cells = {"id": file.name if stems[file.stem] > 1 else file.stem, "input": file.name}
        if file.stem in captions:
            cells["prompt_path"] = captions[file.stem].name
        yield Record(file.name, cells, file=file.name)


def _read_json_in_folder(path: Path, reading: Reading, warn: Warn) -> Iterator[Record]:
    """Read one file of a folder. A broken file counts as a bad row, and the others are read."""
    empty = True
    try:
        for record in read_records(path, reading, warn):
            empty = False
            yield replace(record, place=f"{path.name} {record.place}", file=path.name)
    except Unreadable as error:
        yield Record(path.name, problem=error.message.removeprefix(f"{path}: "))
    else:
        if empty:
            yield Record(path.name, problem="has no rows")


def _read_file(path: Path, reading: Reading, warn: Warn) -> Iterator[Record]:
    if path.exists() and not path.is_file():
        raise Unreadable("is a pipe or a device; save the rows to a file")
    suffix = path.suffix.lower()
    with path.open("rb") as raw:
        magic = raw.read(4)
    if not magic:
        raise Unreadable("is empty")
    if magic == b"PK\x03\x04":
        require("xlsx", "Reading a workbook")
        from .workbook import read_workbook  # Its library is an extra.

        yield from read_workbook(path, reading, warn)
        return
    if magic.startswith((b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b", b"%PDF")):
        raise Unreadable(f"is a binary, packed or encrypted file; {_FORMATS}")
    with open_text(path, reading.encoding) as file:
        if not (reading.encoding or file.encoding.lower().startswith("utf")):
            warn(f"is not UTF-8, and is read as {file.encoding}; --encoding names another")
        if _is_json(path) or _STARTS_AS_JSON.match(file.read(4096)):
            file.seek(0)
            yield from _read_json(file, named_as_lines=suffix != ".json")
        else:
            yield from _read_table_or_prompts(file, suffix, reading, warn)


def _read_table_or_prompts(
    file: TextIO, suffix: str, reading: Reading, warn: Warn
) -> Iterator[Record]:
    dialect = find_dialect(file, reading)
    if dialect and (suffix != ".txt" or reading.prompt_column or _is_table(dialect)):
        separator, header = dialect
        if suffix == ".tsv" and len(header.names) == 1:
            separator = "\t"
        return read_delimited(file, separator, header, warn)
    if suffix in (".csv", ".tsv") or reading.prompt_column:
        raise no_header(reading)
    if suffix != ".txt":
        raise Unreadable(f"is unknown; {_FORMATS}")
    return _read_prompts(file, reading.verbatim)


def _is_table(dialect: TableDialect) -> bool:
    """Whether a .txt file is a table, and not prompts of which one contains ", prompt,"."""
    separator, header = dialect
    is_whole_line = header.number == len(header.names) == 1
    return header.known > 1 or (header.has_prompt and (separator == "\t" or is_whole_line))


def _read_prompts(file: TextIO, verbatim: bool) -> Iterator[Record]:
    file.seek(0)
    for number, line in enumerate(lines(file), 1):
        text = line.strip()
        if text.startswith(("# ", "```")) and not verbatim:
            problem = "looks like a comment, not a prompt; remove it, or pass --verbatim"
            yield Record(f"line {number}", problem=problem)
        elif text:
            yield Record(f"line {number}", {"prompt": text})


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in (".json", *_JSON_LINES)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Put the path in front of any error's message."""
    try:
        yield
    except Unreadable as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise Unreadable(f"{path}: cannot be read: {error.strerror}") from None


def _read_json(file: TextIO, named_as_lines: bool) -> Iterator[Record]:
    """Read JSON Lines, a JSON array, or JSON values one after another, a row at a time.

    `named_as_lines` is whether the file's name suggests JSON Lines. Its start overrules that.
    """
    first = file.read(MAX_RECORD_CHARACTERS).lstrip().partition("\n")[0].rstrip()
    file.seek(0)
    whole_object = first.startswith("{") and first.endswith("}")
    if whole_object or (named_as_lines and first != "{" and not first.startswith("[")):
        return _read_json_lines(file)
    return _read_json_items(file, is_array=first.startswith("["))


class _JsonObject(dict[str, Any]):
    """An object that notes a repeated key, of which a parser would keep only the last value."""

    repeated: str | None = None

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self:
            self.repeated = key
        super().__setitem__(key, value)

    @classmethod
    def of(cls, pairs: list[tuple[str, Any]]) -> "_JsonObject":
        made = cls()
        for key, value in pairs:
            made[key] = value
        return made


def _read_json_lines(file: TextIO) -> Iterator[Record]:
    """Read JSON Lines, in which a broken line does not affect the others."""
    decoder = json.JSONDecoder(object_pairs_hook=_JsonObject.of)
    for number, line in enumerate(lines(file), 1):
        place = f"line {number}"
        try:
            if line.strip():
                yield _json_record(place, decoder.decode(line))
        except json.JSONDecodeError as error:
            yield Record(place, problem=f"the JSON is broken at column {error.colno}: {error.msg}")
        except (ValueError, RecursionError):
            yield Record(place, problem="the JSON nests too deeply, or holds a far too long number")


def _read_json_items(file: TextIO, is_array: bool) -> Iterator[Record]:
    utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())  # The parser takes bytes.
    prefix = "item" if is_array else ""
    count = 0
    values = ijson.items(utf8, prefix, map_type=_JsonObject, multiple_values=True, use_float=True)
    try:
        for count, value in enumerate(values, 1):
            yield _json_record(f"item {count}", value)
    except ijson.JSONError as error:
        cause = " ".join(str(error).split("\n")[:2]).split()
        raise Unreadable(f"item {count + 1}: the JSON is broken: {' '.join(cause)}") from None


def _json_record(place: str, value: object) -> Record:
    if isinstance(value, str):
        return Record(place, {"prompt": value})
    if not isinstance(value, dict):
        return Record(place, problem=f'a row is an object with a "prompt", not {brief(value)}')
    try:
        return Record(place, _with_plain_dicts(value))
    except KeyError as error:
        return Record(place, problem=f"the key {brief(error.args[0])} is given twice; keep one")
    except RecursionError:
        return Record(place, problem="the JSON nests too deeply")


def _with_plain_dicts(value: Any) -> Any:
    """Return the value with ordinary dicts. Raise KeyError for a key that was given twice."""
    if isinstance(value, _JsonObject):
        if value.repeated is not None:
            raise KeyError(value.repeated)
        return {key: _with_plain_dicts(item) for key, item in value.items()}
    return [_with_plain_dicts(item) for item in value] if isinstance(value, list) else value
