"""Frame sizes: NVIDIA's named tiers, and explicit `WxH`."""

import re
from typing import Literal

AspectRatio = Literal["16:9", "4:3", "1:1", "3:4", "9:16"]
Fit = Literal[
    "crop", "shrink", "scene", "control", "levels", "cubic_scene", "cubic_image", "blur", "depth"
]
"""How an input's frames get their size. `shrink` scales them whole, and the others crop them,
unless they are to be stretched.

`scene` is for deriving a control, and `control` for a given one, whose colours are data and so are
not converted. `levels` is a control whose pixels are never blended either. The last four always
stretch, with the filters of NVIDIA's causal models: for a scene, a first frame and two controls.
"""

GRID = 16
MAX_SIDE = 4096

_LANDSCAPE = {
    "256p": {"16:9": (320, 192), "4:3": (320, 256), "1:1": (256, 256)},
    "480p": {"16:9": (832, 480), "4:3": (736, 544), "1:1": (640, 640)},
    "720p": {"16:9": (1280, 720), "4:3": (1104, 832), "1:1": (960, 960)},
}


def _with_portrait(sizes: dict[str, tuple[int, int]]) -> dict[str, tuple[int, int]]:
    return {**sizes, "9:16": sizes["16:9"][::-1], "3:4": sizes["4:3"][::-1]}


TIERS = {tier: _with_portrait(sizes) for tier, sizes in _LANDSCAPE.items()}
ACTION_TIERS = TIERS | {
    "704p": _with_portrait({"16:9": (1280, 704), "4:3": (1088, 832), "1:1": (960, 960)})
}
_RATIOS: dict[AspectRatio, float] = {
    "16:9": 16 / 9,
    "4:3": 4 / 3,
    "1:1": 1,
    "3:4": 3 / 4,
    "9:16": 9 / 16,
}


def frame_size(size: str, aspect_ratio: AspectRatio | None = None) -> tuple[int, int]:
    """Return the width and height in pixels. A ValueError says what is wrong with `size`."""
    if size in TIERS:
        return TIERS[size][aspect_ratio or "16:9"]
    match = re.fullmatch(r"([0-9]{1,9})[x\N{MULTIPLICATION SIGN}]([0-9]{1,9})", size)
    if not match:
        raise ValueError(f"is not a size; use WIDTHxHEIGHT, as in 832x480, or {', '.join(TIERS)}")
    width, height = int(match[1]), int(match[2])
    if not (min(width, height) >= GRID and max(width, height) <= MAX_SIDE):
        raise ValueError(f"is out of range; each side must be from {GRID} to {MAX_SIDE} pixels")
    if width % GRID or height % GRID:
        nearest = "x".join(str((side + GRID // 2) // GRID * GRID) for side in (width, height))
        raise ValueError(f"is off the grid; sides must be multiples of {GRID}, such as {nearest}")
    if aspect_ratio not in (None, nearest_ratio(width, height)):
        raise ValueError(
            f"does not have aspect_ratio {aspect_ratio}; leave aspect_ratio out, "
            f"or use it with a size of {', '.join(TIERS)}"
        )
    return width, height


def nearest_canvas(tier: dict[str, tuple[int, int]], width: int, height: int) -> tuple[int, int]:
    """Return the size of a tier that is nearest in shape, by NVIDIA's measure."""
    return min(tier.values(), key=lambda size: abs(size[1] / size[0] - height / width))


def tier_for(width: int, height: int) -> str:
    """Return the tier on which NVIDIA's framework trains with an input of this size."""
    shorter = min(width, height)
    if shorter <= 256:
        return "256p"
    return "480p" if shorter <= 640 else "720p"


def nearest_ratio(width: int, height: int) -> AspectRatio:
    return min(_RATIOS, key=lambda name: abs(_RATIOS[name] - width / height))
