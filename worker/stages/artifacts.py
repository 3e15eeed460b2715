"""The files that a recipe makes, and how each is written from the decoded streams and checked."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...media.gate import check_clip, check_image, check_sound
from ...media.mp4 import Mp4Writer, Sound
from ...media.png import write_png
from ...spec.card import ModelCard
from ...spec.job import VIDEO
from ...spec.recipe import Recipe

Streams = Mapping[str, Iterable[NDArray[Any]]]
"""The chunks of each decoded stream. They may be read once, in the order of `decoded_streams`."""


class Writer(Protocol):
    extension: str
    content_type: str

    def write(self, path: Path, streams: Streams) -> None: ...

    def check(self, path: Path) -> dict[str, Any]:
        """Raise `InvalidClip`, or return what to add to the job's `output.checks`."""


def writers_for(recipe: Recipe, card: ModelCard) -> dict[str, Writer]:
    """A writer for each of the recipe's artifacts, by name."""
    if recipe.is_image:
        return {VIDEO: _Png(recipe)}
    sound = card.architecture.sound if recipe.sound_samples else None
    return {VIDEO: _Mp4(recipe, sound.sampling_rate if sound else None)}


@dataclass
class _Png:
    recipe: Recipe
    extension = "png"
    content_type = "image/png"

    def write(self, path: Path, streams: Streams) -> None:
        write_png(path, np.concatenate(list(streams["video"])))

    def check(self, path: Path) -> dict[str, Any]:
        return check_image(path, self.recipe.width, self.recipe.height)


@dataclass
class _Mp4:
    recipe: Recipe
    sampling_rate: int | None
    extension = "mp4"
    content_type = "video/mp4"

    def write(self, path: Path, streams: Streams) -> None:
        recipe, sound = self.recipe, None
        if self.sampling_rate:
            sound = Sound(np.concatenate(list(streams["sound"]), axis=1), self.sampling_rate)
        picture = recipe.width, recipe.height, recipe.fps, recipe.crf, recipe.lossless
        with Mp4Writer(path, *picture, sound) as writer:
            for chunk in streams["video"]:
                writer.write(chunk)

    def check(self, path: Path) -> dict[str, Any]:
        checks = check_clip(path, *self.recipe.shape, self.recipe.fps)
        if self.sampling_rate:
            checks |= check_sound(path, self.recipe.sound_samples / self.sampling_rate)
        return checks
