"""Reads an image file as a viewer shows it: cropped, upright, opaque and in 8-bit sRGB."""

import io
import re
import struct
from contextlib import suppress
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from .colour import Colours, on_white, through_profile
from .inputs import MAX_PIXELS, BadInput

View = Literal["shown", "levels", "stored"]
"""How a picture is read: in sRGB as a viewer shows it, as 8-bit RGB whatever its colour tags and
alpha say, or as the very numbers that it stores."""
BLENDED = "blended"
"""The key in a picture's `info` that is true if its format mixes the values of its pixels."""

# Only these formats are read, since some of Pillow's other readers start programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"mif1")
_JPEG, _PNG = b"\xff\xd8\xff", b"\x89PNG"
_HEADER_BYTES = 1 << 20
_ORIENTATIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Image.MAX_IMAGE_PIXELS = None  # `require_within_limit` checks instead, with a clearer message.


def read_still(file: BinaryIO, view: View = "shown") -> Image.Image | None:
    """Read the image, or an animation's first frame. Returns None if the file is no image."""
    file.seek(0)
    start = file.read(_HEADER_BYTES)
    is_heif = start[4:8] == b"ftyp" and start[8:12] in _HEIF_BRANDS
    try:
        image = _opened(file, is_heif)
        image.load()
    except (OSError, SyntaxError) as error:
        if start.startswith((_JPEG, _PNG)):
            image = _despite_flaws(file, error)
        elif isinstance(error, UnidentifiedImageError):
            if is_heif:  # FFmpeg would take one of its tiles for a video.
                raise BadInput("The HEIC photo is damaged; copy or export it again") from None
            return None
        else:
            raise
    if view == "stored":
        return _stored_values(image, file, start)
    if view == "levels":
        return in_levels(image)
    # Pillow does not pass on the colour and crop tags that come before the pixels of these.
    header = re.split(b"IDAT|mdat", start)[0] if image.format in ("PNG", "AVIF") else b""
    grey = _in_eight_bits(image)
    alpha = grey.convert("RGBA").getchannel("A") if grey.has_transparency_data else None
    colours = _stated_colours(image, header)
    if colours.is_srgb:
        shown = through_profile(grey, image.info.get("icc_profile"))
    else:
        shown = Image.fromarray(colours.in_srgb(np.asarray(grey.convert("RGB"))))
    if alpha is not None:
        shown = on_white(shown, alpha)
    if image.format == "AVIF":
        shown = _clean_aperture(shown, header)
    turn = _orientation_of(image)
    return shown if turn is None else shown.transpose(turn)


def picture_of_array(values: NDArray[Any]) -> Image.Image:
    """Wrap `[height, width]` or `[height, width, channels]` without losing any of its bits."""
    if values.ndim == 3 and (values.shape[2] < 3 or values.dtype != np.uint8):
        colors = values[..., :3] if values.shape[2] >= 3 else values[..., :1]
        if not np.array_equal(colors[..., 0], colors[..., -1], equal_nan=True):
            scale = 255 if values.dtype.kind == "f" else 255 / np.iinfo(values.dtype).max
            return Image.fromarray((colors * scale).round().clip(0, 255).astype(np.uint8))
        values = values[..., 0]
    if values.dtype.kind == "f":
        values = values.astype(np.float32)
    elif values.dtype not in (np.uint8, np.uint16):
        values = values.astype(np.uint8 if values.dtype == np.bool_ else np.int32)
    return Image.fromarray(values)


def in_levels(image: Image.Image) -> Image.Image:
    """Convert a picture to 8-bit RGB, with the largest value that it could hold as white."""
    return _in_eight_bits(image).convert("RGB")


def _stored_values(image: Image.Image, file: BinaryIO, start: bytes) -> Image.Image:
    bits_at = 24
    if image.format == "PNG" and start[bits_at] == 16 and image.mode != "I;16":
        return picture_of_array(_sixteen_bit_png(file))
    image.info[BLENDED] = image.format in ("JPEG", "AVIF", "HEIF")
    if image.mode == "P":
        return Image.fromarray(np.asarray(image))
    if image.mode.startswith(("I", "F")):
        return image
    return image.convert("L" if image.mode in ("1", "L", "LA") else "RGB")


def _sixteen_bit_png(file: BinaryIO) -> NDArray[np.uint16]:
    """Return `[height, width, channels]` of a PNG of which Pillow keeps only 8 bits."""
    import av  # It is slow to load.

    file.seek(0)
    (frame,) = av.CodecContext.create("png", "r").decode(av.Packet(file.read()))
    # The plane is read as it lies, since converting grey with alpha would round its values.
    rows = np.frombuffer(memoryview(frame.planes[0]), ">u2").reshape(frame.height, -1)
    used = np.asarray(rows[:, : frame.width * len(frame.format.components)], np.uint16)
    return used.reshape(frame.height, frame.width, -1)


def require_within_limit(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadInput(
            f"The picture is {width}x{height}, over the limit of {MAX_PIXELS // 10**6} "
            "megapixels; scale it down"
        )


def _opened(file: BinaryIO, is_heif: bool = False) -> Image.Image:
    if is_heif:
        from pillow_heif import register_heif_opener

        register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    file.seek(0)
    image = Image.open(file, formats=(*_FORMATS, "HEIF") if is_heif else _FORMATS)
    require_within_limit(*image.size)
    return image


def _despite_flaws(file: BinaryIO, error: Exception) -> Image.Image:
    """Read a file that has all its pixels but a flaw elsewhere, such as a missing end marker.

    It is decoded twice, onto different backgrounds and with different bytes after its end. A pixel
    that the file does not hold then differs between the two.
    """
    file.seek(0)
    content, decoded = file.read(), []
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    try:
        for filler in (0x00, 0xAA):
            image = _opened(io.BytesIO(content + bytes([filler]) * 4096 + b"\xff\xd9"))
            image.im = Image.new(image.mode, image.size, filler).im
            decoded.append(image.tobytes())
    except (OSError, SyntaxError, ValueError):
        raise error from None
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    if decoded[0] != decoded[1]:
        raise error
    return image


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deeper and floating-point greys to 8 bits. Pillow's own conversion would clip them."""
    if not image.mode.startswith(("I", "F")):
        return image
    tags, values = getattr(image, "tag_v2", {}), np.asarray(image, np.float32)
    bits = min(tags.get(ExifTags.Base.BitsPerSample, (16,))[0], 16)
    levels = values * (255 / (1 if image.mode == "F" else 2**bits - 1))
    if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # In this TIFF, zero is white.
        levels = 255 - levels
    grey = Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _stated_colours(image: Image.Image, header: bytes) -> Colours:
    """Read the colours from tags other than an ICC profile, in the formats' order of priority."""
    info = image.info
    if found := re.search(rb"\0\0\0\x04cICP(.)(.)", header, re.DOTALL):
        return Colours.coded(ord(found[1]), ord(found[2]))
    if info.get("icc_profile") or "srgb" in info:
        return Colours()
    if found := re.search(rb"colrnclx\0(.)\0(.)", header, re.DOTALL):
        return Colours.coded(ord(found[1]), ord(found[2]))
    if coded := info.get("nclx_profile"):
        return Colours.coded(coded["color_primaries"], coded["transfer_characteristics"])
    # Many programs write PNG's older tags with values that only approximate sRGB.
    gamma, usual = 1 / (info.get("gamma") or 1 / 2.2), Colours().primaries
    primaries = info.get("chromaticity", ())
    differ = (
        len(primaries) == 8 and min(primaries) > 0 and not np.allclose(primaries, usual, 0, 0.005)
    )
    return Colours(primaries if differ else usual, None if abs(gamma - 2.2) < 0.05 else gamma)


def _clean_aperture(image: Image.Image, header: bytes) -> Image.Image:
    """Crop to the `clap` box, whose fractions are a width, a height and their centre's offsets."""
    found = re.search(rb"\0\0\0\x28clap(.{32})", header, re.DOTALL)
    if not found:
        return image
    width, height, right, down = (a / (b or 1) for a, b in struct.iter_unpack(">iI", found[1]))
    left, top = (image.width - width) / 2 + right, (image.height - height) / 2 + down
    inside = 0 <= left <= image.width - width and 0 <= top <= image.height - height
    if not inside or min(width, height) < 1:
        return image
    return image.crop((int(left), int(top), int(left + width), int(top + height)))


def _orientation_of(image: Image.Image) -> Image.Transpose | None:
    """Read the EXIF orientation. Pillow's `exif_transpose` would fail on any other odd tag."""
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        return _ORIENTATIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return None
