"""Turns samples into episodes: a rollout's one clip, or the restyled cameras of a recording."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import av
import numpy as np
import pyarrow as arrow
from PIL import Image

from .....spec.actions import Actions
from ....episodes import videos
from ....episodes.description import STEPS_FILE, DatasetKind, VideoFormat
from ....episodes.tables import pieces_of, with_column
from ...destination import Destination
from ...samples import Sample
from ..parquet import table_of
from .dataset import NewEpisode
from .statistics import Levels
from .videos import ROLLOUT_CAMERA, EpisodeVideos, counted_frames, opened_episode, place_of

_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
_ROLLOUT_TYPES = {"action": arrow.list_(arrow.float32()), "timestamp": "float32"}


def rollout_episode(sample: Sample, made: EpisodeVideos) -> NewEpisode:
    """Return the episode of a clip with actions. No action follows the clip's last frame."""
    actions = np.array(Actions.model_validate_json(sample.actions).data, np.float32).tolist()
    steps = [
        {"action": action, "timestamp": number / sample.fps}
        | dict.fromkeys(_COUNTERS, 0)
        | {"frame_index": number}
        for number, action in enumerate(actions)
    ]
    return NewEpisode(
        kind=_kind_of_rollout(sample),
        row_id=sample.id,
        job_id=sample.job_id,
        steps=iter([table_of(steps, _ROLLOUT_TYPES)]),
        tasks={0: sample.prompt},
        videos={ROLLOUT_CAMERA: place_of(sample)},
        levels={ROLLOUT_CAMERA: made.levels_of(sample)},
        recorded_statistics={},
    )


@contextmanager
def restyled_episode(
    first: Sample, cameras: dict[str, Sample], made: EpisodeVideos, destination: Destination
) -> Iterator[NewEpisode]:
    """Yield the recorded episode that is attached to `first`, with these cameras replaced."""
    with ExitStack() as stack:
        archive, recorded = stack.enter_context(opened_episode(destination, first))
        levels, images = {}, {}
        for camera, sample in cameras.items():
            if camera in recorded.formats:
                levels[camera] = made.levels_of(sample)
            else:
                file = stack.enter_context(destination.open(sample.file_name))
                levels[camera] = Levels()
                clip = stack.enter_context(videos.reading(file))
                images[camera] = counted_frames(clip, levels[camera])
        pieces = pieces_of(
            stack.enter_context(archive.open(STEPS_FILE)), recorded.kind.steps_at_once
        )
        # With `num_frames`, a clip has only the start of its episode.
        length = min(sample.num_frames for sample in cameras.values())
        yield NewEpisode(
            kind=recorded.kind,
            row_id=first.group or first.id,
            job_id=first.job_id,
            steps=_steps_with_images(pieces, images, length),
            tasks=recorded.tasks,
            videos={camera: place_of(cameras.get(camera, first)) for camera in recorded.formats},
            levels=levels,
            recorded_statistics={
                camera: figures
                for camera, figures in recorded.statistics.items()
                if camera not in cameras
            },
        )


def _steps_with_images(
    pieces: Iterator[arrow.Table], images: dict[str, Iterator[av.VideoFrame]], length: int
) -> Iterator[arrow.Table]:
    """Yield the first `length` steps, with the frames of the cameras that are stored in them."""
    for piece in pieces:
        steps = piece.slice(0, length)
        for camera, frames in images.items():
            cells = [{"bytes": _as_png(next(frames)), "path": None} for _ in range(len(steps))]
            steps = with_column(steps, camera, cells)
        yield steps
        length -= len(steps)
        if length == 0:
            return


def _as_png(frame: av.VideoFrame) -> bytes:
    file = io.BytesIO()
    Image.fromarray(frame.to_ndarray(format="rgb24")).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _kind_of_rollout(sample: Sample) -> DatasetKind:
    def feature(dtype: str, *shape: int, **more: Any) -> dict[str, Any]:
        return {"dtype": dtype, "shape": list(shape), "names": None} | more

    actions, format = sample.recipe["actions"], VideoFormat()
    video_info = {
        "video.height": sample.height,
        "video.width": sample.width,
        "video.codec": format.codec,
        "video.fps": int(sample.fps),
        "video.pix_fmt": format.pix_fmt,
        "video.channels": 3,
        "video.is_depth_map": False,
        "has_audio": False,
    }
    axes = ["height", "width", "channels"]
    units = {"normalized": actions["stats"] is None}
    features = {
        ROLLOUT_CAMERA: feature(
            "video", sample.height, sample.width, 3, names=axes, info=video_info
        ),
        "action": feature("float32", actions["width"], info=units),
        "timestamp": feature("float32", 1),
        **{name: feature("int64", 1) for name in _COUNTERS},
    }
    return DatasetKind(fps=int(sample.fps), robot_type=actions["domain_name"], features=features)
