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
from .encoding import open_text

_MAX_FILE_BYTES = 16 << 20
_MISSING_VALUE = re.compile(r"nan|-?inf|#?n/a|#.+[!?]", re.I)


def with_action_files(fields: dict[str, Any], folder: Path = Path()) -> dict[str, Any]:
    """The fields, with `action` and `action_stats` as JSON values. Paths start at `folder`."""
    found = {}
    for name, read in ("action", _read_actions), ("action_stats", _read_stats):
        if (given := fields.get(name)) is None:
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
        written, _, key = os.fspath(given).partition("#")
        if os.path.exists(folder / given):  # noqa: PTH110 (never raises)
            written, key = given, ""
        dataset = folder / written / "meta" / "stats.json"
        given = _read_text(dataset if os.path.exists(dataset) else _find(folder, written))  # noqa: PTH110
    sets = dict(_quantile_sets(load_json(given) if isinstance(given, str) else given))
    wanted = [key] if key else ["", "action", "actions", "action_stats"]
    if chosen := next((sets[name] for name in wanted if name in sets), None):
        return {name: _plain(chosen[name]) for name in ("q01", "q99")}
    if not sets:
        raise InvalidRequest("has no q01 and q99, the 1st and 99th percentile of each column")
    raise InvalidRequest(
        f"has statistics for {', '.join(sets)}; choose one, as in FILE#{[*sets][-1]}"
    )


def _quantile_sets(value: object, name: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict):
        if "q01" in value and "q99" in value:
            yield name, value
        for key, inner in value.items():
            yield from _quantile_sets(inner, key)


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("[", "{"))


def _is_path(value: object) -> bool:
    return isinstance(value, os.PathLike) or (isinstance(value, str) and not _is_json(value))


def _find(folder: Path, written: str | os.PathLike[str]) -> Path:
    text = os.fspath(written)
    if "://" in text:
        raise InvalidRequest("is not a path; name a file on disk")
    for spelling in (text, text.strip().replace("\\", "/")):
        if os.path.isfile(path := folder / spelling):  # noqa: PTH113 (never raises)
            return path
    raise InvalidRequest(f"there is no such file in {folder.resolve()}")


def _plain(value: Any) -> Any:
    """Lists in place of tuples, NumPy's arrays and torch's tensors."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _read_text(path: Path) -> str:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise InvalidRequest(f"is over the limit of {_MAX_FILE_BYTES >> 20} MiB")
    with path.open("rb") as raw:
        if raw.read(4).startswith((b"PK\x03\x04", b"PAR1", b"\x80", b"\xd0\xcf", b"\x1f\x8b")):
            raise InvalidRequest("is a binary or packed file; save it as JSON, CSV or .npy")
    with open_text(path, None, lambda warning: None) as file:
        return file.read()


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
    lines = [line for line in text.splitlines() if line.strip(' \t,;|"')]
    sample = "".join(line for line in lines[-3:] if not line.startswith("# "))
    separator = next((each for each in "\t;|," if each in sample), " ")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    first_column, started = 0, False
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if not cells or cells[0].partition(" ")[0] == "#":
                continue
            if not started and _is_header(cells):
                first_column = int(cells[0] in ("", "Unnamed: 0"))  # That is pandas's index.
                continue
            started, numbers = True, [_number(cell) for cell in cells[first_column:]]
            if None in numbers:
                cell = cells[first_column + numbers.index(None)]
                raise InvalidRequest(
                    f"line {reader.line_num}: {brief(cell)} is not a finite number"
                )
            yield [number for number in numbers if number is not None]
    except csv.Error as error:
        raise InvalidRequest(f"line {reader.line_num}: {error}") from None


def _is_header(cells: list[str]) -> bool:
    """pandas names a table's columns 0, 1, 2 and so on."""
    if cells == ["0", "1"]:
        raise InvalidRequest(
            "its first row, 0,1, may be a header or an action; remove it, or write it as 0.0,1.0"
        )
    named = [cell for cell in cells if cell]
    if len(cells) > 1 and named == [str(number) for number in range(len(named))]:
        return True
    return all(_number(cell) is None and not _MISSING_VALUE.fullmatch(cell) for cell in named)


def _number(cell: str) -> float | None:
    """No action reaches the thousands, so a comma inside a cell is a decimal comma."""
    text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace(",", ".")
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
