"""LeRobot v3: each clip is an episode, with its actions in a table of frames.

The clips and their records are kept as in a VideoFolder, and each episode's video is made from its
clip. Episodes and frames are numbered without gaps, so every export writes the tables afresh.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import av
import numpy as np
import pyarrow as arrow
from numpy.typing import NDArray

from ....spec.actions import Actions
from ....spec.job import Failure
from ..destination import new_draft
from ..samples import File, Sample, to_json
from .parquet import Tables
from .writer import FormatWriter, Workspace

_CAMERA = "observation.images.camera"

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_ONLY_FILE = "chunk-000/file-000.parquet"
_FRAMES, _EPISODES = f"data/{_ONLY_FILE}", f"meta/episodes/{_ONLY_FILE}"
_TASKS = "meta/tasks.parquet"
_VIDEOS_MADE = ".reelq-episodes"
"""The folder that lists each video with the clip that it was made from, so none is made twice."""
_FRAMES_PER_ROW_GROUP = 10_000
_FRAME_TYPES = {"action": arrow.list_(arrow.float32()), "timestamp": "float32"}
_EPISODE_TYPES = {"tasks": arrow.list_(arrow.string()), "row_id": "string", "job_id": "string"}
_COUNTERS = ("frame_index", "episode_index", "index", "task_index")
# LeRobot reads the tasks with pandas, and expects their text to be the index.
_TASKS_AS_PANDAS = {
    "index_columns": ["task"],
    "columns": [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": stored,
            "metadata": None,
        }
        for name, kind, stored in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ],
}
_PIXEL_FORMAT = "yuv420p"
_PERCENTILES = (1, 10, 50, 90, 99)
# LeRobot's own videos have a keyframe every second frame.
_ENCODER_OPTIONS = {"g": "2", "bf": "0", "crf": "15", "preset": "veryfast"}
_COLOUR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")
_SAMPLED_PIXELS = 128


class _EpisodeKind(NamedTuple):
    """What all episodes of a dataset must have in common."""

    width: int
    height: int
    fps: float
    domain_name: str
    values: int
    normalized: bool

    def __str__(self) -> str:
        units = "normalised" if self.normalized else "real"
        actions = f"{units} {self.domain_name} actions of {self.values} values"
        return f"{self.width}x{self.height} at {self.fps:g} fps with {actions}"


class _EpisodeVideo(NamedTuple):
    """The video of an episode, and the clip that it was made from."""

    clip_sha256: str
    sha256: str
    levels: list[list[int]]
    """For each colour channel, a histogram of its 256 levels."""


class LeRobot(FormatWriter):
    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._kind: _EpisodeKind | None = None
        self._tasks: dict[str, int] = {}
        self._episodes = self._frames = 0
        self._tables = Tables(self._lists)
        self._levels = np.zeros((3, 256), np.int64)
        # Exact percentiles need all values, so each column of each feature is kept in a file.
        self._values: dict[tuple[str, int], IO[bytes]] = defaultdict(self._new_file)

    def listed(self) -> Iterator[Sample]:
        for sample in super().listed():
            self._kind = self._kind or _kind_of(sample)
            yield sample

    def refusal(self, sample: Sample) -> Failure | None:
        kind = _kind_of(sample)
        if kind is None:
            return Failure(code="no_actions", message="A LeRobot episode needs an action_mode")
        if kind.fps % 1:
            message = f"LeRobot needs whole fps, not {kind.fps:g}"
            return Failure(code="other_format", message=message)
        self._kind = self._kind or kind
        if kind != self._kind:
            message = f"It is {kind}, and this folder's dataset is {self._kind}"
            return Failure(code="other_format", message=message)
        return None

    def derived_files(self, sample: Sample) -> list[str]:
        return [self._video_path(sample), _FRAMES, _EPISODES, _TASKS]

    def write(self, group: int, samples: list[Sample]) -> list[File]:
        videos = self._make_videos(group, samples)
        episodes, frames = [], []
        for sample in samples:
            levels = np.array(videos[self._video_path(sample)].levels)
            episode, episode_frames = self._add_episode(group, sample, levels)
            episodes.append(episode)
            frames += episode_frames
            # A row group is what LeRobot reads at once, and this bounds the export's memory too.
            if len(frames) >= _FRAMES_PER_ROW_GROUP or sample is samples[-1]:
                self._tables.append(_FRAMES, frames, _FRAME_TYPES)
                self._tables.append(_EPISODES, episodes, _EPISODE_TYPES)
                episodes, frames = [], []
        video_files = [File(path, video.sha256) for path, video in videos.items()]
        return super().write(group, samples) + video_files

    def finish(self) -> list[File]:
        super().finish()
        if self._kind is None:
            return []
        if self._tasks:
            tasks = [{"task_index": index, "task": task} for task, index in self._tasks.items()]
            types = {"task_index": "int64", "task": "string"}
            self._tables.append(_TASKS, tasks, types, {"pandas": json.dumps(_TASKS_AS_PANDAS)})
        documents = {
            "meta/stats.json": self._statistics_of_all(),
            "meta/info.json": _info(self._kind, self._episodes, self._frames, len(self._tasks)),
        }
        for name, document in documents.items():
            self._lists[name].write(json.dumps(document, indent=2).encode())
        names = self._tables.close() + list(documents)
        return [File(name, self._lists.digest(name)) for name in names]

    def _video_path(self, sample: Sample) -> str:
        chunk = self.group_of(sample.row_number)
        return (
            f"videos/{_CAMERA}/{_FILE.format(chunk_index=chunk, file_index=sample.row_number)}.mp4"
        )

    def _make_videos(self, group: int, samples: list[Sample]) -> dict[str, _EpisodeVideo]:
        """Make the videos that are missing or outdated, and return all by their paths."""
        name, known = f"{_VIDEOS_MADE}/{group:04d}.json", {}
        with suppress(ValueError, TypeError, AttributeError):
            listed = json.loads(self._destination.read(name))
            known = {path: _EpisodeVideo(*video) for path, video in listed.items()}

        def make(sample: Sample) -> tuple[str, _EpisodeVideo]:
            path = self._video_path(sample)
            video = known.get(path)
            is_current = video and video.clip_sha256 == sample.sha256
            if video and is_current and self._destination.digest(path) == video.sha256:
                return path, video
            draft = new_draft()
            with self._destination.open(sample.file_name) as clip:
                levels = _encode(clip, self._destination.local(draft), int(sample.fps))
            video = _EpisodeVideo(
                sample.sha256, str(self._destination.digest(draft)), levels.tolist()
            )
            self._destination.move(draft, path)
            return path, video

        videos = dict(self._scratch.map(make, samples))
        if videos != known:
            self._destination.write(name, to_json(videos).encode())
        return videos

    def _add_episode(
        self, group: int, sample: Sample, levels: NDArray[np.int64]
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Return the episode's entry and its frames. No action follows a clip's last frame."""
        video = f"videos/{_CAMERA}"
        actions = np.array(Actions.model_validate_json(sample.actions).data, np.float32)
        length = len(actions)
        task = self._tasks.setdefault(sample.prompt, len(self._tasks))
        features: dict[str, NDArray[Any]] = {
            "action": actions,
            "timestamp": (np.arange(length) / sample.fps).astype(np.float32),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, self._episodes),
            "index": np.arange(length) + self._frames,
            "task_index": np.full(length, task),
        }
        statistics = {_CAMERA: _pixel_statistics(levels) | {"count": [length]}}
        for name, values in features.items():
            columns = values.reshape(length, -1).astype(np.float64)
            statistics[name] = _statistics(columns)
            for number, column in enumerate(columns.T):
                self._values[name, number].write(column.tobytes())
        episode = {
            "episode_index": self._episodes,
            "tasks": [sample.prompt],
            "length": length,
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + length,
            "data/chunk_index": 0,
            "data/file_index": 0,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
            f"{video}/chunk_index": group,
            f"{video}/file_index": sample.row_number,
            f"{video}/from_timestamp": 0.0,
            f"{video}/to_timestamp": length / sample.fps,
            "row_id": sample.id,
            "job_id": sample.job_id,
        }
        for name, figures in statistics.items():
            episode |= {f"stats/{name}/{figure}": value for figure, value in figures.items()}
        self._episodes += 1
        self._frames += length
        self._levels += levels
        frames = zip(*(values.tolist() for values in features.values()), strict=True)
        return episode, [dict(zip(features, frame, strict=True)) for frame in frames]

    def _statistics_of_all(self) -> dict[str, Any]:
        if not self._frames:
            return {}
        statistics: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        for (name, _), file in self._values.items():
            file.seek(0)
            column = np.frombuffer(file.read(), np.float64)
            for figure, [value] in _statistics(column[:, None]).items():
                statistics[name][figure].append(value)
        statistics[_CAMERA] = _pixel_statistics(self._levels)
        return {name: figures | {"count": [self._frames]} for name, figures in statistics.items()}

    def _new_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with the lists)
        self._lists.before_closing(file.close)
        return file


def _kind_of(sample: Sample) -> _EpisodeKind | None:
    actions = sample.recipe.get("actions")
    if not actions:
        return None
    return _EpisodeKind(
        width=sample.width,
        height=sample.height,
        fps=sample.fps,
        domain_name=actions["domain_name"],
        values=actions["width"],
        normalized=actions["stats"] is None,
    )


def _statistics(columns: NDArray[np.float64]) -> dict[str, Any]:
    figures = {"min": columns.min(0), "max": columns.max(0)}
    figures |= {"mean": columns.mean(0), "std": columns.std(0)}
    for percent, figure in zip(
        _PERCENTILES, np.percentile(columns, _PERCENTILES, axis=0), strict=True
    ):
        figures[f"q{percent:02d}"] = figure
    return {name: figure.tolist() for name, figure in figures.items()} | {"count": [len(columns)]}


def _info(kind: _EpisodeKind, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
    """Return the content of `meta/info.json`."""

    def feature(dtype: str, *shape: int, **more: Any) -> dict[str, Any]:
        return {"dtype": dtype, "shape": shape, "names": None} | more

    video_info = {
        "video.height": kind.height,
        "video.width": kind.width,
        "video.codec": "h264",
        "video.fps": int(kind.fps),
        "video.pix_fmt": _PIXEL_FORMAT,
        "video.channels": 3,
        "video.is_depth_map": False,
        "has_audio": False,
    }
    axes = ["height", "width", "channels"]
    return {
        "codebase_version": "v3.0",
        "robot_type": kind.domain_name,
        "fps": int(kind.fps),
        "total_episodes": episodes,
        "total_frames": frames,
        "total_tasks": tasks,
        "chunks_size": LeRobot.rows_per_group,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 200,
        "splits": {"train": f"0:{episodes}"},
        "data_path": f"data/{_FILE}.parquet",
        "video_path": f"videos/{{video_key}}/{_FILE}.mp4",
        "features": {
            _CAMERA: feature("video", kind.height, kind.width, 3, names=axes, info=video_info),
            "action": feature("float32", kind.values, info={"normalized": kind.normalized}),
            "timestamp": feature("float32", 1),
            **{name: feature("int64", 1) for name in _COUNTERS},
        },
    }


def _encode(clip: BinaryIO, target: Path, fps: int) -> NDArray[np.int64]:
    """Encode a clip again for training, which reads single frames from all over a video.

    Returns a histogram of each channel's 256 levels, over a sample of the pixels.
    """
    levels = np.zeros((3, 256), np.int64)
    with av.open(clip, "r", format="mp4") as source, av.open(str(target), "w", "mp4") as video:
        original = source.streams.video[0].codec_context
        stream = video.add_stream("libx264", rate=fps, options=_ENCODER_OPTIONS)
        stream.width, stream.height, stream.pix_fmt = original.width, original.height, _PIXEL_FORMAT
        if original.pix_fmt == _PIXEL_FORMAT:  # The pixels pass through, so their meaning must too.
            for tag in _COLOUR_TAGS:
                setattr(stream.codec_context, tag, getattr(original, tag))
        step = max(original.width // _SAMPLED_PIXELS, 1)
        for number, frame in enumerate(source.decode(video=0)):
            pixels = frame.to_ndarray(format="rgb24")
            for channel in range(3):
                levels[channel] += np.bincount(pixels[::step, ::step, channel].ravel(), None, 256)
            if original.pix_fmt != _PIXEL_FORMAT:
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, 1 / Fraction(fps)
            frame.pict_type = av.video.frame.PictureType.NONE
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return levels


def _pixel_statistics(levels: NDArray[np.int64]) -> dict[str, Any]:
    """Return LeRobot's statistics of a camera, from 0 to 1 and shaped `[3, 1, 1]`."""
    values = np.arange(256) / 255
    shares = levels / levels.sum(1, keepdims=True)
    mean, cumulative = shares @ values, shares.cumsum(1)
    figures: dict[str, NDArray[Any]] = {
        "min": (levels > 0).argmax(1) / 255,
        "max": 1 - (levels > 0)[:, ::-1].argmax(1) / 255,
        "mean": mean,
        "std": np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1)),
    }
    for percent in _PERCENTILES:
        figures[f"q{percent:02d}"] = (cumulative >= percent / 100).argmax(1) / 255
    return {name: figure.reshape(3, 1, 1).tolist() for name, figure in figures.items()}
