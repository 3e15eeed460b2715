"""Writes the tables and the metadata of one LeRobot dataset, an episode at a time."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as arrow
from numpy.typing import NDArray

from ....episodes.description import DatasetKind, Figures
from ....episodes.tables import with_column
from ...destination import Lists
from ...samples import File
from ..parquet import Tables
from .statistics import Levels, Numbers, Summary

_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
VIDEO_PATH = f"videos/{{video_key}}/{_FILE}.mp4"
_ONLY_FILE = "chunk-000/file-000.parquet"
_STEPS, _EPISODES = f"data/{_ONLY_FILE}", f"meta/episodes/{_ONLY_FILE}"
_TASKS, _STATISTICS, _INFO = "meta/tasks.parquet", "meta/stats.json", "meta/info.json"
LISTS = (_STEPS, _EPISODES, _TASKS, _STATISTICS, _INFO)
"""The files of a dataset besides its videos."""
FILES_PER_CHUNK = 1000

# A row group is what LeRobot reads at once, and these bound the export's memory too.
_STEPS_PER_ROW_GROUP, _BYTES_PER_ROW_GROUP, _EPISODES_PER_ROW_GROUP = 2000, 8 << 20, 100
_EPISODE_TYPES = {"tasks": arrow.list_(arrow.string()), "row_id": "string", "job_id": "string"}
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


class VideoPlace(NamedTuple):
    chunk_index: int
    file_index: int


@dataclass(frozen=True)
class NewEpisode:
    """An episode whose videos are in their places."""

    kind: DatasetKind
    row_id: str
    job_id: str
    steps: Iterator[arrow.Table]
    """Its rows of data, in pieces. The dataset numbers their episode, index and task anew."""
    tasks: dict[int, str]
    """The text for each `task_index` in the steps."""
    videos: dict[str, VideoPlace]
    levels: dict[str, Levels]
    """Those of each generated camera. They are complete once all steps have been read."""
    recorded_statistics: dict[str, Figures]
    """Those of the other cameras."""


class Dataset:
    """A dataset whose paths start with `folder`, which is empty or ends in a slash."""

    def __init__(self, lists: Lists, folder: str, kind: DatasetKind) -> None:
        self._lists, self._folder, self._kind = lists, folder, kind
        self._tables = Tables(lists)
        self._tasks: dict[str, int] = {}
        self._episode_count = self._step_count = 0
        self._unwritten_episodes: list[dict[str, Any]] = []
        self._unwritten_steps: list[arrow.Table] = []
        self._unwritten_rows = self._unwritten_bytes = 0
        self._numbers: dict[str, Numbers] = defaultdict(Numbers)
        self._levels: dict[str, Levels] = defaultdict(Levels)
        self._recorded: dict[str, Summary] = defaultdict(Summary)

    def add(self, episode: NewEpisode) -> None:
        first_step = self._step_count
        statistics = self._add_steps(episode)
        length = self._step_count - first_step
        for camera, levels in episode.levels.items():
            statistics[camera] = levels.figures(length)
            self._levels[camera].counts += levels.counts
        for camera, figures in episode.recorded_statistics.items():
            if figures:
                statistics[camera] = figures
                self._recorded[camera].add(figures)
        entry = {
            "episode_index": self._episode_count,
            "tasks": list(dict.fromkeys(episode.tasks.values())),
            "length": length,
            "dataset_from_index": first_step,
            "dataset_to_index": self._step_count,
            "data/chunk_index": 0,
            "data/file_index": 0,
            "meta/episodes/chunk_index": 0,
            "meta/episodes/file_index": 0,
            "row_id": episode.row_id,
            "job_id": episode.job_id,
        }
        for camera, place in episode.videos.items():
            times = {"from_timestamp": 0.0, "to_timestamp": length / self._kind.fps}
            for name, value in (place._asdict() | times).items():
                entry[f"videos/{camera}/{name}"] = value
        for name, figures in statistics.items():
            entry |= {f"stats/{name}/{figure}": value for figure, value in figures.items()}
        self._episode_count += 1
        self._unwritten_episodes.append(entry)
        if len(self._unwritten_episodes) >= _EPISODES_PER_ROW_GROUP:
            self._write_episodes()

    def finish(self) -> list[File]:
        """Write what describes all episodes, and return the dataset's files besides its videos."""
        self._write_steps()
        self._write_episodes()
        tasks = [{"task_index": index, "task": task} for task, index in self._tasks.items()]
        types = {"task_index": "int64", "task": "string"}
        as_pandas = {"pandas": json.dumps(_TASKS_AS_PANDAS)}
        self._tables.append(self._folder + _TASKS, tasks, types, as_pandas)
        self._tables.close()
        for name, document in (_STATISTICS, self._statistics()), (_INFO, self._info()):
            self._lists[self._folder + name].write(json.dumps(document, indent=2).encode())
        paths = [self._folder + name for name in LISTS]
        return [File(path, self._lists.digest(path)) for path in paths]

    def _add_steps(self, episode: NewEpisode) -> dict[str, Figures]:
        """Number the episode's steps and add them. Return their statistics."""
        task_indexes = {
            index: self._tasks.setdefault(task, len(self._tasks))
            for index, task in episode.tasks.items()
        }
        numbers: dict[str, Numbers] = defaultdict(Numbers)
        for steps in episode.steps:
            count = len(steps)
            counters = {
                "episode_index": [self._episode_count] * count,
                "index": list(range(self._step_count, self._step_count + count)),
                "task_index": [task_indexes[index] for index in steps["task_index"].to_pylist()],
            }
            for name, values in counters.items():
                steps = with_column(steps, name, values)
            for name in steps.column_names:
                shape = self._kind.features.get(name, {}).get("shape")
                if shape and (found := _numbers_in(steps[name], shape)) is not None:
                    numbers[name].add(found)
                    self._numbers[name].add(found)
            self._step_count += count
            self._unwritten_steps.append(steps)
            self._unwritten_rows += count
            self._unwritten_bytes += steps.nbytes
            is_long = self._unwritten_rows >= _STEPS_PER_ROW_GROUP
            if is_long or self._unwritten_bytes >= _BYTES_PER_ROW_GROUP:
                self._write_steps()
        return {name: gathered.figures() for name, gathered in numbers.items()}

    def _write_steps(self) -> None:
        if self._unwritten_steps:
            self._tables.append_pieces(self._folder + _STEPS, self._unwritten_steps)
        self._unwritten_steps = []
        self._unwritten_rows = self._unwritten_bytes = 0

    def _write_episodes(self) -> None:
        if self._unwritten_episodes:
            self._tables.append(self._folder + _EPISODES, self._unwritten_episodes, _EPISODE_TYPES)
        self._unwritten_episodes = []

    def _statistics(self) -> dict[str, Figures]:
        statistics = {name: numbers.figures() for name, numbers in self._numbers.items()}
        for camera, summary in self._recorded.items():
            statistics[camera] = summary.figures()
        for camera, levels in self._levels.items():
            statistics[camera] = levels.figures(self._step_count)
        return statistics

    def _info(self) -> dict[str, Any]:
        return {
            "codebase_version": "v3.0",
            "total_episodes": self._episode_count,
            "total_frames": self._step_count,
            "total_tasks": len(self._tasks),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "splits": {"train": f"0:{self._episode_count}"},
            "data_path": f"data/{_FILE}.parquet",
            "video_path": VIDEO_PATH,
            **self._kind.model_dump(),
        }


def _numbers_in(column: arrow.ChunkedArray, shape: list[int]) -> NDArray[np.float64] | None:
    """Return a column as `[steps, *shape]`, or None if it does not hold numbers of that shape."""
    values = column.combine_chunks()
    values = getattr(values, "storage", values)  # `datasets` has types of its own for matrices.
    while isinstance(values, arrow.ListArray | arrow.LargeListArray | arrow.FixedSizeListArray):
        values = values.flatten()
    if not arrow.types.is_primitive(values.type) or len(values) != len(column) * math.prod(shape):
        return None
    return np.array(values.to_pylist(), np.float64).reshape(len(column), *shape)
