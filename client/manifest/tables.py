"""Finds the header of a table, and reads CSV and TSV."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

from ...spec.batch import Reading
from ...spec.jsontext import brief
from .names import CONTROLS, FIELDS, KINDS, letters, spelling
from .records import MAX_RECORD_CHARACTERS, Record, Unreadable, Warn
from .text import lines

HEADER_WITHIN = 50
_WITHOUT_A_PROMPT = {"id", "input", "vision_path", "video_path", *KINDS, *CONTROLS}
# A separator that never occurs. In a table of one column, commas may be left unquoted.
_NO_SEPARATOR = "\x1f"


@dataclass(slots=True)
class Line:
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
        return self.has_prompt, self.known, len(self.names)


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
    """The row that names a prompt column, and of several the one that names the most fields.

    A table whose prompt is a flag has none, so a row that names an id or an input will do too.
    """
    headers = []
    for line in head:
        names = [spelling(cell) for cell in line.cells if len(cell) < 100]
        if reading.prompt_column:
            has_prompt = is_header = letters(reading.prompt_column) in map(letters, line.cells)
        else:
            has_prompt = "prompt" in names or "prompt_path" in names
            is_header = has_prompt or not _WITHOUT_A_PROMPT.isdisjoint(names)
        if is_header:
            known = len([name for name in names if name in FIELDS or name in _WITHOUT_A_PROMPT])
            headers.append(Header(line.number, [*map(_column_name, line.cells)], has_prompt, known))
    return max(headers, key=lambda header: header.rank, default=None)


def records(table: Iterable[Line], header: Header, unit: str, warn: Warn) -> Iterator[Record]:
    """The rows below the header, without their empty cells."""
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
            yield Record(place, _by_name(line, header, place), untyped=True)


def _by_name(line: Line, header: Header, place: str) -> dict[str, str]:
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


def find_dialect(file: TextIO, reading: Reading) -> tuple[str, Header] | None:
    """The separator under which the file has its best header, and that header."""
    found = []
    for separator in (_NO_SEPARATOR, ",", ";", "\t", "|"):
        if header := find_header(itertools.islice(_split(file, separator), HEADER_WITHIN), reading):
            found.append((separator, header))
    return max(found, key=lambda dialect: dialect[1].rank, default=None)


def read_delimited(file: TextIO, separator: str, header: Header, warn: Warn) -> Iterator[Record]:
    """A row with more or fewer cells than the header is bad, since they may have shifted.

    With tabs it may have fewer, since editors strip the tabs from the end of a line.
    """
    quoted = separator != "\t" or _has_quoting(file, header, warn)
    named = max(index for index, name in enumerate(header.names, 1) if name)
    widths = set(range(named, len(header.names) + 1))
    head = itertools.islice(_split(file, separator, quoted), 2 * HEADER_WITHIN)
    sampled = {len(line.cells) for line in head if line.number > header.number and any(line.cells)}
    if len(sampled) == 1 and min(sampled) > named:  # Every row ends in a separator.
        widths |= sampled
    short: list[int] = []

    def checked(line: Line) -> Line:
        if separator == "\t" and any(line.cells) and len(line.cells) < named:
            if line.number > header.number and not short:
                short.append(line.number)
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
    unquoted = None
    for line in _split(file, "\t"):
        for cell in (cell for cell in line.cells if "\n" in cell):
            if not cell.count("\t") >= len(header.names) - 1 > 0:
                return True  # Only quotes can put a line break into a cell.
            unquoted = unquoted or line.number  # Two stray quotes have swallowed whole rows.
        if line.problem:
            unquoted = unquoted or line.number
    if unquoted:
        warn(f"quotes are read as part of the text, since that on line {unquoted} encloses no cell")
    return not unquoted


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
            taken = (
                f", taking in all up to line {reader.line_num}" if reader.line_num > number else ""
            )
            remedy = 'quote the whole cell, and write a quote inside it as ""'
            yield Line(number, [], f"a quote opens a cell but does not end it{taken}; {remedy}")


def _without_space_after_quote(line: str) -> str:
    text = line.rstrip(" \n")
    return text + "\n" if text.endswith('"') and not text.endswith('""') else line


def _column_name(cell: str) -> str:
    name = re.sub(r"\s+", "_", unicodedata.normalize("NFKC", cell).strip().lower())
    return "" if re.fullmatch(r"unnamed:_\d+", name) else name  # That is pandas's index column.
