"""Reads forms with little memory, and refuses one as soon as it is over a limit.

Starlette's parsers keep every text field in memory, and garble the unescaped UTF-8 of `curl -d`.
"""

import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, TypeVar, cast
from urllib.parse import unquote_to_bytes

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.datastructures import FormData, UploadFile

from ..spec.errors import InvalidRequest
from ..spec.request import MAX_BODY_BYTES
from .bodies import memory_for, stream_body
from .capacity import in_turn, slot_of
from .wire import TooLarge

F = TypeVar("F", bound=UploadFile)

MAX_TEXT_BYTES = 4 << 20
MAX_LONG_TEXT_BYTES = 64 << 20
MAX_FIELDS = 1000
_MAX_FILES = 8
_IN_MEMORY_BYTES = 64 << 10


class LongText(UploadFile):
    """A text field that was too long for memory, such as a `data:` URL."""

    urlencoded = False

    def text(self) -> bytes:
        self.file.seek(0)
        raw = self.file.read()
        return unquote(raw.replace(b"+", b" ")) if self.urlencoded else raw


@asynccontextmanager
async def read_form(
    request: Request,
    file_bytes: int,
    long_fields: tuple[str, ...] = (),
    extra_file: str | None = None,
) -> AsyncIterator[FormData]:
    """A multipart or urlencoded form. Its files are deleted when the block ends.

    A field whose name starts with one of `long_fields` may come back as a `LongText`. The form may
    have one large file, and another named `extra_file`. `file_bytes` is for the two together.
    """
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    slot, limit = slot_of(request), file_bytes + MAX_BODY_BYTES
    match kind.lower():
        case b"multipart/form-data":
            parts: FormReader = MultipartReader(long_fields, options.get(b"boundary", b""))
        case b"application/x-www-form-urlencoded":
            parts, limit = UrlencodedReader(long_fields), min(limit, MAX_LONG_TEXT_BYTES)
        case _:
            raise InvalidRequest(
                "This route takes a form, as curl sends with -F or --form-string. "
                "POST /jobs takes JSON"
            )
    parts.extra_file = extra_file
    if MAX_TEXT_BYTES < (declared := int(request.headers.get("content-length", 0))) <= limit:
        slot.capacity.disk.require(slot.tenant, declared)
    with closing(parts):
        async for chunk in stream_body(request, limit):
            await in_turn(request, parts.write, chunk)
            slot.hold(slot.capacity.memory, parts.memory_bytes)
            slot.hold(slot.capacity.disk, parts.disk_bytes)
        yield await in_turn(request, parts.finish)
    slot.hold(slot.capacity.disk, 0)


def form_body(properties: dict[str, Any], required: str | None = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that calls `read_form`."""
    schema = {
        "type": "object",
        "properties": properties,
        "required": [required] if required else [],
    }
    content = {"multipart/form-data": {"schema": schema}}
    return {"requestBody": {"required": True, "content": content}}


def temporary_file() -> BinaryIO:
    """A file that takes neither disk nor a descriptor while it is small."""
    return cast(BinaryIO, SpooledTemporaryFile(_IN_MEMORY_BYTES))


def unquote(text: bytes) -> bytes:
    """Undo percent-encoding in pieces. All at once, it takes 50 bytes of memory for each escape."""

    def pieces() -> Iterator[bytes]:
        start = 0
        while start < len(text):
            end = text.find(b"%", start + _IN_MEMORY_BYTES)
            end = len(text) if end < 0 else end
            yield unquote_to_bytes(text[start:end])
            start = end

    return b"".join(pieces())


class FormReader:
    """Collects the fields that a parser finds, and holds them to the limits."""

    urlencoded = False
    extra_file: str | None = None

    def __init__(self, long_fields: tuple[str, ...]) -> None:
        self.memory_bytes = self._text_bytes = 0
        self._long_fields = long_fields
        self._fields: list[tuple[str, bytearray | UploadFile]] = []
        self._files: list[UploadFile] = []

    @property
    def disk_bytes(self) -> int:
        return sum(size for file in self._files if (size := file.size or 0) > _IN_MEMORY_BYTES)

    def write(self, chunk: bytes) -> None:
        raise NotImplementedError

    def finish(self) -> FormData:
        for file in self._files:
            file.file.seek(0)
        return FormData(
            [
                (name, value if isinstance(value, UploadFile) else self._decode(value))
                for name, value in self._fields
            ]
        )

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # Closing flushes, which fails on a full disk.
                file.file.close()

    def _begin(self, name: bytes, filename: bytes | None = None) -> None:
        if len(self._fields) == MAX_FIELDS:
            raise InvalidRequest(f"The form has over {MAX_FIELDS} fields; send fewer")
        value = bytearray() if filename is None else self._new_file(UploadFile, filename)
        self._fields.append((self._decode(name), value))

    def _append(self, data: bytes) -> None:
        name, value = self._fields[-1]
        if isinstance(value, bytearray):
            if len(value) + len(data) <= _IN_MEMORY_BYTES or not name.startswith(self._long_fields):
                self._count_text(data)
                return value.extend(data)
            data, value = bytes(value) + data, self._new_file(LongText, b"")
            value.urlencoded = self.urlencoded
            self._fields[-1] = name, value
        value.size = (value.size or 0) + len(data)
        if isinstance(value, LongText) and value.size > MAX_LONG_TEXT_BYTES:
            raise TooLarge(
                f"{name[:60]}: this text is over the limit of {MAX_LONG_TEXT_BYTES:,} bytes; "
                "send the file itself"
            )
        if self.disk_bytes > value.size > _IN_MEMORY_BYTES and self._has_other_file(name, value):
            raise InvalidRequest(f"{name[:60]}: this is the form's second file; send one")
        value.file.write(data)

    def _has_other_file(self, name: str, file: UploadFile) -> bool:
        return any(
            (other.size or 0) > _IN_MEMORY_BYTES
            for field, other in self._fields
            if isinstance(other, UploadFile) and other is not file
            if (field == self.extra_file) == (name == self.extra_file)
        )

    def _new_file(self, kind: type[F], filename: bytes) -> F:
        if len(self._files) == _MAX_FILES:
            raise InvalidRequest(f"The form has over {_MAX_FILES} files; send one")
        file = kind(temporary_file(), size=0, filename=filename.decode(errors="replace"))
        self._files.append(file)
        return file

    def _count_text(self, data: bytes) -> None:
        self.memory_bytes += memory_for(data)
        self._text_bytes += len(data)
        if self._text_bytes > MAX_TEXT_BYTES:
            raise TooLarge(
                f"The form's text is over the limit of {MAX_TEXT_BYTES:,} bytes; send less, and "
                "send a file as a file, as curl does with -F name=@path"
            )

    def _decode(self, raw: bytes | bytearray) -> str:
        try:
            return (unquote(bytes(raw).replace(b"+", b" ")) if self.urlencoded else raw).decode()
        except UnicodeDecodeError:
            if self.urlencoded:
                raise InvalidRequest("The form is not UTF-8; send UTF-8") from None
            return raw.decode("latin-1")


class UrlencodedReader(FormReader):
    urlencoded = True

    def __init__(self, long_fields: tuple[str, ...]) -> None:
        super().__init__(long_fields)
        self._name: bytes | None = b""
        """The name that is being read, or None inside a value."""

    def write(self, chunk: bytes) -> None:
        for index, piece in enumerate(chunk.split(b"&")):
            if index:
                self._count_text(b"&")
                self._name = b""
            if self._name is not None:
                name, equals, piece = piece.partition(b"=")
                self._count_text(name)
                self._name += name
                if not equals:
                    continue
                self._begin(self._name)
                self._name = None
            self._append(piece)


class MultipartReader(FormReader):
    def __init__(self, long_fields: tuple[str, ...], boundary: bytes) -> None:
        super().__init__(long_fields)
        self._head = bytearray()
        callbacks: Any = {
            "on_part_begin": self._head.clear,
            "on_header_begin": lambda: self._add_to_head(b"\n"),
            "on_header_field": _sliced(self._add_to_head),
            "on_header_value": _sliced(self._add_to_head),
            "on_headers_finished": self._begin_part,
            "on_part_data": _sliced(self._append),
        }
        if not boundary:
            raise InvalidRequest("The form cannot be read: its Content-Type names no boundary")
        with _readable():
            self._parser = MultipartParser(boundary, callbacks)

    def write(self, chunk: bytes) -> None:
        with _readable():
            self._parser.write(chunk)

    def finish(self) -> FormData:
        with _readable():
            self._parser.finalize()
        return super().finish()

    def _add_to_head(self, data: bytes) -> None:
        self._count_text(data)
        self._head += data

    def _begin_part(self) -> None:
        disposition = re.search(rb"(?im)^content-disposition(.*)", self._head)
        _, options = parse_options_header(bytes(disposition[1]) if disposition else b"")
        if b"name" not in options:
            raise InvalidRequest("The form cannot be read: one of its parts has no name")
        self._begin(options[b"name"], options.get(b"filename"))


def _sliced(take: Callable[[bytes], None]) -> Callable[[bytes, int, int], None]:
    return lambda data, start, end: take(data[start:end])


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except FormParserError:
        raise InvalidRequest("The form cannot be read: it is not valid multipart data") from None
