"""The files that callers store: images and videos that jobs start from, and rows' attachments."""

import hashlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

from .base import View
from .controls import HINTS, input_name
from .frames import Pixels
from .views import VIEW_FILES, view_input_name, views_in

INPUT_NAMES = ("input", *map(input_name, HINTS), "keep_mask")
"""The names of a request's inputs, apart from those of its `views`."""
ATTACHMENT_PATTERN = r"file_[0-9a-f]{32}"
NOT_UPLOADED = b"not yet uploaded".hex()
"""A hash that lets a request be checked and priced before its file has been uploaded."""


def content_hash(tenant: str, file: BinaryIO) -> str:
    """Return what follows `image_`, `video_` or `file_` in the id of a tenant's upload."""
    digest = hashlib.sha256(f"{tenant}\0".encode())
    file.seek(0)
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()[:32]


def inputs_of(request: Mapping[str, Any]) -> dict[str, str]:
    """Return the uploads that a request names, by the name of each input. It need not be valid."""
    found, controls = {"input": request.get("input")}, request.get("controls")
    if isinstance(controls, dict):
        for hint in HINTS:
            control = controls.get(hint)
            if isinstance(control, dict):
                found[input_name(hint)] = control.get("input")
    found["keep_mask"] = request.get("keep_mask")
    for file in VIEW_FILES:
        for index, view in views_in(request).items():
            found[view_input_name(index, file)] = view.get(file)
    return {name: upload for name, upload in found.items() if upload and isinstance(upload, str)}


def with_inputs(request: Mapping[str, Any], inputs: Mapping[str, str]) -> dict[str, Any]:
    """Return a copy of the request in which these replace some of its `inputs_of`."""
    changed = dict(request)
    for name in inputs.keys() & {"input", "keep_mask"}:
        changed[name] = inputs[name]
    for hint in HINTS:
        name = input_name(hint)
        if name in inputs:
            control = changed["controls"][hint] | {"input": inputs[name]}
            changed["controls"] = changed["controls"] | {hint: control}
    for file in VIEW_FILES:
        for index, view in views_in(changed).items():
            name = view_input_name(index, file)
            if name in inputs:
                changed["views"] = list(changed["views"])
                changed["views"][index] = view | {file: inputs[name]}
    return changed


class Source(NamedTuple):
    """What resolving a request may need to know about its input."""

    width: int
    height: int
    num_frames: int | None = 1
    """None for a file that was uploaded before migration 0009."""
    fps: float | None = None
    """None for an image, and for numbered frames."""
    pixels: Pixels | None = None
    """None for a file that has not been uploaded yet, or was uploaded before migration 0019."""


Sources = Mapping[str, Source]
"""A request's sources by the name of each input, in the order of `inputs_of`."""

OBSERVATION = Source(640, 540)
"""The picture of an OpenPI call, which is the size that the DROID policies were trained on."""


class Upload(View):
    id: str
    """Pass this as a request's `input`. It starts with `image_` or `video_`."""
    bytes: int
    width: int
    """The width in pixels as a player shows it, after any rotation."""
    height: int


class UploadedFile(View):
    id: str
    """Pass this in a row's `attachments`. It starts with `file_`."""
    bytes: int
    sha256: str


class PreviewLink(View):
    """A job's input as the model got it, frame for frame with the clip."""

    url: str
    """A link to an MP4 or a PNG, which needs no key."""
    is_image: bool
