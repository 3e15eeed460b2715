"""Reads an image file as a viewer shows it: upright, opaque and in 8-bit sRGB."""

import io
from contextlib import suppress
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from .inputs import MAX_PIXELS, BadInput

# Only these formats are read, since some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")

Image.MAX_IMAGE_PIXELS = None  # `require_within_limit` checks instead, with a clearer message.


def read_still(file: BinaryIO) -> Image.Image | None:
    """The image, or an animation's first frame. None if the file is not an image."""
    file.seek(0)
    try:
        image: Image.Image = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        return None
    require_within_limit(*image.size)
    image = _in_eight_bits(ImageOps.exif_transpose(image))
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    on_white = Image.new("RGB", image.size, "white")
    on_white.paste(_in_srgb(image), mask=alpha)
    return on_white


def require_within_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadInput(
            f"The picture is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} "
            "megapixels; scale it down"
        )


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit and floating-point greys to 8 bits. Pillow's own conversion would clip them."""
    if not image.mode.startswith(("I", "F")):
        return image
    white = 1 if image.mode == "F" else 65535
    levels = np.asarray(image, np.float32) * (255 / white)
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


def _in_srgb(image: Image.Image) -> Image.Image:
    colours = image if image.mode in ("CMYK", "L") else image.convert("RGB")
    if profile := image.info.get("icc_profile"):
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                colours, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            colours = converted or colours
    return colours.convert("RGB")
