"""Turns a simulator's own numbers into the controls and masks that the model takes.

NVIDIA's depth controls come from Video Depth Anything, which gives inverse depth. Its pipeline
scales that over the whole clip, with the nearest point white and the farthest black.
"""

import colorsys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..spec.frames import Pixels
from .inputs import BadInput, ReadTask
from .stills import BLENDED, in_levels

Values = NDArray[Any]
Converter = Callable[[Values], NDArray[np.uint8]]

# A codec leaves a grey picture with a little colour.
_GREY_WITHIN_LEVELS = 8
_CARLA_METRES_A_STEP = 1000 / (2**24 - 1)
# A few stray pixels of a sensor would otherwise set the scale for the whole clip.
_STRAY_PERCENT = 0.1
# No palette of classes is this dark, but ids in a colour channel are.
_DARKEST_COLORS = 48
_MOST_BOUNDARY_SHARE = 0.5
_GOLDEN_RATIO = 0.6180339887498949
_SATURATIONS, _BRIGHTNESSES = (0.9, 0.55), (1.0, 0.75, 0.5)


def pixels_of(pictures: list[Image.Image]) -> Pixels:
    """Say what a file's pixels hold, from some of its pictures as they are stored."""
    if pictures[0].mode == "L":
        return "one_channel"
    if pictures[0].mode != "RGB":
        return "deep"
    return "grey_in_color" if all(map(_is_grey, pictures)) else "color"


def converter_for(task: ReadTask, pictures: Callable[[], Iterator[Image.Image]]) -> Converter:
    """Check that a file can be what it claims, and return what converts a frame of it to RGB.

    Each call of `pictures` reads the clip anew, since a scale may take a pass of its own.
    """
    if task.conversion == "mask":
        return _mask_converter(pictures())
    first = next(pictures())
    if task.conversion == "colors":
        _require_colors(first)
        return _as_levels
    if task.conversion == "grey":
        if pixels_of([first]) in ("color", "deep"):
            raise BadInput("The depth is no 8-bit grey picture; set its format")
        return _as_levels
    if task.conversion == "ids":
        _require_ids(first)
        return _color_ids
    distances = _carla_distances if task.conversion == "carla" else _metric_distances
    _require_depth(first, is_packed=task.conversion == "carla")
    if task.depth_range:
        near, far = task.depth_range
    else:
        near, far = _depth_range(distances(np.asarray(picture)) for picture in pictures())
    return lambda values: _draw_depth(distances(values), near, far)


def _as_levels(values: Values) -> NDArray[np.uint8]:
    return np.asarray(in_levels(Image.fromarray(values)))


def _is_grey(picture: Image.Image) -> bool:
    spread = np.ptp(np.asarray(picture)[::2, ::2], axis=2)
    return bool(np.percentile(spread, 99) <= _GREY_WITHIN_LEVELS)


def _require_depth(picture: Image.Image, *, is_packed: bool) -> None:
    has_color = pixels_of([picture]) == "color"
    if is_packed and (not has_color or picture.info.get(BLENDED)):
        raise BadInput(
            "The depth is not packed as CARLA packs it, in three channels without loss; save its "
            "raw frames as PNG, or give another format"
        )
    if has_color and not is_packed:
        raise BadInput("The depth has colours, so it holds no distances; give another format")


def _metric_distances(values: Values) -> Values:
    return (values[..., 0] if values.ndim == 3 else values).astype(np.float32)


def _carla_distances(values: Values) -> Values:
    return (_unpacked(values) * _CARLA_METRES_A_STEP).astype(np.float32)


def _unpacked(values: Values) -> Values:
    """Join red, green and blue into one number, with red as its lowest byte."""
    number: Values = values.astype(np.int32) @ np.array([1, 1 << 8, 1 << 16], np.int32)
    return number


def _depth_range(frames: Iterable[Values]) -> tuple[float, float]:
    near, far = np.inf, 0.0
    for distances in frames:
        sample = distances[::2, ::2]
        measured = sample[np.isfinite(sample) & (sample > 0)]
        if measured.size:
            nearest, farthest = np.percentile(measured, [_STRAY_PERCENT, 100 - _STRAY_PERCENT])
            near, far = min(near, float(nearest)), max(far, float(farthest))
    if far == 0:
        raise BadInput("The depth has no distance above 0; save distances from the camera")
    if near == far:
        raise BadInput(f"The depth is {near:g} everywhere, so it shows no scene; check its export")
    return near, far


def _draw_depth(distances: Values, near: float, far: float) -> NDArray[np.uint8]:
    """Draw inverse depth. Zero and NaN mean that nothing was hit, and so are drawn as far."""
    inverse = 1 / np.where(distances > 0, distances, np.inf).clip(near)
    share = (inverse - 1 / far) / (1 / near - 1 / far)
    return _in_three_channels((share.clip(0, 1) * 255).round())


def _require_colors(picture: Image.Image) -> None:
    brightest = int(np.asarray(in_levels(picture)).max())
    if 0 < brightest < _DARKEST_COLORS:
        raise BadInput(
            f"The segmentation is nowhere brighter than {brightest} of 255, so it looks like class "
            "ids; set its format to ids"
        )


def _require_ids(picture: Image.Image) -> None:
    ids = _ids_of(np.asarray(picture))
    is_whole = ids.dtype.kind != "f" or np.array_equal(ids, ids.round())
    boundaries = np.mean(ids[:, 1:] != ids[:, :-1])
    if picture.info.get(BLENDED) or not is_whole or boundaries > _MOST_BOUNDARY_SHARE:
        raise BadInput(
            "The segmentation's values are blended, so they are no class ids; save it without "
            "loss, as PNG frames or FFV1, or set its format to colors"
        )


def _ids_of(values: Values) -> Values:
    if values.ndim == 2:
        return values
    is_grey = (values[..., 0] == values[..., 1]) & (values[..., 1] == values[..., 2])
    return np.where(is_grey, values[..., 0], _unpacked(values))


def _color_ids(values: Values) -> NDArray[np.uint8]:
    ids, places = np.unique(_ids_of(values), return_inverse=True)
    colors = np.array([_color_of(int(number)) for number in ids], np.uint8)
    return colors[places.reshape(values.shape[:2])]


def _color_of(number: int) -> list[int]:
    """Return an id's fixed colour. Neighbouring ids get distant hues, and 0 is black."""
    if number == 0:
        return [0, 0, 0]
    hue = number * _GOLDEN_RATIO % 1
    saturation = _SATURATIONS[number % len(_SATURATIONS)]
    brightness = _BRIGHTNESSES[number % len(_BRIGHTNESSES)]
    return [round(255 * level) for level in colorsys.hsv_to_rgb(hue, saturation, brightness)]


def _mask_converter(pictures: Iterator[Image.Image]) -> Converter:
    """White is 255, or 1 in a mask that holds only 0 and 1."""
    brightest = max(float(np.asarray(picture).max()) for picture in pictures)
    if brightest != 1 and not brightest >= 128:
        raise BadInput(
            f"The mask is nowhere brighter than {brightest:g}, so it would keep nothing; paint "
            "what is to stay white"
        )
    return partial(_draw_mask, brightest / 2)


def _draw_mask(threshold: float, values: Values) -> NDArray[np.uint8]:
    levels = values.max(axis=2) if values.ndim == 3 else values
    return _in_three_channels(np.where(levels > threshold, 255, 0))


def _in_three_channels(levels: Values) -> NDArray[np.uint8]:
    return np.dstack([levels.astype(np.uint8)] * 3)
