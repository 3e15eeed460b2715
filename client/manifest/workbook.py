"""Reads Excel workbooks. Each cell becomes the text that a CSV of the sheet would hold."""

import itertools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from pathlib import Path

import python_calamine as calamine

from ...spec.batch import Reading
from ...spec.jsontext import brief
from .records import Record, Unreadable, Warn
from .tables import HEADER_WITHIN, Header, Line, find_header, no_header, records

MAX_UNPACKED_BYTES = 256 << 20

# A script may write a formula without its result, which would then read as an empty cell.
_UNCALCULATED = re.compile(rb'<c r="(\w+)"(?: s="\d+"| t="n")*><f>[^<]*</f>(<v ?/>|<v></v>)?</c>')
_READ_ERRORS = calamine.CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError


def read_workbook(path: Path, reading: Reading, warn: Warn) -> Iterator[Record]:
    try:
        _check_archive(path)
        with path.open("rb") as file, calamine.load_workbook(file) as book:
            sheet, header = _choose_sheet(book, reading)
            yield from records(_with_merged_cells(sheet, header), header, "row", warn)
    except _READ_ERRORS as error:
        raise Unreadable(f"is not a valid .xlsx workbook ({error}); save it as CSV") from None


def _check_archive(path: Path) -> None:
    """Refuse a workbook that is too large, or that has a formula without its result."""
    with zipfile.ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if not re.search("media|pivot", part.filename)]
        if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
            raise Unreadable(
                f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB, which is the limit for a "
                "workbook; save the rows as CSV"
            )
        for part in parts:
            if formula := _UNCALCULATED.search(archive.read(part)):
                raise Unreadable(
                    f"the formula in {formula[1].decode()} has no result; open the workbook in a "
                    "spreadsheet and save it"
                )


def _choose_sheet(
    book: calamine.CalamineWorkbook, reading: Reading
) -> tuple[calamine.CalamineSheet, Header]:
    """Return the sheet that `--sheet` names, or else the one visible sheet that has prompts."""
    visible = calamine.SheetVisibleEnum.Visible
    names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
    if reading.sheet is not None:
        if reading.sheet not in book.sheet_names:
            only = brief(book.sheet_names, 200)
            raise Unreadable(f"has no sheet {brief(reading.sheet)}, only {only}")
        names = [reading.sheet]
    found = []
    for name in names:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        if header := find_header(itertools.islice(_lines(sheet), HEADER_WITHIN), reading):
            found.append((sheet, header))
    if not found:
        raise no_header(reading)
    found = [(sheet, header) for sheet, header in found if header.has_prompt] or found
    if len(found) > 1:
        titles = brief([sheet.name for sheet, _ in found], 200)
        raise Unreadable(f"has prompts in the sheets {titles}; choose one with --sheet")
    return found[0]


def _lines(sheet: calamine.CalamineSheet) -> Iterator[Line]:
    if sheet.start is None:
        return
    margin = [""] * sheet.start[1]  # The library leaves out the empty columns on the left.
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    for number, cells in enumerate(rows, 1):
        yield Line(number, margin + [_text(cell) for cell in cells])


def _with_merged_cells(sheet: calamine.CalamineSheet, header: Header) -> Iterator[Line]:
    """Yield the rows, and repeat a merged cell in each, since only the first stores it."""
    # By its first row, this has the column and the last row of each merged range.
    ranges: dict[int, dict[int, int]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if top >= header.number and left < len(header.names):
            ranges.setdefault(top + 1, {})[left] = bottom + 1
    texts: dict[int, str] = {}
    last_rows: dict[int, int] = {}
    for line in _lines(sheet):
        if any(line.cells):
            for column, last_row in ranges.get(line.number, {}).items():
                texts[column] = line.cells[column]
                last_rows[column] = last_row
            for column, text in texts.items():
                if line.number <= last_rows[column]:
                    line.cells[column] = text
        yield line


def _text(value: object) -> str:
    match value:
        case calamine.CellError():
            return value.value
        case bool():
            return str(value).upper()
        case float() | int() if abs(value) >= 1e15:  # Excel has kept only 15 of its digits.
            return f"{value:.14E}"
        case float():
            return f"{value:.15g}"
        case datetime() if value.time() == time():
            return value.date().isoformat()
        case _:
            return str(value).replace("\r\n", "\n").strip()
