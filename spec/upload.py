"""An image or video that is stored for jobs to start from."""

import hashlib
from typing import BinaryIO

from pydantic import BaseModel, ConfigDict


def content_hash(tenant: str, file: BinaryIO) -> str:
    """What follows `image_` or `video_` in the id that this file gets when a tenant uploads it."""
    digest = hashlib.sha256(f"{tenant}\0".encode())
    file.seek(0)
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()[:32]


class Upload(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    id: str
    """Pass this as a request's `input`. It starts with `image_` or `video_`."""
    bytes: int
    width: int
    """The width in pixels as a player shows it, after any rotation."""
    height: int
