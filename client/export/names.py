"""The names of an export's clips: the default ones, and those of a user's pattern."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from .splits import SPLITS

_MOST_OF_AN_ID = 60
_MOST_BYTES_OF_A_NAME = 251  # File systems allow 255, and the suffix takes four.
_MOST_BYTES_OF_A_PATH = 800  # S3 allows 1,024 with the export's own prefix.
_FIELD = re.compile(r"\{([^{}:]+)(?::(\d{0,2}(?:\.\d{1,3})?[dfs]?))?\}")
_FORBIDDEN = re.compile(r'[\0-\x1f\x7f/\\:*?"<>|]')
# These would hide a file, leave the folder, or not work on Windows.
_BAD_START = re.compile(r"(?=\.|__|$|(con|prn|aux|nul|com\d|lpt\d)(\.|$))", re.I)
_AS_A_SPLIT = re.compile(rf"(^|[-._ 0-9/])({'|'.join(SPLITS)})($|[-._ 0-9/])")


def default_name(number: int, row_id: str, output_index: int) -> str:
    """A clip's name without its suffix. The number makes it unique; the id is for people."""
    words = re.sub(r"[^A-Za-z0-9_-]+", "_", row_id)[:_MOST_OF_AN_ID].strip("_")
    words = re.sub(r"train|val|dev|test", lambda word: word[0].capitalize(), words)
    return "-".join(filter(None, (f"{number:07d}", words, str(output_index or ""))))


def looks_like_a_split(name: str) -> bool:
    """`datasets` makes a split of the files with such a name, and drops all others."""
    return bool(_AS_A_SPLIT.search(name))


def as_compared(name: str) -> str:
    """Two names are one file on macOS and Windows if this is the same for both."""
    return unicodedata.normalize("NFC", name).casefold()


class NamePattern:
    """Text such as `{scene}/{id}-{output_index}`, whose fields are those of a clip's record."""

    def __init__(self, pattern: str) -> None:
        self._parts = re.sub(r"\.(mp4|png)$", "", pattern).split("/")
        for part in self._parts:
            fixed = _FIELD.sub("x", part)
            if _BAD_START.match(fixed) or _FORBIDDEN.search(fixed) or re.search("[{}]", fixed):
                raise InvalidRequest(
                    f"name_pattern: {brief(pattern)} is not a path inside the folder; write one "
                    "such as {scene}/{id}-{output_index}"
                )

    def name_of(self, record: Mapping[str, Any]) -> str:
        """The clip's path without its suffix. No value can add a folder to it."""

        def fill(field: re.Match[str]) -> str:
            if (value := record.get(field[1])) is None:
                raise InvalidRequest(
                    f"name_pattern: row {brief(record['id'])} has no {brief(field[1])}; it has "
                    + ", ".join(name for name in record if record[name] is not None)
                )
            try:
                return _FORBIDDEN.sub("_", format(value, field[2] or ""))
            except ValueError:
                raise InvalidRequest(
                    f"name_pattern: {field[0]} does not suit the value {brief(value)}"
                ) from None

        parts = [_FIELD.sub(fill, part) for part in self._parts]
        parts = [f"x{part}" if _BAD_START.match(part) else part for part in parts]
        sizes = [len(part.encode()) for part in parts]
        if max(sizes) > _MOST_BYTES_OF_A_NAME or sum(sizes) > _MOST_BYTES_OF_A_PATH:
            raise InvalidRequest(
                f"name_pattern: the name of row {brief(record['id'])} is too long for a file; "
                "shorten a field, as in {prompt:.100}"
            )
        return "/".join(parts)
