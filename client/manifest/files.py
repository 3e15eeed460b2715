"""Finds the files that rows name: prompts, and the images and videos that clips start from."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, load_json
from ...spec.request import UPLOAD_PATTERN
from ...spec.upload import (
    ATTACHMENT_PATTERN,
    INPUT_NAMES,
    NOT_UPLOADED,
    content_hash,
    inputs_of,
    with_inputs,
)
from ...spec.views import VIEW_FILES
from ..folders import as_one_file, files_in, frames_in
from .records import MAX_RECORD_CHARACTERS
from .text import read_text, require_content

_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".ogv", ".3gp")
_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".heic")
_ARRAYS = (".npy", ".npz", ".exr", ".pfm", ".h5", ".hdf5")
_SEQUENCES = (".npy", ".zip")
"""The files that hold frames and are no video."""
_LABELS = (".json", ".jsonl", ".csv", ".tsv", ".txt", ".xml", ".yaml", ".yml", ".parquet", ".pkl")
_URL = re.compile(r"https?://[^/?#\s\[\]][^\0-\x1f\ud800-\udfff]*|https?://\[[\da-f:.]+\]\S*", re.I)
_SECRET_IN_QUERY = re.compile(r"sig|token|key|credential|secret|auth", re.I)


def is_media(name: str) -> bool:
    return name.lower().endswith(_VIDEOS + _IMAGES)


def is_video(name: str) -> bool:
    return name.lower().endswith(_VIDEOS)


def is_url(input: str) -> bool:
    return bool(_URL.fullmatch(input))


def is_upload(input: str) -> bool:
    return bool(re.fullmatch(UPLOAD_PATTERN, input))


def _stand_in(input: str) -> str:
    """Return a made-up upload id, with which a request is checked before its file is sent."""
    if is_upload(input):
        return input
    name = re.split("[?#]", input)[0] if is_url(input) else input
    is_movie = name.lower().endswith(_VIDEOS + _SEQUENCES) or name.startswith("data:video/")
    is_folder = os.path.isdir(name)  # noqa: PTH112 (never raises)
    return f"{'video' if is_movie or is_folder else 'image'}_{NOT_UPLOADED}"


def with_stand_ins(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request with a made-up upload id in place of each file and URL."""
    ids = {}
    for name, given in inputs_of(request).items():
        if name in ("input", "keep_mask") or name.endswith(".input") or is_upload(given):
            ids[name] = _stand_in(given)
        else:  # Only a video can be a control, whatever its name.
            ids[name] = f"video_{NOT_UPLOADED}"
    return with_inputs(request, ids)


def expected_id(tenant: str, input: str) -> str:
    """Return the id that a file or a folder would get as an upload."""
    if not (is_upload(input) or is_url(input)):
        with suppress(OSError), as_one_file(Path(input)) as path:
            return upload_id(tenant, path)
    return _stand_in(input)


def upload_id(tenant: str, path: Path) -> str:
    """Return the id that a file would get as an upload. Its kind is guessed from its name."""
    kind = _stand_in(str(path)).partition("_")[0]
    with path.open("rb") as file:
        return f"{kind}_{content_hash(tenant, file)}"


def expected_attachment_id(tenant: str, given: str) -> str:
    """Return the id that a file or a folder would get as an attachment. An id stays as it is."""
    if re.fullmatch(ATTACHMENT_PATTERN, given):
        return given
    with suppress(OSError), as_one_file(Path(given), files_in) as path, path.open("rb") as file:
        return f"file_{content_hash(tenant, file)}"
    return f"file_{NOT_UPLOADED}"


class Files:
    """The files that the rows of one manifest name, by paths that start at its `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read_prompt = lru_cache(8)(_read_prompt)
        self._find_input = lru_cache(1024)(self._find_media)
        self._find_attachment = lru_cache(1024)(self._find_any)

    def with_found_inputs(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Return the fields with each input's absolute path. An upload's id or a URL stays."""
        for name in "input", "keep_mask":
            if not isinstance(fields.get(name, ""), str):
                raise InvalidRequest(f"{name}: {brief(fields[name])} is not a path")
        named = inputs_of(fields).items()
        return with_inputs(fields, {name: self._find_input(name, path) for name, path in named})

    def find_attachment(self, column: str, written: object) -> str:
        """Return the absolute path of the file or the folder that a cell names."""
        if not isinstance(written, str):
            raise InvalidRequest(f"{column}: {brief(written)} is not a path; name a file on disk")
        return self._find_attachment(column, written)

    def source_of(self, written: str) -> str | None:
        """Return where an input comes from, for its record. A URL loses its secrets."""
        if is_url(written):
            url, _, query = re.sub(r"//[^/?#]*@", "//", written, count=1).partition("?")
            return f"{url}?{query}" if query and not _SECRET_IN_QUERY.search(query) else url
        return None if is_upload(written) else self._find("input", written).as_posix()

    def is_path(self, value: str) -> bool:
        """Whether a value is written like a file of pictures, or is the path of anything."""
        if is_upload(value) or is_url(value) or _has_media_suffix(value):
            return True
        return bool(value.strip(". ")) and locate(self.folder, value) is not None

    def names_media(self, value: str) -> bool:
        """Whether a value names an image, a video or an array that exists, or the URL of one."""
        if is_url(value):
            return _has_media_suffix(value.partition("?")[0])
        return _has_media_suffix(value) and locate(self.folder, value) is not None

    def names_labels(self, value: str) -> bool:
        """Whether a value names a table, a text or another such file that exists."""
        return value.strip().lower().endswith(_LABELS) and locate(self.folder, value) is not None

    def sample_of_folder(self, value: str) -> str | None:
        """Return the name of one file, if a value names a folder of numbered files."""
        folder = locate(self.folder, value) if value.strip("./ ") else None
        if folder is None or not folder.is_dir():
            return None
        names = sorted(path.name for path in folder.glob("*[0-9].*"))
        return names[0] if len(names) > 1 else None

    def read_prompt(self, column: str, written: object) -> object:
        """Return the text or the JSON in the file that a cell names."""
        path = self._find(column, written)
        with _naming(column, written):
            if path.is_dir():
                raise InvalidRequest("is a folder; name one file")
            return self._read_prompt(path)

    def _find_media(self, name: str, written: str) -> str:
        if is_upload(written) or is_url(written):
            return written
        path = self._find(name, written)
        with _naming(name, written):
            if path.is_dir():
                require_content(path / frames_in(path)[0])
            elif path.suffix.lower() in set(_ARRAYS) - {".npy"}:
                raise InvalidRequest("is an array; save it as one .npy file, or a folder of frames")
            else:
                require_content(path)
        return str(path.resolve())

    def _find_any(self, column: str, written: str) -> str:
        path = self._find(column, written)
        with _naming(column, written):
            require_content(path / files_in(path)[0] if path.is_dir() else path)
        return os.path.abspath(path)  # noqa: PTH100 (a link keeps its own name and suffix)

    def _find(self, column: str, written: object) -> Path:
        if not isinstance(written, str) or "://" in written:
            remedy = "name a file on disk"
            if column in INPUT_NAMES or column.endswith(VIEW_FILES):
                remedy += " or an http(s) URL"
            raise InvalidRequest(f"{column}: {brief(written)} is not a path; {remedy}")
        path = locate(self.folder, written)
        if path is None:
            missing = brief(written, 200)
            raise InvalidRequest(f"{column}: there is no file {missing} in {self.folder}")
        if not (path.is_file() or path.is_dir()):
            raise InvalidRequest(f"{column}: {brief(written, 200)} is a pipe or a device")
        return path


def locate(folder: Path, written: str) -> Path | None:
    """Return the file or folder at a path that may have been written on Windows, if it exists."""
    for spelling in written, written.strip().replace("\\", "/"):
        if os.path.exists(folder / spelling):  # noqa: PTH110 (never raises)
            return folder / spelling
    return None


def _has_media_suffix(name: str) -> bool:
    return name.strip().lower().endswith(_VIDEOS + _IMAGES + _ARRAYS)


def _read_prompt(path: Path) -> object:
    text = read_text(path, MAX_RECORD_CHARACTERS)  # A request's own limit is far lower.
    return load_json(text) if path.suffix.lower() == ".json" else text


@contextmanager
def _naming(column: str, written: object) -> Iterator[None]:
    """Put the column and its value in front of any error's message."""
    try:
        yield
    except (InvalidRequest, OSError) as error:
        raise InvalidRequest(f"{column}: {brief(written, 200)}: {error}") from None
