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
from typing import Any, NamedTuple

from ...spec.actions import MAX_VALUES
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import fields_with
from ...spec.traits import Trait
from ..installation import require
from .files import locate
from .text import read_text, require_content

_FROM_FILE = fields_with(Trait.READ_FROM_FILE)
_MAX_FILE_BYTES = 16 << 20
_NAMES_OF_ACTIONS = ("action", "actions", "action_stats")
_MISSING_VALUE = re.compile(r"nan|-?inf|#?n/a|#.+[!?]", re.I)


class _TableLine(NamedTuple):
    number: int
    cells: list[str]


def with_action_files(fields: dict[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """Return the fields with `action` and `action_stats` read. Their paths start at `folder`."""
    found = {}
    readers = {"action": _read_actions, "action_stats": _read_stats}
    for name in _FROM_FILE:
        read, given = readers[name], fields.get(name)
        if given is None or (name == "action_stats" and _is_the_word_none(given)):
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
    """Whether a cell holds actions or their file, and not a label such as "pick up"."""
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
        keys = [key for key in ("data", "action", "actions") if key in given]
        if keys:
            given = given[keys[0]]
    rows = _as_lists(given)
    match rows:
        case [[[*_], *_] as only]:  # The rows have a leading batch axis of length one.
            return only
        case [[*_], *_]:
            return rows
    raise InvalidRequest(f"{brief(rows)} is not a list of rows, such as [[0.1, 0.2], [0.3, 0.4]]")


def _read_stats(given: Any, folder: Path) -> Any:
    """Find `q01` and `q99` in NVIDIA's files, LeRobot's or OpenPI's. `FILE#KEY` picks a set."""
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
    found = sets[_choose_set(list(sets), key)]
    return {name: _as_lists(found[name]) for name in ("q01", "q99", "min", "max") if name in found}


def _choose_set(paths: list[str], key: str) -> str:
    """Return the one path that `key` names, in whole or in part. Those of actions are preferred."""
    matching = paths
    if key:
        matching = [path for path in paths if f".{key.replace('/', '.')}." in f".{path}."]
    if key in matching:
        return key
    chosen = [path for path in matching if path.rpartition(".")[2] in _NAMES_OF_ACTIONS]
    if key and not chosen:
        chosen = matching
    if len(chosen) != 1:
        choices = chosen or paths
        raise InvalidRequest(
            f"has statistics for {', '.join(choices)}; choose one, as in FILE#{choices[-1]}"
        )
    return chosen[0]


def _quantile_sets(value: object, path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each object that has both percentiles, with its path, such as `bridge.action`."""
    if isinstance(value, dict):
        if "q01" in value and "q99" in value:
            yield path, value
        for key, inner in value.items():
            yield from _quantile_sets(inner, f"{path}.{key}" if path else key)


def _is_the_word_none(value: object) -> bool:
    """Whether `action_stats` asks that actions reach the model as they are."""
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


def _as_lists(value: Any) -> Any:
    """Return the value with lists in place of tuples, NumPy's arrays and torch's tensors."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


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
    """Yield a table's rows of numbers. Above them there may be a title and the columns' names."""
    rows = _split_lines(text)
    first_column, is_named = 0, False
    while rows and _is_names(rows[0].cells):
        first_column = 1 if rows[0].cells[0] in ("", "Unnamed: 0") else 0  # That is pandas's index.
        rows, is_named = rows[1:], True
    if rows and not is_named and _is_numbered(rows[0].cells):
        if rows[0].cells[0] == "":
            first_column = 1
        else:
            _require_header(rows)
        rows = rows[1:]
    if is_named and not rows:
        raise InvalidRequest("line 1: neither this line nor any other is a row of numbers")
    for line, cells in rows:
        numbers = []
        for cell in cells[first_column:]:
            number = _number(cell)
            if number is None:
                raise InvalidRequest(f"line {line}: {brief(cell)} is not a finite number")
            numbers.append(number)
        yield numbers


def _split_lines(text: str) -> list[_TableLine]:
    """Return the lines that have any cells. A list in a cell counts as its items."""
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
                rows.append(_TableLine(reader.line_num, cells))
    except csv.Error as error:
        raise InvalidRequest(f"line {reader.line_num}: {error}") from None
    return rows


def _items(cell: str) -> list[str]:
    """Split a cell that holds a list, which pandas saves as `[1, 2]`, or an array, as `[1 2]`."""
    if cell.startswith("[") and cell.endswith("]"):
        return cell[1:-1].replace(",", " ").split()
    return [cell]


def _is_names(cells: list[str]) -> bool:
    named = [cell for cell in cells if cell]
    return all(_number(cell) is None and not _MISSING_VALUE.fullmatch(cell) for cell in named)


def _is_numbered(cells: list[str]) -> bool:
    """Whether the cells are pandas's default names for columns: 0, 1, 2 and so on."""
    named = [cell for cell in cells if cell]
    return len(cells) > 1 and named == [str(number) for number in range(len(named))]


def _require_header(rows: list[_TableLine]) -> None:
    """Refuse a first row of 0, 1, 2 unless it is pandas's header, and cannot be an action.

    pandas writes each value of a column of floats with a point, so an action would read 0.0, 1.0.
    """
    cells = rows[0].cells
    has_integers = any(cell.lstrip("-").isdigit() for row in rows[1:] for cell in row.cells)
    if len(cells) > 2 and not has_integers:
        return
    written = ",".join(cells)
    raise InvalidRequest(
        f"its first row, {written}, may be a header or an action; remove it, or write it as "
        + ",".join(f"{cell}.0" for cell in cells)
    )


def _number(cell: str) -> float | None:
    """Parse a finite number. No action reaches the thousands, so a comma is a decimal comma."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
