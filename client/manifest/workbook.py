"""Reads Excel workbooks. Each cell becomes the text that a CSV of the sheet would hold."""

import itertools
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from datetime import datetime, time
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.worksheet._reader import WorkSheetParser

from ...spec.jsontext import brief
from ...spec.request import MAX_PROMPT_CHARACTERS
from .records import Reading, Record, Unreadable, Warn
from .tables import HEADER_WITHIN, Header, Line, find_header, no_header, records
from .workbook_archive import Archive, past_limit

MAX_ROWS = 1_048_576  # This is Excel's own limit.
MAX_COLUMNS = 1024
MAX_CELL_CHARACTERS = 2 * MAX_PROMPT_CHARACTERS

# The errors that a damaged or encrypted file raises, from the archive down to the XML.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError),
    *(SyntaxError, LookupError, TypeError, ValueError, OverflowError),
)


def read_workbook(path: Path, reading: Reading, warn: Warn) -> Iterator[Record]:
    try:
        with Archive(path) as archive:
            sheet, header = _choose(_load(path, archive), reading)
            part = archive.parts[sheet._worksheet_path]
            table = _fill_merged(_lines(sheet, part.has_formulas), part.merged_ranges, header)
            yield from records(table, header, "row", warn)
    except _DAMAGE as error:
        raise Unreadable(f"is not a valid .xlsx workbook ({error}); save it again") from None


def _load(path: Path, archive: Archive) -> Any:
    """`openpyxl.load_workbook`, but reading through our archive."""
    with (
        path.open("rb") as file,
        warnings.catch_warnings(action="ignore"),
    ):  # They are about styles.
        reader = ExcelReader(file, read_only=True, keep_links=False)
        reader.archive = archive
        try:
            reader.read()
        except OSError as error:  # openpyxl raises this for a zip of something else.
            raise (error if error.errno else ValueError(error)) from None
    return reader.wb


def _choose(book: Any, reading: Reading) -> tuple[Any, Header]:
    name = reading.sheet
    if name is not None and name not in book.sheetnames:
        raise Unreadable(f"has no sheet {brief(name)}, only {brief(book.sheetnames, 200)}")
    found = [
        (sheet, header)
        for sheet in book.worksheets
        if (sheet.sheet_state == "visible" if name is None else sheet.title == name)
        and (header := find_header(_head(sheet), reading))
    ]
    if len(found) > 1:
        titles = brief([sheet.title for sheet, _ in found], 200)
        raise Unreadable(f"has prompts in the sheets {titles}; choose one with --sheet")
    if not found:
        raise no_header(reading)
    return found[0]


def _head(sheet: Any) -> Iterator[Line]:
    lines = itertools.islice(_lines(sheet), HEADER_WITHIN)
    return itertools.takewhile(lambda line: line.number <= HEADER_WITHIN, lines)


def _lines(sheet: Any, has_formulas: bool = False) -> Iterator[Line]:
    # A formula that was never calculated looks like an empty cell among the results.
    written = _rows(sheet, results=False) if has_formulas else itertools.repeat((0, []))
    for (number, cells), (_, sources) in zip(_rows(sheet, results=True), written, strict=False):
        if number > MAX_ROWS:
            raise past_limit(f"row {number:,} lies beyond row {MAX_ROWS:,}")
        line = Line(number, [])
        for cell in cells:
            _add_cell(line, cell["column"], cell["value"])
        for cell, source in zip(cells, sources, strict=False):
            if source["data_type"] == "f" and cell["value"] is None and cell["data_type"] != "str":
                line.problem = (
                    f"the formula in {get_column_letter(cell['column'])}{number} has no result; "
                    "open the workbook in a spreadsheet and save it"
                )
        yield line


def _rows(sheet: Any, results: bool) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """Only the rows and cells that the file holds. `iter_rows` would fill in all those between."""
    book = sheet.parent
    with sheet._get_source() as xml:
        parser = WorkSheetParser(
            xml,
            sheet._shared_strings,
            results,
            book.epoch,
            book._date_formats,
            book._timedelta_formats,
        )
        yield from parser.parse()


def _add_cell(line: Line, column: int, value: object) -> None:
    if isinstance(value, str) and len(value) > MAX_CELL_CHARACTERS:
        line.problem = f"a cell has {len(value):,} characters; the limit is {MAX_CELL_CHARACTERS:,}"
    elif not (text := _text(value)):
        return
    elif column > MAX_COLUMNS:
        line.problem = f"has a value in column {column:,}; the limit is {MAX_COLUMNS:,} columns"
    else:
        line.cells += [""] * (column - len(line.cells))
        line.cells[column - 1] = text


def _fill_merged(table: Iterator[Line], merged: set[str], header: Header) -> Iterator[Line]:
    """A cell that is merged down several rows applies to each, but only the first stores it."""
    starting: dict[int, list[tuple[int, int]]] = {}
    for left, top, _, bottom in map(range_boundaries, merged):
        if left and top and bottom and top > header.number:
            starting.setdefault(top, []).append((left - 1, bottom))
    reaching: dict[int, tuple[str, int]] = {}
    for line in table:
        if any(line.cells):
            line.cells += [""] * (len(header.names) - len(line.cells))
            for column, bottom in starting.get(line.number, ()):
                if column < len(line.cells):
                    reaching[column] = line.cells[column], bottom
            for column, (text, bottom) in reaching.items():
                if line.number <= bottom and column < len(line.cells):
                    line.cells[column] = text
        yield line


def _text(value: object) -> str:
    match value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case float() | int() if abs(value) >= 1e15:  # Excel has kept only 15 of its digits.
            return f"{value:.14E}"
        case float():
            return f"{value:.15g}"
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case _:
            return str(value).replace("_x000D_", "\r").replace("\r\n", "\n").strip()
