"""Reads a request's `action` and `action_stats` from files, arrays and JSON text.

The request itself checks the result's widths and values.
"""

import csv
import io
import math
import os
import re
import tokenize
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...spec.actions import MAX_VALUES
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ..installation import require
from .files import locate
from .text import read_text, require_content

_MAX_FILE_BYTES = 16 << 20
_NAMES_OF_ACTIONS = ("action", "actions", "action_stats")
_MISSING_VALUE = re.compile(r"nan|-?inf|#?n/a|#.+[!?]", re.I)


def with_action_files(fields: dict[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """The fields, with `action` and `action_stats` as JSON values. Paths start at `folder`."""
    found = {}
    for name, read in ("action", _read_actions), ("action_stats", _read_stats):
        given = fields.get(name)
        if given is None or (name == "action_stats" and _is_none(given)):
            continue
        shown = f" {brief(os.fspath(given), 200)}:" if _is_path(given) else ""
        try:
            found[name] = read(given, folder)
        except InvalidRequest as error:
            raise InvalidRequest(f"{name}:{shown} {error}") from None
        except OSError as error:
            raise InvalidRequest(f"{name}:{shown} cannot be read: {error.strerror}") from None
    return fields | found


def looks_like_actions(value: object) -> bool:
    """False for a label such as "pick up", which a column named `action` may hold too."""
    if isinstance(value, str):
        return bool(re.search(r"^\s*\[|\.\w{3,4}\s*$", value))
    return isinstance(value, list | tuple | os.PathLike) or hasattr(value, "tolist")


def _read_actions(given: Any, folder: Path) -> Any:
    if _is_path(given):
        path = _find(folder, given)
        with path.open("rb") as file:
            is_array = file.read(6) == b"\x93NUMPY"
        given = _read_array(path) if is_array else _read_text(path)
    if isinstance(given, str):
        given = load_json(given) if _is_json(given) else list(_read_table(given))
    if isinstance(given, dict):  # A job's artifact has `data`, and so has vLLM-Omni's answer.
        given = next((given[key] for key in ("data", "action", "actions") if key in given), given)
    rows = _plain(given)
    match rows:
        case [[[*_], *_] as only]:  # This is a batch of one.
            return only
        case [[*_], *_]:
            return rows
    raise InvalidRequest(f"{brief(rows)} is not a list of rows, such as [[0.1, 0.2], [0.3, 0.4]]")


def _read_stats(given: Any, folder: Path) -> Any:
    """Finds `q01` and `q99` in NVIDIA's files, LeRobot's and OpenPI's. `FILE#KEY` picks a set."""
    key = ""
    if _is_path(given):
        written = os.fspath(given)
        if not locate(folder, written):
            written, _, key = written.partition("#")
        dataset = f"{written}/meta/stats.json"
        given = _read_text(_find(folder, dataset if locate(folder, dataset) else written))
    sets = dict(_quantile_sets(load_json(given) if isinstance(given, str) else given))
    if not sets:
        raise InvalidRequest("has no q01 and q99, the 1st and 99th percentile of each column")
    # A key may be any part of a set's path. Of the sets that it leaves, those of actions count.
    named = [path for path in sets if f".{key.replace('/', '.')}." in f".{path}." or not key]
    of_actions = [path for path in named if path.rpartition(".")[2] in _NAMES_OF_ACTIONS]
    chosen = [key] if key in named else of_actions or (named if key else [])
    if len(chosen) != 1:
        choices = chosen or [*sets]
        raise InvalidRequest(
            f"has statistics for {', '.join(choices)}; choose one, as in FILE#{choices[-1]}"
        )
    found = sets[chosen[0]]
    return {name: _plain(found[name]) for name in ("q01", "q99", "min", "max") if name in found}


def _quantile_sets(value: object, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object that has both percentiles, under its path, such as `bridge.action`."""
    if isinstance(value, dict):
        if "q01" in value and "q99" in value:
            yield path, value
        for key, inner in value.items():
            yield from _quantile_sets(inner, f"{path}.{key}" if path else key)


def _is_none(value: object) -> bool:
    """As `action_stats`, the word "none" lets actions reach the model as they are."""
    return isinstance(value, str) and value == "none"


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("[", "{"))


def _is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and not _is_json(value))


def _find(folder: Path, written: str | os.PathLike[str]) -> Path:
    text = os.fspath(written)
    if "://" in text:
        raise InvalidRequest("is not a path; name a file on disk")
    path = locate(folder, text)
    if path is None or not path.is_file():
        raise InvalidRequest(f"there is no such file in {folder.resolve()}")
    require_content(path)
    return path


def _plain(value: Any) -> Any:
    """Lists in place of tuples, NumPy's arrays and torch's tensors."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _read_text(path: Path) -> str:
    with path.open("rb") as raw:
        if raw.read(4).startswith((b"PK\x03\x04", b"PAR1", b"\x80", b"\xd0\xcf", b"\x1f\x8b")):
            raise InvalidRequest("is a binary or packed file; save it as JSON, CSV or .npy")
    return read_text(path, _MAX_FILE_BYTES)


def _read_array(path: Path) -> Any:
    require("npy", "Reading a .npy file")
    import numpy as np

    try:
        # Mapping the file reads only its header, and never unpickles.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError, SyntaxError, tokenize.TokenError) as error:
        raise InvalidRequest(f"is cut short, or is an array of Python objects ({error})") from None
    if array.dtype.kind not in "fiu":
        raise InvalidRequest(f"holds {array.dtype}, not plain numbers")
    if max(array.size, *array.shape, 0) > MAX_VALUES:
        raise InvalidRequest(f"has shape {array.shape}; the limit is {MAX_VALUES:,} values")
    return array.astype(float)


def _read_table(text: str) -> Iterator[list[float]]:
    """Rows of numbers. Above them there may be a title and the columns' names."""
    rows = _split(text)
    first_column, is_named = 0, False
    while rows and _is_names(rows[0][1]):
        first_column = 1 if rows[0][1][0] in ("", "Unnamed: 0") else 0  # That is pandas's index.
        rows, is_named = rows[1:], True
    if rows and not is_named and _is_numbered(rows[0][1]):
        if rows[0][1][0] == "":
            first_column, rows = 1, rows[1:]
        else:
            _require_header(rows)
            rows = rows[1:]
    if is_named and not rows:
        raise InvalidRequest("line 1: neither this line nor any other is a row of numbers")
    for line, cells in rows:
        numbers = []
        for cell in cells[first_column:]:
            if (number := _number(cell)) is None:
                raise InvalidRequest(f"line {line}: {brief(cell)} is not a finite number")
            numbers.append(number)
        yield numbers


def _split(text: str) -> list[tuple[int, list[str]]]:
    """The number and the cells of each line that has any. A list in a cell counts as its items."""
    lines = [line for line in text.splitlines() if line.strip(' \t,;|"')]
    sample = "".join(line for line in lines[-3:] if not line.startswith("# "))
    sample = re.sub(r'"\[.*?\]"|,?\[[^],;]*\]', ",", sample)
    separator = next((character for character in "\t;|," if character in sample), " ")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [item for cell in row for item in _items(cell.strip())]
            while cells and not cells[-1]:
                cells.pop()
            if cells and cells[0].partition(" ")[0] != "#":
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise InvalidRequest(f"line {reader.line_num}: {error}") from None
    return rows


def _items(cell: str) -> list[str]:
    """pandas saves a list as `[1, 2]`, and an array as `[1 2]`."""
    if cell.startswith("[") and cell.endswith("]"):
        return cell[1:-1].replace(",", " ").split()
    return [cell]


def _is_names(cells: list[str]) -> bool:
    named = [cell for cell in cells if cell]
    return all(_number(cell) is None and not _MISSING_VALUE.fullmatch(cell) for cell in named)


def _is_numbered(cells: list[str]) -> bool:
    """pandas names a table's columns 0, 1, 2 and so on."""
    named = [cell for cell in cells if cell]
    return len(cells) > 1 and named == [str(number) for number in range(len(named))]


def _require_header(rows: list[tuple[int, list[str]]]) -> None:
    """Refuse a first row of 0, 1, 2 unless it is pandas's header, and cannot be an action.

    pandas writes each value of a column of floats with a point, so an action would read 0.0, 1.0.
    """
    cells = rows[0][1]
    if len(cells) > 2 and all(
        not cell.lstrip("-").isdigit() for _, row in rows[1:] for cell in row
    ):
        return
    written = ",".join(cells)
    raise InvalidRequest(
        f"its first row, {written}, may be a header or an action; remove it, or write it as "
        + ",".join(f"{cell}.0" for cell in cells)
    )


def _number(cell: str) -> float | None:
    """No action reaches the thousands, so a comma inside a cell is a decimal comma."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
