"""A recipe's files: the input that it starts from, and the MP4 or PNG that it ends as."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...jobs.db.database import Database
from ...jobs.storage import uploads
from ...jobs.storage.store import Store
from ...media.gate import check_clip, check_image, check_sound
from ...media.inputs import read_frames
from ...media.mp4 import Mp4Writer, Sound
from ...media.png import write_png
from ...spec.recipe import Recipe

Frames = NDArray[np.uint8]


def read_input(db: Database, store: Store, upload_id: str, recipe: Recipe) -> Frames:
    """The frames that condition, cropped to size. A short video gives fewer than are needed."""
    with tempfile.TemporaryFile() as file:
        uploads.fetch(db, store, upload_id, file)
        file.flush()
        shape = recipe.width, recipe.height, recipe.input_frames
        return read_frames(file, *shape, recipe.condition_video_keep)


def format_of(recipe: Recipe) -> tuple[str, str]:
    """The clip's file extension and media type."""
    return ("png", "image/png") if recipe.is_image else ("mp4", "video/mp4")


def write(recipe: Recipe, path: Path, chunks: Iterable[Frames], sound: Sound | None = None) -> None:
    if recipe.is_image:
        return write_png(path, np.concatenate(list(chunks)))
    picture = recipe.width, recipe.height, recipe.fps, recipe.crf, recipe.lossless
    with Mp4Writer(path, *picture, sound) as writer:
        for chunk in chunks:
            writer.write(chunk)


def check(recipe: Recipe, path: Path, sound: Sound | None = None) -> dict[str, Any]:
    """The job's `output.checks`."""
    if recipe.is_image:
        return check_image(path, recipe.width, recipe.height)
    checks = check_clip(path, recipe.width, recipe.height, recipe.num_frames, recipe.fps)
    return checks | (check_sound(path, recipe.sound_samples / sound.rate) if sound else {})
