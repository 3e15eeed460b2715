"""Reads the files of a LeRobot v3 dataset, a piece of an episode at a time."""

import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as arrow
import pyarrow.parquet as parquet
from av.container import InputContainer

from ...spec.jsontext import brief
from ..episodes import videos
from ..episodes.description import DatasetKind
from ..episodes.tables import pieces_of
from .records import Record, Unreadable
from .text import read_text, require_content

Episode = dict[str, Any]
"""A row of `meta/episodes`, whose columns depend on the dataset's features."""

_MAX_INFO_BYTES = 16 << 20
_EPISODES_AT_ONCE = 64
# Any of these means that a file is damaged, or is not as LeRobot writes it.
_READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, arrow.ArrowException)


class LeRobotFiles:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._open_file: Path | None = None
        self._episodes_ahead: Iterator[tuple[int, Iterator[tuple[int, arrow.Table]]]] = iter(())
        try:
            self._info = json.loads(read_text(self._file("meta/info.json"), _MAX_INFO_BYTES))
            self._check_info()
            self.kind = DatasetKind.model_validate(self._info)
            self.cameras = [
                name
                for name, feature in self.kind.features.items()
                if feature["dtype"] in ("video", "image")
            ]
            self.tasks = self._read_tasks()
        except _READ_ERRORS as error:
            raise Unreadable(f"{root}: its meta folder cannot be read: {_cause(error)}") from None

    def records(self, records_of: Callable[[str, Episode], list[Record]]) -> Iterator[Record]:
        """Yield the records of each episode, or one that says why it cannot be read."""
        for episode in self._episodes():
            place = f"episode {episode.get('episode_index')}"
            try:
                yield from records_of(place, episode)
            except _READ_ERRORS as error:
                yield Record(place, problem=f"cannot be read: {_cause(error)}")

    def is_video(self, camera: str) -> bool:
        """Whether a camera has video files, and not an image in each step."""
        return bool(self.kind.features[camera]["dtype"] == "video")

    def is_depth(self, camera: str) -> bool:
        feature = self.kind.features[camera]
        info = feature.get("info") or feature.get("video_info") or {}
        return bool(info.get("video.is_depth_map") or info.get("is_depth_map") or "depth" in camera)

    def steps(self, episode: Episode) -> Iterator[arrow.Table]:
        """Yield an episode's rows of data in pieces. Raise ValueError at the end if some lack."""
        path, count = self._file_of(episode, "data", "data_path"), 0
        for _, piece in self._find_episode(path, episode["episode_index"]):
            count += len(piece)
            yield piece
        if count != episode["length"] or not count:
            raise ValueError(f"{path.name} has {count} of its {episode['length']} frames")

    @contextmanager
    def video(self, episode: Episode, camera: str) -> Iterator[tuple[InputContainer, videos.Span]]:
        """Open the video that holds an episode, and name that file in any error."""
        prefix = f"videos/{camera}"
        path = self._file_of(episode, prefix, "video_path", camera)
        span = videos.Span(episode[f"{prefix}/from_timestamp"], episode["length"], self.kind.fps)
        try:
            with path.open("rb") as file, videos.reading(file) as video:
                yield video, span
        except av.FFmpegError as error:
            raise ValueError(f"{path.name} does not decode ({error.strerror})") from None
        except ValueError as error:
            raise ValueError(f"{path.name} of {camera}: {error}") from None

    def _episodes(self) -> Iterator[Episode]:
        for path in sorted(self.root.glob("meta/episodes/*/*.parquet")):
            try:
                for piece in pieces_of(self._file(path), _EPISODES_AT_ONCE):
                    yield from piece.to_pylist()
            except _READ_ERRORS as error:
                raise Unreadable(f"{path}: cannot be read: {_cause(error)}") from None

    def _find_episode(self, path: Path, number: int) -> Iterator[tuple[int, arrow.Table]]:
        """Search a data file from the last episode on, since they are usually in order."""
        starts = [True] if path != self._open_file else [False, True]
        for from_the_start in starts:
            if from_the_start:
                self._open_file = path
                self._episodes_ahead = itertools.groupby(self._read_pieces(path), itemgetter(0))
            for found, pieces in self._episodes_ahead:
                if found == number:
                    return pieces
        return iter(())

    def _read_pieces(self, path: Path) -> Iterator[tuple[int, arrow.Table]]:
        """Yield a data file in pieces that are each of one episode, with its number."""
        for table in pieces_of(path, self.kind.steps_at_once):
            numbers = table["episode_index"].to_numpy()
            borders = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(numbers)]
            for start, end in itertools.pairwise(borders):
                yield int(numbers[start]), table.slice(start, end - start)

    def _file(self, name: str | Path) -> Path:
        """Return the path of one of the dataset's files, and refuse a pointer of Git LFS."""
        path = name if isinstance(name, Path) else self.root / name
        try:
            require_content(path)
        except Unreadable as error:
            raise Unreadable(f"{path}: {error}") from None
        return path

    def _file_of(self, episode: Episode, prefix: str, template: str, camera: str = "") -> Path:
        indexes = {name: episode[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        return self._file(str(self._info[template]).format(video_key=camera, **indexes))

    def _check_info(self) -> None:
        version = self._info.get("codebase_version")
        if not str(version).startswith("v3."):
            raise Unreadable(
                f"{self.root}: is a LeRobot dataset of version {brief(version)}; convert it to "
                "v3.0 with LeRobot's own script"
            )
        if not (self.root / "data").is_dir():
            raise Unreadable(
                f"{self.root}: has a LeRobot dataset's meta folder, but not its data; download "
                "the whole dataset"
            )

    def _read_tasks(self) -> dict[int, str]:
        """Return each task's text by its index. The text's column varies between converters."""
        table = parquet.ParquetFile(self._file("meta/tasks.parquet")).read()
        texts = [field.name for field in table.schema if "string" in str(field.type)]
        index = (table.schema.pandas_metadata or {}).get("index_columns", [])
        named = [name for name in ("task", *index) if name in texts]
        if not named and len(texts) != 1:
            raise ValueError(f"tasks.parquet has no column named task, only {table.schema.names}")
        column = named[0] if named else texts[0]
        return dict(zip(table["task_index"].to_pylist(), table[column].to_pylist(), strict=True))


def _cause(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, FileNotFoundError):
        return f"there is no file {error.filename or error}"
    return str(error).partition("\n")[0][:300]
