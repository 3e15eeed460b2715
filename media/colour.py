"""Brings a picture into the sRGB that the model was trained on, from what its file says.

Primaries and transfer functions are named by their numbers in ITU-T H.273, as in video streams,
AVIF, HEIC and PNG's cICP chunk.
"""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

Chromaticities = tuple[float, ...]
"""The x and y of white, red, green and blue."""
Floats = NDArray[np.floating[Any]]

_UNSPECIFIED, _BT2020 = 2, 9
_D65, _P3 = (0.3127, 0.3290), (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
_SRGB = (*_D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
# The primaries of standard-definition video are so near to sRGB's that FFmpeg leaves them too.
_PRIMARIES = {
    _BT2020: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
}
_GAMMAS = {5: 2.8, 8: 1.0, 17: 2.6}
_PQ, _HLG = 16, 18
# ITU-R BT.2408 puts paper white at 203 nits, on an HLG display whose peak is 1,000.
_WHITE_NITS, _HLG_PEAK_NITS, _HLG_GAMMA = 203, 1000, 1.2
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
# HDR light up to this share of white is kept exactly, and all above it is squeezed into the rest.
_KNEE = 0.8
_TOP_LEVEL = 65535
_ROWS_AT_ONCE = 128
# A profile describes a picture in its own kind of colour, without any alpha.
_PROFILE_MODES = {"CMYK": "CMYK", "L": "L", "LA": "L"}


@dataclass(frozen=True)
class Colours:
    """What a picture's levels mean. The default is sRGB."""

    primaries: Chromaticities = _SRGB
    gamma: float | None = None
    hdr: int | None = None

    @classmethod
    def coded(cls, primaries: int, transfer: int) -> Self:
        """Read H.273's numbers. The usual curves of SDR video count as sRGB's, as on a computer."""
        hdr = transfer if transfer in (_PQ, _HLG) else None
        if hdr and primaries == _UNSPECIFIED:
            primaries = _BT2020
        return cls(_PRIMARIES.get(primaries, _SRGB), _GAMMAS.get(transfer), hdr)

    @property
    def is_srgb(self) -> bool:
        return self == Colours()

    def in_srgb(self, pixels: NDArray[Any]) -> NDArray[np.uint8]:
        """Convert `[height, width, 3]` of 8 or 16 bits. Colours outside sRGB are clipped."""
        light_of = _light_of_levels(self.gamma, self.hdr)[
            :: _TOP_LEVEL // np.iinfo(pixels.dtype).max
        ]
        matrix, converted = _matrix_to_srgb(self.primaries), np.empty(pixels.shape, np.uint8)
        for top in range(0, len(pixels), _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            light = light_of[pixels[rows]]
            if self.hdr == _HLG:  # Its levels are the scene's light, which a display darkens.
                gain = (light @ _BT2020_LUMINANCE) ** (_HLG_GAMMA - 1)
                light *= gain[..., None] * (_HLG_PEAK_NITS / _WHITE_NITS)
            light = light @ matrix.T
            if self.hdr:
                light = _tone_mapped(light)
            converted[rows] = _srgb_levels()[
                (light.clip(0, 1) * _TOP_LEVEL + 0.5).astype(np.uint16)
            ]
        return converted


def through_profile(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Return the image in RGB, converted from its ICC profile if it has one."""
    colours = _in_mode(image, _PROFILE_MODES.get(image.mode, "RGB"))
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers ignore a broken profile too.
            srgb = ImageCms.createProfile("sRGB")
            converted = ImageCms.profileToProfile(
                colours, io.BytesIO(profile), srgb, outputMode="RGB"
            )
            colours = converted or colours
    return _in_mode(colours, "RGB")


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    """Convert an image. Pillow would copy one that has the mode already."""
    return image if image.mode == mode else image.convert(mode)


def on_white(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    opaque = Image.new("RGB", colours.size, "white")
    opaque.paste(colours, mask=alpha)
    return opaque


def _tone_mapped(light: Floats) -> Floats:
    """Squeeze HDR highlights under white. The channels are scaled alike, which keeps the hue."""
    over = np.maximum(light.max(axis=-1, keepdims=True) - _KNEE, 0)
    squeezed = (1 - _KNEE) * over / (over + 1 - _KNEE)
    scaled: Floats = light * ((_KNEE + squeezed) / (_KNEE + over))
    return scaled


@cache
def _light_of_levels(gamma: float | None, hdr: int | None) -> Floats:
    """Return the linear light of each 16-bit level, where white is 1."""
    curves: dict[int | None, Callable[[Floats], Floats]] = {_PQ: _from_pq, _HLG: _from_hlg}
    signal = np.linspace(0, 1, _TOP_LEVEL + 1)
    light = signal**gamma if gamma else curves.get(hdr, _from_srgb)(signal)
    return light.astype(np.float32)


def _from_srgb(signal: Floats) -> Floats:
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _from_pq(signal: Floats) -> Floats:
    """Convert a PQ signal to light. The constants of this and of HLG are those of ITU-R BT.2100."""
    power = signal ** (32 / 2523)
    ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
    light: Floats = ratio ** (8192 / 1305) * (10_000 / _WHITE_NITS)
    return light


def _from_hlg(signal: Floats) -> Floats:
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


@cache
def _srgb_levels() -> NDArray[np.uint8]:
    """Return the 8-bit level of each of 65,536 amounts of light."""
    midpoints = _from_srgb((np.arange(255) + 0.5) / 255)
    return np.searchsorted(midpoints, np.linspace(0, 1, _TOP_LEVEL + 1)).astype(np.uint8)


def _matrix_to_srgb(primaries: Chromaticities) -> Floats:
    """Return the matrix from these primaries to sRGB's. Its rows sum to 1, so white stays white."""
    matrix = np.linalg.solve(_matrix_to_xyz(_SRGB), _matrix_to_xyz(primaries))
    balanced: Floats = matrix / matrix.sum(axis=1, keepdims=True)
    return balanced.astype(np.float32)


def _matrix_to_xyz(primaries: Chromaticities) -> Floats:
    x, y = np.reshape(primaries, (4, 2)).T
    columns = np.stack([x / y, np.ones(4), (1 - x - y) / y])
    matrix: Floats = columns[:, 1:] * np.linalg.solve(columns[:, 1:], columns[:, 0])
    return matrix
