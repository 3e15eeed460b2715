"""The files that a recipe makes, and how each is written from the decoded streams and checked."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...media.gate import EarlyDecoder, InvalidClip, check_clip, check_image, check_sound
from ...media.mosaic import side_by_side
from ...media.mp4 import Mp4Writer, Sound
from ...media.png import write_png
from ...spec.actions import Actions
from ...spec.card import ModelCard
from ...spec.job import ACTIONS, POSTER, VIDEO
from ...spec.mosaic import Mosaic
from ...spec.recipe import ActionRecipe, Recipe
from ..running_job import PreparedClip
from .pipe import clip_streams

Streams = Mapping[str, Iterable[NDArray[Any]]]
"""The pieces of each decoded stream, which may be read once.

A chain sends its streams chunk by chunk, and waits for its video to be read. So the video's writer
goes first, and may read another stream to its end only in a job of one chunk. The writers of
several cameras must run at the same time, and before any other.
"""


class ArtifactWriter(Protocol):
    """Writes and checks one kind of artifact."""

    extension: str
    content_type: str

    def write(self, path: Path, streams: Streams) -> None: ...

    def check(self, path: Path) -> dict[str, Any]:
        """Raise `InvalidClip`, or return what to add to the job's `output.checks`."""


def writers_for(
    recipe: Recipe, card: ModelCard, prepared: Mapping[str, PreparedClip]
) -> dict[str, ArtifactWriter]:
    """Return a writer for each of the recipe's artifacts, by name.

    `prepared` holds the derived controls by the time that the video has been written.
    """
    if recipe.is_image:
        return {VIDEO: _Png(recipe)}
    sound = card.architecture.sound if recipe.sound_samples else None
    writers: dict[str, ArtifactWriter] = {}
    if recipe.views:
        cameras = {name: _Mp4(recipe, recipe.output_size, name) for name in clip_streams(recipe)}
        mosaic = _SideBySide(recipe, recipe.video_size, cameras=list(cameras.values()))
        writers = {**cameras, VIDEO: mosaic, POSTER: _Poster(mosaic)}
    elif "video" in recipe.decoded_streams:
        clip = _Mp4(
            recipe, recipe.output_size, sampling_rate=sound.sampling_rate if sound else None
        )
        writers[VIDEO] = clip
        writers[POSTER] = _Poster(clip)
    if recipe.actions:
        writers[ACTIONS] = _ActionList(recipe.actions, recipe.num_frames - 1)
    for control in recipe.controls:
        if control.preset:
            writers[control.name] = _DerivedControl(recipe, control.name, prepared)
    return writers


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
    size: tuple[int, int]
    stream: str = "video"
    sampling_rate: int | None = None
    path: Path | None = None
    first_frame: NDArray[np.uint8] | None = None
    _early: EarlyDecoder | None = None
    extension = "mp4"
    content_type = "video/mp4"

    def write(self, path: Path, streams: Streams) -> None:
        recipe, sound = self.recipe, None
        if self.sampling_rate:
            sound = Sound(np.concatenate(list(streams["sound"]), axis=1), self.sampling_rate)
        self.path, (width, height) = path, self.size
        self._early = EarlyDecoder(width, height)
        with Mp4Writer(
            path, width, height, recipe.fps, recipe.crf, recipe.lossless, sound, self._early.add
        ) as writer:
            for frames in streams[self.stream]:
                if self.first_frame is None:
                    self.first_frame = frames[:1].copy()
                writer.write(frames)

    def check(self, path: Path) -> dict[str, Any]:
        recipe = self.recipe
        checks = check_clip(path, *self.size, recipe.num_frames, recipe.fps, self._early)
        if self.sampling_rate:
            checks |= check_sound(path, self.recipe.sound_samples / self.sampling_rate)
        return checks


@dataclass
class _SideBySide(_Mp4):
    """Shows the cameras together. It reads their files, since their frames do not come together."""

    cameras: Sequence[_Mp4] = ()

    def write(self, path: Path, streams: Streams) -> None:
        clips = [camera.path for camera in self.cameras if camera.path]
        if len(clips) == 1:
            shutil.copyfile(clips[0], path)
            self.first_frame = self.cameras[0].first_frame
            return
        with closing(side_by_side(clips, Mosaic.of(len(clips), self.recipe.output_size))) as frames:
            super().write(path, {self.stream: frames})


@dataclass
class _Poster:
    clip: _Mp4
    extension = "jpg"
    content_type = "image/jpeg"

    def write(self, path: Path, streams: Streams) -> None:
        assert self.clip.first_frame is not None
        Image.fromarray(self.clip.first_frame[0]).save(path, "JPEG", quality=85)

    def check(self, path: Path) -> dict[str, Any]:
        return {}


@dataclass
class _DerivedControl:
    recipe: Recipe
    name: str
    prepared: Mapping[str, PreparedClip]
    extension = "mp4"
    content_type = "video/mp4"

    def write(self, path: Path, streams: Streams) -> None:
        with self.prepared[self.name].file as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)

    def check(self, path: Path) -> dict[str, Any]:
        check_clip(path, *self.recipe.shape, self.recipe.fps, self.prepared[self.name].decoded)
        return {}


@dataclass
class _ActionList:
    recipe: ActionRecipe
    count: int
    extension = "json"
    content_type = "application/json"

    def write(self, path: Path, streams: Streams) -> None:
        recipe = self.recipe
        rows = recipe.given or self._predicted(streams)  # Given ones come back as they were sent.
        actions = Actions(
            data=rows,
            shape=(len(rows), len(rows[0])),
            domain_name=recipe.domain_name,
            normalized=recipe.stats is None,
        )
        path.write_text(actions.model_dump_json())

    def check(self, path: Path) -> dict[str, Any]:
        found = len(Actions.model_validate_json(path.read_bytes()).data)
        if found != self.count:
            raise InvalidClip(f"the job has {found} actions, not {self.count}")
        return {}

    def _predicted(self, streams: Streams) -> list[list[float]]:
        values, stats = np.concatenate(list(streams["actions"])), self.recipe.stats
        if not np.isfinite(values).all():
            raise InvalidClip("the model's actions are not all finite numbers")
        rows: list[list[float]] = values.tolist()
        return stats.denormalize(rows) if stats else rows
