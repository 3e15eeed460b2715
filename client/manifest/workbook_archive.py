"""The zip archive of a workbook, which refuses a part that is too large before openpyxl parses it.

A few kilobytes of zip can unpack to gigabytes of XML, and openpyxl has no limits of its own.
"""

import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from .records import Unreadable

MAX_UNPACKED_BYTES = 512 << 20
# An item is a row, or one of the texts that cells share. openpyxl builds a whole XML tree of each
# item, and of all that is not in an item.
MAX_ITEM_BYTES = 4 << 20
MAX_OTHER_BYTES = 32 << 20
# Parsing takes time for each XML tag. Real sheets pack one or two tags into a byte.
FREE_TAGS = 1_000_000
MAX_TAGS_PER_PACKED_BYTE = 20

_BLOCK_BYTES = 1 << 18
_OVERLAP_BYTES = 64
_ITEM_START = re.compile(rb"<(?:\w+:)?(?:row|si)[\s/>]")
_END_OF_ROWS = re.compile(rb"</(?:\w+:)?sheetData>")
_MERGED = re.compile(rb"""mergeCell ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


@dataclass
class Part:
    """What a scan finds in a sheet that openpyxl does not tell when it streams."""

    has_formulas: bool = False
    merged_ranges: set[str] = field(default_factory=set)


class Archive(zipfile.ZipFile):
    """Only the parts that are opened count, so pictures and pivot caches may have any size."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.parts: dict[str, Part] = {}
        self._unpacked = 0

    def open(self, name: str | zipfile.ZipInfo, *args: Any, **options: Any) -> IO[bytes]:
        info = self.getinfo(name) if isinstance(name, str) else name
        if info.filename not in self.parts:
            self._unpacked += info.file_size
            if self._unpacked > MAX_UNPACKED_BYTES:
                raise past_limit(f"unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB")
            # The other methods unpack a block whole, however large it turns out to be.
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise zipfile.BadZipFile("it is packed by a method that spreadsheets do not use")
            with super().open(info) as xml:
                self.parts[info.filename] = _scan(info, xml)
        return super().open(info, *args, **options)


def past_limit(problem: str) -> Unreadable:
    return Unreadable(f"{problem}, which is the limit for a workbook; save the rows as CSV")


def _scan(info: zipfile.ZipInfo, xml: IO[bytes]) -> Part:
    part, name, text = Part(), info.filename, b""
    tags, since_item, in_item = 0, 0, False
    while block := xml.read(_BLOCK_BYTES):
        text = text[-_OVERLAP_BYTES:] + block  # A tag may straddle two blocks.
        if b"<!ENTITY" in text:
            raise zipfile.BadZipFile(f"{name} defines XML entities")
        part.has_formulas = part.has_formulas or b"f>" in text
        part.merged_ranges |= {match.decode() for match in _MERGED.findall(text)}

        tags += block.count(b"<")
        if tags > FREE_TAGS + MAX_TAGS_PER_PACKED_BYTE * info.compress_size:
            raise past_limit(f"{name} packs more than {MAX_TAGS_PER_PACKED_BYTE} XML tags a byte")
        started = _ITEM_START.search(text)
        since_item = 0 if started else since_item + len(block)
        in_item = bool(in_item or started) and not _END_OF_ROWS.search(text)
        if in_item and since_item > MAX_ITEM_BYTES:
            raise past_limit(f"{name} has a row or text of more than {MAX_ITEM_BYTES >> 20} MiB")
        if since_item > MAX_OTHER_BYTES:
            raise past_limit(f"{name} has more than {MAX_OTHER_BYTES >> 20} MiB besides its rows")
    return part
