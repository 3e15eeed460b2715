"""Finds the files that rows name: prompts, and the images and videos that clips start from."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import UPLOAD_PATTERN
from ...spec.upload import INPUT_NAMES, NOT_UPLOADED, content_hash, inputs_of, with_inputs
from .encoding import open_text
from .records import MAX_RECORD_CHARACTERS, Warn

_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".ogv", ".3gp")
_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic")
_URL = re.compile(r"https?://[^/?#\s\[\]][^\0-\x1f\ud800-\udfff]*|https?://\[[\da-f:.]+\]\S*", re.I)
_SECRET_IN_QUERY = re.compile(r"sig|token|key|credential|secret|auth", re.I)


def is_media(name: str) -> bool:
    return name.lower().endswith(_VIDEOS + _IMAGES)


def is_url(input: str) -> bool:
    return bool(_URL.fullmatch(input))


def is_upload(input: str) -> bool:
    return bool(re.fullmatch(UPLOAD_PATTERN, input))


def stand_in(input: str) -> str:
    """A made-up upload id, with which a request can be checked before its file is uploaded."""
    if is_upload(input):
        return input
    name = re.split("[?#]", input)[0] if is_url(input) else input
    is_video = name.lower().endswith(_VIDEOS) or name.startswith("data:video/")
    return f"{'video' if is_video else 'image'}_{NOT_UPLOADED}"


def with_stand_ins(request: Mapping[str, Any]) -> dict[str, Any]:
    """Only a video can be a control, so one is taken for that whatever its name."""
    return with_inputs(
        request,
        {
            name: stand_in(each) if name == "input" or is_upload(each) else f"video_{NOT_UPLOADED}"
            for name, each in inputs_of(request).items()
        },
    )


def expected_id(tenant: str, input: str) -> str:
    """The id that a file would get if it were uploaded, with its kind guessed from its name."""
    if not (is_upload(input) or is_url(input)):
        with suppress(OSError), Path(input).open("rb") as file:
            return f"{stand_in(input).partition('_')[0]}_{content_hash(tenant, file)}"
    return stand_in(input)


class Attachments:
    def __init__(self, folder: Path, warn: Warn) -> None:
        self._folder, self._warn = folder, warn
        self._read = lru_cache(8)(self._read_file)

    def find_input(self, written: object, name: str = "input") -> str:
        """The input's absolute path. An upload's id or a URL is returned unchanged."""
        if isinstance(written, str) and (is_upload(written) or is_url(written)):
            return written
        return str(self._find(name, written).resolve())

    def with_found_inputs(self, fields: dict[str, Any]) -> dict[str, Any]:
        named = inputs_of(fields) | {name: fields[name] for name in fields.keys() & {"input"}}
        found = {name: self.find_input(written, name) for name, written in named.items()}
        return with_inputs(fields, found)

    def source_of(self, written: object) -> str | None:
        """Where an input comes from, for its record. A URL loses its password or signature."""
        if is_url(text := str(written)):
            url, _, query = re.sub(r"//[^/?#]*@", "//", text, count=1).partition("?")
            return f"{url}?{query}" if query and not _SECRET_IN_QUERY.search(query) else url
        return None if is_upload(text) else self._find("input", written).as_posix()

    def names_media(self, value: str) -> bool:
        """Whether a value of the metadata names an image or video that could be an input."""
        if is_url(value):
            return is_media(value.partition("?")[0])
        with suppress(InvalidRequest):
            return is_media(value) and bool(self._find("", value))
        return False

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
            remedy = "name a file on disk" + " or an http(s) URL" * (column in INPUT_NAMES)
            raise InvalidRequest(f"{column}: {brief(written)} is not a path; {remedy}")
        for spelling in (written, written.strip().replace("\\", "/")):
            if os.path.isfile(path := self._folder / spelling):  # noqa: PTH113 (never raises)
                return path
        raise InvalidRequest(f"{column}: there is no file {brief(written, 200)} in {self._folder}")

    def _read_file(self, path: Path) -> object:
        with open_text(path, None, lambda text: self._warn(f"{path.name}: {text}")) as file:
            text = file.read(MAX_RECORD_CHARACTERS)  # A request's own limit is far lower.
        return load_json(text) if path.suffix.lower() == ".json" else text
