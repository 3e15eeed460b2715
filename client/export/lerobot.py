"""LeRobot v3: each clip is an episode, with its actions in a table of frames.

The clips and their records are kept as in a VideoFolder, so an export resumes in the same way.
Episodes and frames are numbered without gaps, so every export writes the tables afresh.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as arrow
import pyarrow.parquet
from numpy.typing import NDArray

from ...spec.actions import Actions
from ...spec.job import VIDEO, Failure
from .loose_clips import LooseClips
from .samples import Sample

CAMERA = "observation.images.camera"

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
_ONLY_FILE = "chunk-000/file-000.parquet"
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


class LeRobot(LooseClips):
    records_file = "meta/clips.jsonl"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._kind: _Kind | None = None
        self._episodes: list[dict[str, Any]] = []
        self._actions: list[NDArray[np.float32]] = []
        self._frames = 0

    def found(self, journaled: Iterable[Sample]) -> Iterator[Sample]:
        for sample in super().found(journaled):
            self._kind = self._kind or _kind_of(sample)
            yield sample

    def path_of(self, sample: Sample, artifact: str, name: str | None) -> str:
        if artifact != VIDEO:
            return super().path_of(sample, artifact, name)
        chunk = sample.number // self.rows_per_group
        return f"videos/{CAMERA}/{_FILE.format(chunk_index=chunk, file_index=sample.number)}"

    def refusal(self, sample: Sample) -> Failure | None:
        if (kind := _kind_of(sample)) is None:
            return Failure(code="no_actions", message="A LeRobot episode needs an action_mode")
        if kind.fps % 1:
            return Failure(
                code="other_format", message=f"LeRobot needs whole fps, not {kind.fps:g}"
            )
        self._kind = self._kind or kind
        if kind != self._kind:
            message = f"It is {kind}, and this folder's dataset is {self._kind}"
            return Failure(code="other_format", message=message)
        return None

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        for sample in samples:
            self._add_episode(group, sample)
        return super().write(group, samples)

    def finish(self) -> dict[str, str]:
        super().finish()
        if (kind := self._kind) is None:
            return {}
        episodes = self._episodes
        tasks = {text: n for n, text in enumerate(dict.fromkeys(e["tasks"][0] for e in episodes))}
        lengths = np.array([episode["length"] for episode in episodes], np.int64)
        starts = np.array([episode["dataset_from_index"] for episode in episodes], np.int64)
        actions = np.concatenate([np.empty((0, kind.values), np.float32), *self._actions])
        frame_index = np.arange(self._frames) - starts.repeat(lengths)
        frames = {
            "action": arrow.FixedSizeListArray.from_arrays(actions.ravel(), kind.values),
            "timestamp": (frame_index / kind.fps).astype(np.float32),
            "frame_index": frame_index,
            "episode_index": np.arange(len(episodes)).repeat(lengths),
            "index": np.arange(self._frames),
            "task_index": np.array([tasks[e["tasks"][0]] for e in episodes], np.int64).repeat(
                lengths
            ),
        }
        files = {
            f"data/{_ONLY_FILE}": arrow.table(frames),
            f"meta/episodes/{_ONLY_FILE}": arrow.Table.from_pylist(episodes),
            "meta/tasks.parquet": arrow.table(
                {"task_index": [*tasks.values()], "task": [*tasks]},
                metadata={"pandas": json.dumps(_TASKS_AS_PANDAS)},
            ),
            # Training puts ImageNet's statistics under the camera, and older versions need its key.
            "meta/stats.json": {"action": _statistics(actions), CAMERA: {"count": [len(actions)]}},
            "meta/info.json": _info(kind, len(episodes), self._frames, len(tasks)),
        }
        digests = {}
        for name, content in files.items():
            if isinstance(content, dict):
                data = json.dumps(content, indent=2).encode()
            else:
                pyarrow.parquet.write_table(content, buffer := arrow.BufferOutputStream())
                data = buffer.getvalue().to_pybytes()
            self._lists[name].write(data)
            digests[name] = hashlib.sha256(data).hexdigest()
        return digests

    def _add_episode(self, group: int, sample: Sample) -> None:
        """The clip's last frame has no action, so the episode ends before it."""
        record, video = sample.record, f"videos/{CAMERA}"
        actions = np.array(Actions.model_validate_json(record["actions"]).data, np.float32)
        self._episodes.append(
            {
                "episode_index": len(self._episodes),
                "tasks": [record["prompt"]],
                "length": len(actions),
                "dataset_from_index": self._frames,
                "dataset_to_index": self._frames + len(actions),
                "data/chunk_index": 0,
                "data/file_index": 0,
                "meta/episodes/chunk_index": 0,
                "meta/episodes/file_index": 0,
                f"{video}/chunk_index": group,
                f"{video}/file_index": sample.number,
                f"{video}/from_timestamp": 0.0,
                f"{video}/to_timestamp": len(actions) / record["fps"],
                "row_id": record["id"],
                "job_id": record["job_id"],
            }
        )
        self._actions.append(actions)
        self._frames += len(actions)


def _kind_of(sample: Sample) -> _Kind | None:
    record = sample.record
    if not (actions := json.loads(record["provenance"])["request"].get("actions")):
        return None
    picture = record["width"], record["height"], record["fps"]
    return _Kind(*picture, actions["domain_name"], actions["width"], actions["stats"] is None)


def _statistics(actions: NDArray[np.float32]) -> dict[str, Any]:
    if not len(actions):
        return {}
    figures = {"min": actions.min(0), "max": actions.max(0)}
    figures |= {"mean": actions.mean(0, np.float64), "std": actions.std(0, np.float64)}
    figures |= {f"q{n:02d}": np.percentile(actions, n, axis=0) for n in (1, 10, 50, 90, 99)}
    return {name: each.tolist() for name, each in figures.items()} | {"count": [len(actions)]}


def _info(kind: _Kind, episodes: int, frames: int, tasks: int) -> dict[str, Any]:
    def feature(dtype: str, *shape: int, **more: Any) -> dict[str, Any]:
        return {"dtype": dtype, "shape": shape, "names": None} | more

    video = {"height": kind.height, "width": kind.width, "codec": "h264", "fps": int(kind.fps)}
    video |= {"channels": 3, "is_depth_map": False}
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
                info={f"video.{name}": each for name, each in video.items()} | {"has_audio": False},
            ),
            "action": feature("float32", kind.values, info={"normalized": kind.normalized}),
            "timestamp": feature("float32", 1),
            **{name: feature("int64", 1) for name in _COUNTERS},
        },
    }
