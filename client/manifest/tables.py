"""Finds the header of a table, and reads CSV and TSV."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from ...spec.batch import Reading
from ...spec.jsontext import brief
from .names import CONTROLS, FIELDS, KINDS, letters, spelling
from .records import MAX_RECORD_CHARACTERS, Record, Unreadable, Warn
from .text import lines

HEADER_WITHIN = 50
_IDS_AND_INPUTS = {"id", "input", "vision_path", "video_path", "multiview", *KINDS, *CONTROLS}
# This separator never occurs. It suits a table of one column, whose commas may be unquoted.
_NO_SEPARATOR = "\x1f"


@dataclass(slots=True)
class Line:
    """A row of a file or a sheet, split into cells."""

    number: int
    cells: list[str]
    problem: str | None = None


@dataclass(frozen=True)
class Header:
    number: int
    names: list[str]
    """The columns' names in lower case, with underscores for spaces. Empty if one has no name."""
    has_prompt: bool
    known: int
    """How many of the names are request fields."""

    @property
    def rank(self) -> tuple[bool, int, int]:
        """A key by which the likeliest header is the greatest."""
        return self.has_prompt, self.known, len(self.names)


class TableDialect(NamedTuple):
    separator: str
    header: Header


class NoHeader(Unreadable):
    """The file has no row that names the column which every row needs."""


def no_header(reading: Reading) -> NoHeader:
    place = f"in its first {HEADER_WITHIN} rows"
    if reading.prompt_column:
        return NoHeader(f"has no column named {brief(reading.prompt_column)} {place}")
    return NoHeader(
        f'has no column named "prompt" or "prompt_path" {place}; name another with '
        "--prompt-column, add a header, or save the prompts as .txt, one a line"
    )


def find_header(head: Iterable[Line], reading: Reading) -> Header | None:
    """Find the row that names a prompt column, and of several the one with the most fields.

    A table whose prompt is a flag has none, so a row that names an id or an input will do too.
    """
    headers = []
    for line in head:
        names = [spelling(cell) for cell in line.cells if len(cell) < 100]
        if reading.prompt_column:
            has_prompt = is_header = letters(reading.prompt_column) in map(letters, line.cells)
        else:
            has_prompt = "prompt" in names or "prompt_path" in names
            is_header = has_prompt or not _IDS_AND_INPUTS.isdisjoint(names)
        if is_header:
            known = len([name for name in names if name in FIELDS or name in _IDS_AND_INPUTS])
            columns = [_column_name(cell) for cell in line.cells]
            headers.append(Header(line.number, columns, has_prompt, known))
    return max(headers, key=lambda header: header.rank, default=None)


def records(table: Iterable[Line], header: Header, unit: str, warn: Warn) -> Iterator[Record]:
    """Yield the rows below the header, without their empty cells."""
    for name, times in Counter(header.names).items():
        if name and times > 1:
            raise Unreadable(f"{unit} {header.number}: two columns are named {brief(name)}")
    for line in table:
        place = f"{unit} {line.number}"
        if line.number <= header.number:
            if line.number < header.number and (line.problem or any(line.cells)):
                warn(f"what stands above the header, {unit} {header.number}, is left out")
        elif line.problem:
            yield Record(place, problem=line.problem)
        elif any(line.cells):
            yield Record(place, _cells_by_name(line, header, place), untyped=True)


def _cells_by_name(line: Line, header: Header, place: str) -> dict[str, str]:
    cells: dict[str, str] = {}
    for number, (name, cell) in enumerate(itertools.zip_longest(header.names, line.cells), 1):
        if name and (cell or spelling(name) == "prompt"):
            cells[name] = cell or ""
        elif cell and not (cell.isdigit() and not any(header.names[:number])):
            # Only pandas's index, which is numbers on the far left, may go without a name.
            raise Unreadable(
                f"{place}: column {number} has {brief(cell)}, and no name; give it one in the "
                "header, or delete it"
            )
    return cells


def find_dialect(file: TextIO, reading: Reading) -> TableDialect | None:
    """Find the separator under which the file has its best header, and that header."""
    found = []
    for separator in (_NO_SEPARATOR, ",", ";", "\t", "|"):
        head = itertools.islice(_split(file, separator), HEADER_WITHIN)
        if header := find_header(head, reading):
            found.append(TableDialect(separator, header))
    return max(found, key=lambda dialect: dialect.header.rank, default=None)


def read_delimited(file: TextIO, separator: str, header: Header, warn: Warn) -> Iterator[Record]:
    """Read CSV or TSV. A row with more or fewer cells than the header is bad.

    Its cells may have shifted. With tabs it may have fewer, since editors strip the tabs from the
    end of a line.
    """
    quoted = separator != "\t" or _has_quoting(file, header, warn)
    named = max(index for index, name in enumerate(header.names, 1) if name)
    widths = set(range(named, len(header.names) + 1))
    head = itertools.islice(_split(file, separator, quoted), 2 * HEADER_WITHIN)
    sampled = {len(line.cells) for line in head if line.number > header.number and any(line.cells)}
    if len(sampled) == 1 and min(sampled) > named:  # Every row ends in a separator.
        widths |= sampled
    has_warned = False

    def checked(line: Line) -> Line:
        nonlocal has_warned
        if separator == "\t" and any(line.cells) and len(line.cells) < named:
            if line.number > header.number and not has_warned:
                has_warned = True
                warn(f"line {line.number} is the first that lacks its last cells; they are empty")
        elif any(line.cells) and (len(line.cells) not in widths or any(line.cells[named:])):
            line.problem = (
                f"has {len(line.cells)} cell(s) where the header has {named}; put quotes around "
                f"a text that holds a line break or {brief(separator)}"
            )
        return line

    return records(map(checked, _split(file, separator, quoted)), header, "line", warn)


def _has_quoting(file: TextIO, header: Header, warn: Warn) -> bool:
    """Whether a tab-separated file quotes its cells as spreadsheets do. Most scripts do not."""
    tabs_in_a_row = len(header.names) - 1
    stray_quote_line = None
    for line in _split(file, "\t"):
        multiline = [cell for cell in line.cells if "\n" in cell]
        # Only quotes can put a line break into a cell, but two stray ones swallow whole rows.
        if any(tabs_in_a_row == 0 or cell.count("\t") < tabs_in_a_row for cell in multiline):
            return True
        if stray_quote_line is None and (multiline or line.problem):
            stray_quote_line = line.number
    if stray_quote_line is None:
        return True
    warn(
        f"quotes are read as part of the text, since that on line {stray_quote_line} encloses no "
        "cell"
    )
    return False


def _split(file: TextIO, separator: str, quoted: bool = True) -> Iterator[Line]:
    file.seek(0)
    if not quoted:
        for number, text in enumerate(lines(file), 1):
            yield Line(number, [cell.strip() for cell in text.split(separator)])
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    source = map(_without_space_after_quote, lines(file))
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            yield Line(number, [cell.strip() for cell in next(reader)])
        except StopIteration:
            return
        except csv.Error:
            taken = ""
            if reader.line_num > number:
                taken = f", taking in all up to line {reader.line_num}"
            remedy = 'quote the whole cell, and write a quote inside it as ""'
            yield Line(number, [], f"a quote opens a cell but does not end it{taken}; {remedy}")


def _without_space_after_quote(line: str) -> str:
    text = line.rstrip(" \n")
    return text + "\n" if text.endswith('"') and not text.endswith('""') else line


def _column_name(cell: str) -> str:
    name = re.sub(r"\s+", "_", unicodedata.normalize("NFKC", cell).strip().lower())
    return "" if re.fullmatch(r"unnamed:_\d+", name) else name  # That is pandas's index column.
