"""Opens a user's text file in whichever encoding it was saved."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from .records import MAX_RECORD_CHARACTERS, Unreadable

MAX_FILE_BYTES = 4 << 30
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CODE_PAGES = [f"cp{page}" for page in (*range(1250, 1259), 874, 932, 949)] + ["gb18030", "big5"]
_SAMPLE_LINES = 200
_MIN_CONFIDENCE = 0.12
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


@contextmanager
def open_text(
    path: Path, code_page: str | None = None, limit: int = MAX_FILE_BYTES
) -> Iterator[TextIO]:
    """Yield the open file, in which every kind of line end reads as a line feed.

    `code_page` applies only to a file that is not Unicode, since a batch remembers it.
    """
    require_content(path)
    if path.stat().st_size > limit:
        raise Unreadable(f"is over the limit of {limit >> 20:,} MiB")
    encoding = _encoding_of(path, code_page)
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeError:
        raise Unreadable(f"is not {encoding} throughout; save it as UTF-8") from None


def read_text(path: Path, limit: int) -> str:
    with open_text(path, limit=limit) as file:
        return file.read()


def lines(file: TextIO) -> Iterator[str]:
    """Yield the file's lines, and refuse one that is too long to hold in memory."""
    number = 0
    while line := file.readline(MAX_RECORD_CHARACTERS):
        number += 1
        if len(line) == MAX_RECORD_CHARACTERS:
            raise Unreadable(f"line {number}: is over {MAX_RECORD_CHARACTERS:,} characters long")
        yield line.removeprefix("\ufeff")  # Concatenated files keep their byte order marks.


def require_content(path: Path) -> None:
    """Refuse the small text that a clone without Git LFS has in place of a file."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise Unreadable("is only a Git LFS pointer; fetch the file with `git lfs pull`")


def _encoding_of(path: Path, code_page: str | None) -> str:
    """Detect a file's encoding, and refuse to guess where its text depends on a weak guess."""
    import chardet  # It is slow to import.

    # Lines of plain ASCII read the same in every code page, and would drown out the others.
    with path.open("rb") as file:
        all_lines = iter(lambda: file.readline(MAX_RECORD_CHARACTERS), b"")
        informative = (line for line in all_lines if not line.isascii() or line.count(0) > 1)
        sample = b"".join(itertools.islice(informative, _SAMPLE_LINES))
    guess = chardet.detect(sample, include_encodings=_UNICODE + _CODE_PAGES, prefer_superset=True)
    encoding = guess["encoding"] or "utf-8"
    if encoding.lower() in _UNICODE:
        return encoding
    if code_page:
        return code_page
    western, guessed = (sample.decode(name, errors="replace") for name in ("cp1252", encoding))
    if guess["confidence"] < _MIN_CONFIDENCE and western != guessed:
        word = next(word for word in western.split() if word not in guessed)
        raise Unreadable(
            f'is not UTF-8, and its code page is unclear. If it says "{word[:40]}", pass '
            "--encoding cp1252; otherwise name another, or save it as UTF-8"
        )
    return encoding
