"""Writes a one-frame clip as a PNG, and converts a PNG to JPEG or WebP."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def write_png(path: Path, frames: NDArray[np.uint8]) -> None:
    """Write a clip of `[1, height, width, 3]` as an image."""
    (pixels,) = frames
    Image.fromarray(pixels).save(path, "PNG")


def converted(png: bytes, format: str, quality: int) -> bytes:
    if format == "png":
        return png
    file = io.BytesIO()
    Image.open(io.BytesIO(png)).save(file, format, quality=quality)
    return file.getvalue()
