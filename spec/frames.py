"""What simulators write in place of a video: numbered frames, distances and class ids."""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Literal

from .errors import InvalidRequest

FRAME_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".exr", ".npy")

Pixels = Literal["color", "grey_in_color", "one_channel", "deep"]
"""What a file's pixels hold. `grey_in_color` has three equal channels, as in most grey videos.
`one_channel` is 8 bits of grey or a palette's indexes, and `deep` is one channel of more bits."""
Conversion = Literal["grey", "metric", "carla", "ids", "colors", "mask"]
"""What a file's own numbers mean, and so how they become the picture that the model takes.
`grey` and `colors` are such a picture already, which is only checked."""


def frames_in_order(names: Iterable[str]) -> list[str]:
    """Return the names of the frames among a folder's files, in the order of their numbers.

    Raises `InvalidRequest` unless they are one series, whose numbers rise in equal steps.
    """
    frames = sorted(filter(_is_frame, names))
    if not frames:
        raise InvalidRequest(f"The folder has no frame; those end in {', '.join(FRAME_SUFFIXES)}")
    parts = {name: re.split(r"([0-9]+)", name) for name in frames}
    first = parts[frames[0]]
    counter = None
    for name in frames[1:]:
        differing = _differing_numbers(first, parts[name])
        if differing is None or len(differing) != 1 or counter not in (None, differing[0]):
            raise InvalidRequest(
                f"{frames[0]} and {name} are not frames of one series; give each series a folder, "
                "with names that differ only in one number"
            )
        counter = differing[0]
    if counter is None:
        return frames
    numbers = {name: int(parts[name][counter]) for name in frames}
    frames.sort(key=numbers.__getitem__)
    step = min(numbers[later] - numbers[earlier] for earlier, later in pairwise(frames))
    for earlier, later in pairwise(frames):
        if numbers[later] == numbers[earlier]:
            raise InvalidRequest(f"{earlier} and {later} have the same number; remove one")
        if step and numbers[later] - numbers[earlier] != step:
            raise InvalidRequest(
                f"A frame is missing between {earlier} and {later}; add it, or number them anew"
            )
    return frames


def _is_frame(name: str) -> bool:
    path = PurePosixPath(name)
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return path.suffix.lower() in FRAME_SUFFIXES and not is_hidden


def _differing_numbers(first: list[str], second: list[str]) -> list[int] | None:
    """Return where two split names differ, or None if they differ in more than their numbers."""
    if first[::2] != second[::2]:
        return None
    return [place for place in range(1, len(first), 2) if first[place] != second[place]]
