"""Finds the files that rows name: prompts, and the images and videos that clips start from."""

import mimetypes
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import UPLOAD_PATTERN
from ...spec.upload import NOT_UPLOADED, content_hash
from .encoding import open_text
from .records import MAX_RECORD_CHARACTERS, Warn


def is_upload(input: str) -> bool:
    return bool(re.fullmatch(UPLOAD_PATTERN, input))


def stand_in(input: str) -> str:
    """A made-up upload id, with which a request can be checked before its file is uploaded."""
    if is_upload(input):
        return input
    is_video = (mimetypes.guess_type(input)[0] or "").startswith("video/")
    return f"{'video' if is_video else 'image'}_{NOT_UPLOADED}"


def expected_id(tenant: str, input: str) -> str:
    """The id that a file would get if it were uploaded, with its kind guessed from its name."""
    if not is_upload(input):
        with suppress(OSError), Path(input).open("rb") as file:
            return f"{stand_in(input).partition('_')[0]}_{content_hash(tenant, file)}"
    return stand_in(input)


class Attachments:
    def __init__(self, folder: Path, warn: Warn) -> None:
        self._folder, self._warn = folder, warn
        self._read = lru_cache(8)(self._read_file)

    def find_input(self, written: object) -> str:
        """The input's absolute path. An upload's id is returned unchanged."""
        if isinstance(written, str) and is_upload(written):
            return written
        return str(self._find("input", written).resolve())

    def read_prompt(self, column: str, written: object) -> object:
        path = self._find(column, written)
        try:
            return self._read(path)
        except (InvalidRequest, OSError) as error:
            raise InvalidRequest(f"{column}: {brief(written)}: {error}") from None

    def _find(self, column: str, written: object) -> Path:
        if isinstance(written, Path):
            written = str(written)
        if not isinstance(written, str) or "://" in written:
            raise InvalidRequest(f"{column}: {brief(written)} is not a path; name a file on disk")
        for spelling in (written, written.strip().replace("\\", "/")):
            if os.path.isfile(path := self._folder / spelling):  # noqa: PTH113 (never raises)
                return path
        raise InvalidRequest(f"{column}: there is no file {brief(written, 200)} in {self._folder}")

    def _read_file(self, path: Path) -> object:
        with open_text(path, None, lambda text: self._warn(f"{path.name}: {text}")) as file:
            text = file.read(MAX_RECORD_CHARACTERS)  # A request's own limit is far lower.
        return load_json(text) if path.suffix.lower() == ".json" else text
