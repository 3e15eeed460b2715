"""Reads frames that are no video file: a ZIP of numbered frames, or one array of them."""

import io
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..spec.frames import frames_in_order
from .inputs import BadInput
from .stills import View, in_levels, picture_of_array, read_still, require_within_limit
from .threads import map_frames

_ZIP, _NPY, _EXR = b"PK\x03\x04", b"\x93NUMPY", b"\x76\x2f\x31\x01"
_MOST_FRAME_BYTES = 1 << 30
_DEPTH_CHANNELS = ("z", "depth", "v")


class FrameSequence(ABC):
    count: int

    @abstractmethod
    def picture(self, number: int, view: View) -> Image.Image: ...

    def pictures(self, count: int, from_end: bool, view: View) -> Iterator[Image.Image]:
        """Yield the first or the last `count` frames, which must all have one size."""
        numbers = range(self.count)[-count:] if from_end else range(self.count)[:count]
        size = self.picture(0, view).size

        def checked(number: int) -> Image.Image:
            picture = self.picture(number, view)
            if picture.size != size:
                raise BadInput(
                    f"Frame {number} is {picture.width}x{picture.height}, and the first is "
                    f"{size[0]}x{size[1]}; give them all one size"
                )
            return picture

        return map_frames(checked, numbers, lambda _: size[0] * size[1])


def open_sequence(file: BinaryIO) -> FrameSequence | None:
    """Return the file's frames, or None if it is neither a ZIP nor a `.npy` array."""
    file.seek(0)
    start = file.read(8)
    if start.startswith(_ZIP):
        return _Archive(file)
    return _Array(file) if start.startswith(_NPY) else None


class _Archive(FrameSequence):
    def __init__(self, file: BinaryIO) -> None:
        self._zip = zipfile.ZipFile(file)
        self._names = frames_in_order(self._zip.namelist())
        self.count = len(self._names)

    def picture(self, number: int, view: View) -> Image.Image:
        name = self._names[number]
        if self._zip.getinfo(name).file_size > _MOST_FRAME_BYTES:
            raise BadInput(f"{name} is over {_MOST_FRAME_BYTES >> 30} GiB; scale it down")
        content = self._zip.read(name)
        if content.startswith(_NPY):
            return _picture_of(np.load(io.BytesIO(content), allow_pickle=False), view)
        if content.startswith(_EXR):
            return _picture_of(_read_exr(name, content), view)
        picture = read_still(io.BytesIO(content), view)
        if picture is None:
            raise BadInput(f"{name} is no image; export it again")
        return picture


class _Array(FrameSequence):
    """The frames along the first side of a `.npy` array."""

    def __init__(self, file: BinaryIO) -> None:
        file.seek(0)
        major, _ = np.lib.format.read_magic(file)
        formats = np.lib.format
        read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
        shape, is_transposed, dtype = read_header(file)
        # A last side of up to 4 is taken for channels, so three sides may also be one picture.
        has_channels = len(shape) > 2 and shape[-1] <= 4
        if dtype.kind not in "biuf" or len(shape) != (4 if has_channels else 3) or 0 in shape:
            raise BadInput(
                f"The array is {dtype} of shape {list(shape)}; save numbers as [frames, height, "
                "width] or [frames, height, width, channels]"
            )
        order = "F" if is_transposed else "C"
        self._frames = np.memmap(file, dtype, "r", file.tell(), shape, order)  # type: ignore[call-overload]
        self.count = shape[0]

    def picture(self, number: int, view: View) -> Image.Image:
        return _picture_of(self._frames[number], view)


def _picture_of(values: NDArray[Any], view: View) -> Image.Image:
    is_picture = values.ndim == 2 or (values.ndim == 3 and values.shape[2] <= 4)
    if not is_picture or values.dtype.kind not in "biuf":
        raise BadInput(
            f"A frame is {values.dtype} of shape {list(values.shape)}; save numbers as [height, "
            "width] or [height, width, channels]"
        )
    require_within_limit(values.shape[1], values.shape[0])
    picture = picture_of_array(np.asarray(values, values.dtype.newbyteorder("=")))
    if picture.mode == "RGBA":
        picture = picture.convert("RGB")
    return picture if view == "stored" else in_levels(picture)


def _read_exr(name: str, content: bytes) -> NDArray[Any]:
    """Return the depth in an EXR file, which programs store under various channels' names."""
    import OpenEXR  # Only these files need it.

    exr = OpenEXR.File(io.BytesIO(content), separate_channels=True)
    channels: dict[str, NDArray[Any]] = {
        channel: stored.pixels for channel, stored in exr.channels().items()
    }
    depths = [key for key in channels if key.rpartition(".")[2].lower() in _DEPTH_CHANNELS]
    if len(depths) > 1:  # A layer of normals or of motion has a Z too.
        depths = [key for key in depths if "depth" in key.lower() or key == "Z"]
    if len(depths) == 1:
        return channels[depths[0]]
    planes = [plane for key, plane in channels.items() if key != "A"]
    if planes and all(np.array_equal(planes[0], plane, equal_nan=True) for plane in planes):
        return planes[0]
    raise BadInput(
        f"{name} has the channels {', '.join(channels)}, and none of them is clearly depth; save "
        "it as one channel, and save pictures as PNG"
    )
