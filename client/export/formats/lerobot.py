"""LeRobot v3: each clip is an episode, with its actions in a table of frames.

The clips and their records are kept as in a VideoFolder, and each episode's video is made from its
clip. Episodes and frames are numbered without gaps, so every export writes the tables afresh.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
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
from ..samples import Sample, to_json
from .parquet import Tables
from .writer import Layout

CAMERA = "observation.images.camera"

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_ONLY_FILE = "chunk-000/file-000.parquet"
_FRAMES, _EPISODES = f"data/{_ONLY_FILE}", f"meta/episodes/{_ONLY_FILE}"
_TASKS = "meta/tasks.parquet"
_VIDEOS_MADE = ".reelq-episodes"
"""Lists each group's videos with the clips that they were made from, so that none is made twice."""
_FRAMES_A_ROW_GROUP = 10_000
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
PIXEL_FORMAT = "yuv420p"
QUANTILES = (1, 10, 50, 90, 99)
# LeRobot's own videos have a keyframe every second frame.
_OPTIONS = {"g": "2", "bf": "0", "crf": "15", "preset": "veryfast"}
_COLOUR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")
_SAMPLED_PIXELS = 128


class _Kind(NamedTuple):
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


class _Video(NamedTuple):
    clip_sha256: str
    sha256: str
    levels: list[list[int]]


class LeRobot(Layout):
    records_file = "meta/clips.jsonl"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kind: _Kind | None = None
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
        if (kind := _kind_of(sample)) is None:
            return Failure(code="no_actions", message="A LeRobot episode needs an action_mode")
        if kind.fps % 1:
            message = f"LeRobot needs whole fps, not {kind.fps:g}"
            return Failure(code="other_format", message=message)
        self._kind = self._kind or kind
        if kind != self._kind:
            message = f"It is {kind}, and this folder's dataset is {self._kind}"
            return Failure(code="other_format", message=message)
        return None

    def made_from(self, sample: Sample) -> list[str]:
        return [self._video_path(sample), _FRAMES, _EPISODES, _TASKS]

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        videos = self._make_videos(group, samples)
        episodes, frames = [], []
        for sample in samples:
            levels = np.array(videos[self._video_path(sample)].levels)
            episode, own_frames = self._add_episode(group, sample, levels)
            episodes.append(episode)
            frames += own_frames
            # A row group is what LeRobot reads at once, and this bounds the export's memory too.
            if len(frames) >= _FRAMES_A_ROW_GROUP or sample is samples[-1]:
                self._tables.append(_FRAMES, frames, _FRAME_TYPES)
                self._tables.append(_EPISODES, episodes, _EPISODE_TYPES)
                episodes, frames = [], []
        return super().write(group, samples) | {
            path: video.sha256 for path, video in videos.items()
        }

    def finish(self) -> dict[str, str]:
        super().finish()
        if self._kind is None:
            return {}
        if tasks := [{"task_index": index, "task": task} for task, index in self._tasks.items()]:
            types, as_pandas = (
                {"task_index": "int64", "task": "string"},
                json.dumps(_TASKS_AS_PANDAS),
            )
            self._tables.append(_TASKS, tasks, types, {"pandas": as_pandas})
        documents = {
            "meta/stats.json": self._statistics_of_all(),
            "meta/info.json": _info(self._kind, self._episodes, self._frames, len(self._tasks)),
        }
        for name, document in documents.items():
            self._lists[name].write(json.dumps(document, indent=2).encode())
        return {name: self._lists.digest(name) for name in (*self._tables.close(), *documents)}

    def _video_path(self, sample: Sample) -> str:
        chunk = sample.number // self.rows_per_group
        return f"videos/{CAMERA}/{_FILE.format(chunk_index=chunk, file_index=sample.number)}.mp4"

    def _make_videos(self, group: int, samples: list[Sample]) -> dict[str, _Video]:
        """Each sample's video by its path. Only those that are missing or outdated are made."""
        name, known = f"{_VIDEOS_MADE}/{group:04d}.json", {}
        with suppress(ValueError, TypeError, AttributeError):
            listed = json.loads(b"".join(self._destination.lines(name)))
            known = {path: _Video(*video) for path, video in listed.items()}

        def make(sample: Sample) -> tuple[str, _Video]:
            path = self._video_path(sample)
            video = known.get(path)
            is_current = video and video.clip_sha256 == sample.sha256
            if video and is_current and self._destination.digest(path) == video.sha256:
                return path, video
            draft = new_draft()
            with self._destination.open(sample.path) as clip:
                levels = encode(clip, self._destination.local(draft), int(sample.record["fps"]))
            video = _Video(sample.sha256, str(self._destination.digest(draft)), levels.tolist())
            self._destination.move(draft, path)
            return path, video

        videos = dict(self._scratch.map(make, samples))
        if videos != known:
            self._destination.write(name, to_json(videos).encode())
        return videos

    def _add_episode(
        self, group: int, sample: Sample, levels: NDArray[np.int64]
    ) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The episode's entry and its frames. No action follows the clip's last frame."""
        record, video = sample.record, f"videos/{CAMERA}"
        actions = np.array(Actions.model_validate_json(record["actions"]).data, np.float32)
        length, task = len(actions), self._tasks.setdefault(record["prompt"], len(self._tasks))
        features = {
            "action": actions,
            "timestamp": (np.arange(length) / record["fps"]).astype(np.float32),
            "frame_index": np.arange(length),
            "episode_index": np.full(length, self._episodes),
            "index": np.arange(length) + self._frames,
            "task_index": np.full(length, task),
        }
        statistics = {CAMERA: pixel_statistics(levels) | {"count": [length]}}
        for name, values in features.items():
            columns = values.reshape(length, -1).astype(np.float64)
            statistics[name] = _statistics(columns)
            for number, column in enumerate(columns.T):
                self._values[name, number].write(column.tobytes())
        episode = {
            "episode_index": self._episodes,
            "tasks": [record["prompt"]],
            "length": length,
            "dataset_from_index": self._frames,
            "dataset_to_index": self._frames + length,
            "data/chunk_index": 0,
            "data/file_index": 0,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
            f"{video}/chunk_index": group,
            f"{video}/file_index": sample.number,
            f"{video}/from_timestamp": 0.0,
            f"{video}/to_timestamp": length / record["fps"],
            "row_id": record["id"],
            "job_id": record["job_id"],
        }
        for name, figures in statistics.items():
            episode |= {f"stats/{name}/{figure}": value for figure, value in figures.items()}
        self._episodes, self._frames = self._episodes + 1, self._frames + length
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
        statistics[CAMERA] = pixel_statistics(self._levels)
        return {name: figures | {"count": [self._frames]} for name, figures in statistics.items()}

    def _new_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with the lists)
        self._lists.close_first(file.close)
        return file


def _kind_of(sample: Sample) -> _Kind | None:
    record = sample.record
    if not (actions := json.loads(record["provenance"])["request"].get("actions")):
        return None
    picture = record["width"], record["height"], record["fps"]
    return _Kind(*picture, actions["domain_name"], actions["width"], actions["stats"] is None)


def _statistics(columns: NDArray[np.float64]) -> dict[str, Any]:
    figures = {"min": columns.min(0), "max": columns.max(0)}
    figures |= {"mean": columns.mean(0), "std": columns.std(0)}
    for percent, figure in zip(QUANTILES, np.percentile(columns, QUANTILES, axis=0), strict=True):
        figures[f"q{percent:02d}"] = figure
    return {name: figure.tolist() for name, figure in figures.items()} | {"count": [len(columns)]}


def _info(kind: _Kind, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
    def feature(dtype: str, *shape: int, **more: Any) -> dict[str, Any]:
        return {"dtype": dtype, "shape": shape, "names": None} | more

    video = {"height": kind.height, "width": kind.width, "codec": "h264", "fps": int(kind.fps)}
    video |= {"pix_fmt": PIXEL_FORMAT, "channels": 3, "is_depth_map": False}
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
            CAMERA: feature(
                *("video", kind.height, kind.width, 3),
                names=["height", "width", "channels"],
                info={f"video.{name}": value for name, value in video.items()}
                | {"has_audio": False},
            ),
            "action": feature("float32", kind.values, info={"normalized": kind.normalized}),
            "timestamp": feature("float32", 1),
            **{name: feature("int64", 1) for name in _COUNTERS},
        },
    }


def encode(clip: BinaryIO, target: Path, fps: int) -> NDArray[np.int64]:
    """Write the video. Returns how often each channel has each of its 256 levels, in a sample."""
    levels = np.zeros((3, 256), np.int64)
    with av.open(clip, "r", format="mp4") as source, av.open(str(target), "w", "mp4") as video:
        original = source.streams.video[0].codec_context
        stream = video.add_stream("libx264", rate=fps, options=_OPTIONS)
        stream.width, stream.height, stream.pix_fmt = original.width, original.height, PIXEL_FORMAT
        if original.pix_fmt == PIXEL_FORMAT:  # The pixels pass through, so their meaning must too.
            for tag in _COLOUR_TAGS:
                setattr(stream.codec_context, tag, getattr(original, tag))
        step = max(original.width // _SAMPLED_PIXELS, 1)
        for number, frame in enumerate(source.decode(video=0)):
            pixels = frame.to_ndarray(format="rgb24")
            for channel in range(3):
                levels[channel] += np.bincount(pixels[::step, ::step, channel].ravel(), None, 256)
            if original.pix_fmt != PIXEL_FORMAT:
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, 1 / Fraction(fps)
            frame.pict_type = av.video.frame.PictureType.NONE
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return levels


def pixel_statistics(levels: NDArray[np.int64]) -> dict[str, Any]:
    """LeRobot's statistics of a camera, from 0 to 1 and shaped `[3, 1, 1]`."""
    values, shares = np.arange(256) / 255, levels / levels.sum(1, keepdims=True)
    mean, below = shares @ values, shares.cumsum(1)
    figures: Mapping[str, Any] = {
        "min": (levels > 0).argmax(1) / 255,
        "max": 1 - (levels > 0)[:, ::-1].argmax(1) / 255,
        "mean": mean,
        "std": np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1)),
        **{f"q{percent:02d}": (below >= percent / 100).argmax(1) / 255 for percent in QUANTILES},
    }
    return {name: figure.reshape(3, 1, 1).tolist() for name, figure in figures.items()}
