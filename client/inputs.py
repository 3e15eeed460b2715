"""The forms in which a program can give its inputs, and how each reaches the server."""

import io
import os
import shutil
import tempfile
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NotRequired, Protocol, TypedDict, TypeVar

from ..spec.controls import Format, Preset
from ..spec.errors import InvalidRequest
from ..spec.jsontext import brief
from ..spec.views import VIEW_FILES, view_input_name
from .errors import ApiError
from .folders import as_one_file
from .manifest.files import is_upload, is_url

Media = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | io.BufferedIOBase
"""A path, an http(s) or `data:` URL, the content, or a file that is open for reading bytes.

The path may be that of a folder of numbered frames.
"""


class _Writable(Protocol):
    def write(self, content: bytes, /) -> object: ...


File = TypeVar("File", bound=_Writable)


class Array(Protocol):
    """An array of NumPy's or a tensor of torch's."""

    def tolist(self) -> Any: ...


class ControlFields(TypedDict, total=False):
    """One of a request's `controls`."""

    input: Media | None
    weight: float
    preset: Preset | None
    format: Format | None
    range: tuple[float, float] | None


class ViewFields(TypedDict):
    """One of a request's `views`."""

    camera: str
    prompt: NotRequired[str | dict[str, Any] | None]
    control: Media
    input: NotRequired[Media | None]


class LoraFields(TypedDict):
    """A request's `lora`."""

    name: str
    scale: NotRequired[float]


def is_link(given: object) -> bool:
    """Whether an input is an http(s) or a `data:` URL."""
    return isinstance(given, str) and (is_url(given) or _is_data_url(given))


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def with_uploads(fields: dict[str, Any], upload: Callable[[Media], str]) -> dict[str, Any]:
    """Upload each of the request's files, and return the fields with their ids."""

    def uploaded(owner: Mapping[str, Any], key: str, name: str) -> dict[str, Any]:
        given = owner.get(key)
        if given is None or (isinstance(given, str) and is_upload(given)):
            return dict(owner)
        is_path = isinstance(given, str | os.PathLike) and not is_link(given)
        if is_path and not os.path.exists(given):  # noqa: PTH110 (never raises)
            raise _refusal(f"{name}: {brief(str(given), 200)} is no file, URL or upload's id")
        return {**owner, key: upload(given)}

    for name in "input", "keep_mask":
        fields = uploaded(fields, name, name)
    controls = fields.get("controls")
    if isinstance(controls, Mapping):
        fields["controls"] = {}
        for hint, control in controls.items():
            if not isinstance(control, Mapping):
                raise _refusal(f'controls.{hint}: should be a dict, such as {{"input": FILE}}')
            fields["controls"][hint] = uploaded(control, "input", f"controls.{hint}.input")
    views = fields.get("views")
    if isinstance(views, list | tuple):
        fields["views"] = []
        for index, view in enumerate(views):
            if not isinstance(view, Mapping):
                example = '{"camera": NAME, "control": FILE}'
                raise _refusal(f"views.{index}: should be a dict, such as {example}")
            for file in VIEW_FILES:
                view = uploaded(view, file, view_input_name(index, file))
            fields["views"].append(view)
    return fields


@contextmanager
def opened(media: Media) -> Iterator[IO[bytes]]:
    """Yield the whole content as a file that a retry can read again."""
    if isinstance(media, bytes | bytearray | memoryview):
        yield io.BytesIO(media)
    elif isinstance(media, str) and _is_data_url(media):
        yield io.BytesIO(_decoded(media))
    elif isinstance(media, str | os.PathLike):
        with as_one_file(Path(media)) as path, path.open("rb") as file:
            yield file
    elif not (hasattr(media, "read") and isinstance(media.read(0), bytes)):
        raise InvalidRequest(
            f"A {type(media).__name__} cannot be uploaded; give a path, a URL, bytes, or a file "
            'that was opened with "rb"'
        )
    else:
        # A program that has just written the file has not always gone back to its start.
        if hasattr(media, "seekable") and media.seekable():
            media.seek(0)
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(media, copy)
            copy.seek(0)
            yield copy


def _decoded(url: str) -> bytes:
    try:
        with urllib.request.DataHandler().data_open(urllib.request.Request(url)) as content:
            return bytes(content.read())
    except ValueError:
        raise InvalidRequest(f"{brief(url)} is not like data:image/png;base64,...") from None


def _refusal(message: str) -> ApiError:
    """Return the error that the server gives for a bad field, which programs already catch."""
    return ApiError(422, InvalidRequest.code, message)
