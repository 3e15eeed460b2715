"""Opens a text file in whichever encoding it was saved."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from .records import MAX_RECORD_CHARACTERS, Unreadable, Warn

_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),  # First, since it starts like the mark of UTF-16.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_WESTERN = "cp1252"
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)] + ["gb18030", "big5"]
# Another script that is read as cp1252 turns into runs of accents, or into symbols inside words.
_NOT_WESTERN = re.compile(r"[^\0-\x7f]{4}|[^\W\d][¡-¬¯-³µ¹-¿]+[^\W\d]")
_CONFIDENT = 0.15
_SAMPLE_BYTES = 1 << 16


@contextmanager
def open_text(path: Path, encoding: str | None, warn: Warn) -> Iterator[TextIO]:
    """Yields the open file, in which every kind of line end reads as a line feed."""
    encoding = _marked(path) or encoding or _detect(path, warn)
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise Unreadable(f"is not {encoding} throughout; save it as UTF-8") from None


def lines(file: TextIO) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS):
        number += 1
        if len(line) == MAX_RECORD_CHARACTERS:
            raise Unreadable(f"line {number}: is over {MAX_RECORD_CHARACTERS:,} characters long")
        yield line.removeprefix("\ufeff")  # Concatenated files keep their byte order marks.


def _marked(path: Path) -> str | None:
    with path.open("rb") as file:
        head = file.read(4)
    return next((name for mark, name in _MARKS if head.startswith(mark)), None)


def _detect(path: Path, warn: Warn) -> str:
    with path.open("rb") as file:
        head = file.read(1024)
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20:  # In UTF-16, each ASCII character has a zero byte.
        return "utf-16-be" if even > odd else "utf-16-le"
    with suppress(UnicodeDecodeError), path.open(encoding="utf-8", newline="") as text:
        while text.read(1 << 20):
            pass
        return "utf-8"
    return _code_page(path, warn)


def _code_page(path: Path, warn: Warn) -> str:
    """A code page can only be guessed, so the guess is shown, and a weak one is refused."""
    import chardet

    number, sample = _foreign_lines(path)
    guess = chardet.detect(sample, include_encodings=_CODE_PAGES, prefer_superset=True)
    name = guess["encoding"] or _WESTERN
    if guess["confidence"] < _CONFIDENT:
        western = sample.decode(_WESTERN, errors="replace")
        if "\ufffd" in western or _NOT_WESTERN.search(western):
            raise Unreadable(
                f"line {number}: is not UTF-8, and its code page is unclear. As {name} it reads "
                f"{_excerpt(sample, name)}; save the file as UTF-8, or pass --encoding"
            )
        name = _WESTERN
    warn(
        f"not UTF-8, so it is read as {name}, in which line {number} says "
        f"{_excerpt(sample, name)}; if that is wrong, pass --encoding"
    )
    return name


def _foreign_lines(path: Path) -> tuple[int, bytes]:
    """The number of the first line that is not UTF-8, and a sample of such lines."""
    first, sample, sound, broken = 0, bytearray(), 0, 0
    with path.open(encoding="latin-1") as file:
        number = 1
        while piece := file.readline(_SAMPLE_BYTES):
            if not piece.isascii():
                data = piece.encode("latin-1")
                if data.decode(errors="ignore").encode() == data:
                    sound += 1
                else:
                    first, broken = first or number, broken + 1
                    sample += data[: max(_SAMPLE_BYTES - len(sample), 0)]
            number += piece.endswith("\n")
    # A line in a code page is valid UTF-8 only by rare chance.
    if sound * 100 > broken:
        raise Unreadable(f"line {first}: is not UTF-8, though other lines are; type it again")
    return first, bytes(sample)


def _excerpt(sample: bytes, encoding: str) -> str:
    line = sample.decode(encoding, errors="replace").partition("\n")[0]
    start = next((index for index, char in enumerate(line) if not char.isascii()), 0)
    return f'"{line[max(start - 20, 0) : start + 20].strip()}"'
