"""Excel workbooks. Each cell becomes the text that a CSV of the sheet would hold."""

import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import datetime, time
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils import get_column_letter, range_boundaries

from ...spec.jsontext import brief
from .records import Record, Unreadable, Warn
from .tables import HEADER_WITHIN, NO_HEADER, Header, Line, find_header, records

_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# How a damaged file shows, from the archive down to the XML.
_DAMAGE = (zipfile.BadZipFile, KeyError, IndexError, SyntaxError, TypeError, ValueError, EOFError)


def read_workbook(path: Path, sheet_name: str | None, warn: Warn) -> Iterator[Record]:
    try:
        with ExitStack() as stack:
            book = _open(stack, path, results=True)
            sheet, header = _choose(book, sheet_name)
            # A formula that was never calculated looks like an empty cell until it is asked for.
            markup = _scan(path, sheet)
            formulas = _open(stack, path, results=False)[sheet.title] if markup[0] else None
            table = _fill_merged(_lines(sheet, formulas), markup[1], header)
            yield from records(table, header, "row", warn)
    except _DAMAGE as error:
        raise Unreadable(f"is not a sound .xlsx workbook ({error}); save it again") from None


def _open(stack: ExitStack, path: Path, results: bool) -> Any:
    file = stack.enter_context(path.open("rb"))
    with warnings.catch_warnings(action="ignore"):  # About styles and extensions.
        book = openpyxl.load_workbook(file, read_only=True, data_only=results, keep_links=False)
    return stack.enter_context(closing(book))


def _choose(book: Any, name: str | None) -> tuple[Any, Header]:
    if name is not None and name not in book.sheetnames:
        raise Unreadable(f"has no sheet {brief(name)}, only {brief(book.sheetnames, 200)}")
    found = [
        (sheet, header)
        for sheet in book.worksheets
        if (sheet.sheet_state == "visible" if name is None else sheet.title == name)
        and (header := find_header(itertools.islice(_lines(sheet), HEADER_WITHIN)))
    ]
    if len(found) > 1:
        titles = brief([sheet.title for sheet, _ in found], 200)
        raise Unreadable(f"has prompts in the sheets {titles}; choose one with --sheet")
    if not found:
        raise Unreadable(NO_HEADER)
    return found[0]


def _scan(path: Path, sheet: Any) -> tuple[bool, set[str]]:
    """Whether a sheet has formulas, and its merged ranges. A streaming openpyxl tells neither."""
    has_formulas, merged, text = False, set(), b""
    with zipfile.ZipFile(path) as archive, archive.open(sheet._worksheet_path) as xml:
        while block := xml.read(1 << 20):
            text = text[-64:] + block
            has_formulas = has_formulas or b"f>" in text
            merged |= {match.decode() for match in _MERGED.findall(text)}
    return has_formulas, merged


def _lines(sheet: Any, formulas: Any = None) -> Iterator[Line]:
    sources = itertools.repeat(()) if formulas is None else _rows(formulas)
    for number, (cells, source) in enumerate(zip(_rows(sheet), sources, strict=False), 1):
        line = Line(number, [_text(cell.value) for cell in cells])
        for column, (cell, written) in enumerate(zip(cells, source, strict=False), 1):
            if written.data_type == "f" and cell.value is None and cell.data_type != "str":
                line.problem = (
                    f"the formula in {get_column_letter(column)}{number} has no result; open the "
                    "workbook in a spreadsheet and save it"
                )
        yield line


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some programs state them wrongly, which would cut rows off.
    rows: Iterator[Any] = sheet.iter_rows()
    return rows


def _fill_merged(table: Iterator[Line], merged: set[str], header: Header) -> Iterator[Line]:
    """A cell merged down several rows stands for each, but is stored in the first alone."""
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
