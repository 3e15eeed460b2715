"""Reads a LeRobot v3 dataset as a manifest, with a row for each episode."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...spec.actions import DOMAINS
from ...spec.batch import Reading
from ...spec.jsontext import brief
from ..installation import require
from .action_files import with_action_files
from .records import Record, Unreadable, Warn
from .text import read_text, require_content

_INFO = "meta/info.json"
_MAX_INFO_BYTES = 16 << 20
_ACTION_FEATURES = ("action", "actions")  # OpenPI's converters use the second name.


def is_dataset(path: Path) -> bool:
    """Whether a folder is a LeRobot dataset, and not one of JSON files with rows."""
    with suppress(OSError):
        has_frames = (path / "data").is_dir() or (path / "videos").is_dir()
        return (path / _INFO).is_file() and (has_frames or not any(path.glob("*.json*")))
    return False


def read_episodes(root: Path, reading: Reading, frames: Path, warn: Warn) -> Iterator[Record]:
    """Yield a record for each episode, and save its first frame in the folder `frames`."""
    require("lerobot", "Reading a LeRobot dataset")
    return _Episodes(root, reading, frames, warn).records()


class _Episodes:
    def __init__(self, root: Path, reading: Reading, frames: Path, warn: Warn) -> None:
        import pyarrow  # It is slow to import.
        import pyarrow.compute
        import pyarrow.parquet

        self._root, self._frames, self._arrow = root, frames, pyarrow
        # Any of these means that a file is damaged, or is not as LeRobot writes it.
        self._read_errors = (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            pyarrow.ArrowException,
        )
        self._steps_of = lru_cache(1)(self._read_steps)
        self._images_of = lru_cache(1)(self._read_images)
        try:
            self._info = json.loads(read_text(self._file(_INFO), _MAX_INFO_BYTES))
            self._check_info()
            features = self._info["features"]
            self._action = next((name for name in _ACTION_FEATURES if name in features), None)
            self._camera = self._choose_camera(reading.camera, warn)
            self._tasks = self._read_tasks()
        except self._read_errors as error:
            raise Unreadable(f"{root}: its meta folder cannot be read: {_cause(error)}") from None
        self._suggested = {"action_mode": "forward_dynamics", "fps": self._info["fps"]}
        if self._info.get("robot_type") in DOMAINS:
            self._suggested["domain_name"] = self._info["robot_type"]
        if reading.dataset_stats:
            self._suggested |= with_action_files({"action_stats": root})

    def records(self) -> Iterator[Record]:
        for path in sorted(self._root.glob("meta/episodes/*/*.parquet")):
            try:
                names = self._arrow.parquet.read_schema(self._file(path)).names
                columns = [name for name in names if not name.startswith("stats/")]
                episodes = self._arrow.parquet.read_table(path, columns=columns).to_pylist()
            except self._read_errors as error:
                raise Unreadable(f"{path}: cannot be read: {_cause(error)}") from None
            for episode in episodes:
                place = f"episode {episode.get('episode_index')}"
                try:
                    yield self._record(place, episode)
                except self._read_errors as error:
                    yield Record(place, problem=f"cannot be read: {_cause(error)}")

    def _file(self, name: str | Path) -> Path:
        """Return the path of one of the dataset's files, and refuse a pointer of Git LFS."""
        path = name if isinstance(name, Path) else self._root / name
        try:
            require_content(path)
        except Unreadable as error:
            raise Unreadable(f"{path}: {error}") from None
        return path

    def _check_info(self) -> None:
        version = self._info.get("codebase_version")
        if not str(version).startswith("v3."):
            raise Unreadable(
                f"{self._root}: is a LeRobot dataset of version {brief(version)}; convert it to "
                "v3.0 with LeRobot's own script"
            )
        if not (self._root / "data").is_dir():
            raise Unreadable(
                f"{self._root}: has a LeRobot dataset's meta folder, but not its data; download "
                "the whole dataset"
            )

    def _choose_camera(self, wanted: str | None, warn: Warn) -> str:
        features = self._info["features"]
        cameras: list[str] = [
            name for name, feature in features.items() if feature["dtype"] in ("video", "image")
        ]
        if wanted is None:
            chosen = [name for name in cameras if not _is_depth(name, features[name])]
        else:
            chosen = [name for name in cameras if wanted in (name, name.rpartition(".")[2])]
        if not chosen:
            has = f"only {', '.join(cameras)}" if cameras else "nor any other"
            raise Unreadable(f"{self._root}: has no camera {wanted or 'to start from'}, {has}")
        if len(chosen) > 1:
            warn(f"clips start from {chosen[0]}; --camera chooses {' or '.join(chosen[1:])}")
        return chosen[0]

    def _read_tasks(self) -> dict[int, str]:
        """Return each task's text by its index. The text's column varies between converters."""
        table = self._arrow.parquet.read_table(self._file("meta/tasks.parquet"))
        texts = [field.name for field in table.schema if "string" in str(field.type)]
        index = (table.schema.pandas_metadata or {}).get("index_columns", [])
        named = [name for name in ("task", *index) if name in texts]
        if not named and len(texts) != 1:
            raise ValueError(f"tasks.parquet has no column named task, only {table.schema.names}")
        column = named[0] if named else texts[0]
        return dict(zip(table["task_index"].to_pylist(), table[column].to_pylist(), strict=True))

    def _record(self, place: str, episode: dict[str, Any]) -> Record:
        number = episode["episode_index"]
        data = self._file_of(episode, "data", "data_path")
        field = self._arrow.compute.field
        steps = self._steps_of(data).filter(field("episode_index") == number).sort_by("frame_index")
        if len(steps) != episode["length"] or not len(steps):
            raise ValueError(f"{data.name} has {len(steps)} of its {episode['length']} frames")
        frame = self._frames / f"episode-{number:06d}.png"
        self._first_frame(episode, data).convert("RGB").save(frame)
        indexes = dict.fromkeys(steps["task_index"].to_pylist())
        tasks = [self._tasks[index] for index in indexes if self._tasks[index]]
        prompt = _joined(tasks)
        cells = {"id": frame.stem, "prompt": prompt, "input": str(frame), "episode_index": number}
        suggested = dict(self._suggested)
        if self._action:
            suggested["action"] = steps[self._action].to_pylist()
        source = f"{self._root.as_posix()}#episode={number}&camera={self._camera}"
        return Record(place, cells, suggested=suggested, source=source)

    def _first_frame(self, episode: dict[str, Any], data: Path) -> Any:
        import av
        from PIL import Image

        if self._info["features"][self._camera]["dtype"] == "image":
            return Image.open(io.BytesIO(self._images_of(data)[episode["episode_index"]]))
        prefix = f"videos/{self._camera}"
        start = episode[f"{prefix}/from_timestamp"]
        margin = 0.5 / self._info["fps"]
        path = self._file_of(episode, prefix, "video_path")
        try:
            with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
                container.seek(int((start + margin) * av.time_base))
                for frame in container.decode(video=0):
                    if frame.time > start + margin:
                        break
                    if frame.time > start - margin:
                        return Image.fromarray(frame.to_ndarray(format="rgb24"))
        except av.FFmpegError as error:
            raise ValueError(f"{path.name} does not decode ({error.strerror})") from None
        raise ValueError(f"{path.name} has no frame at {start:.3f} s")

    def _file_of(self, episode: dict[str, Any], prefix: str, template: str) -> Path:
        indexes = {name: episode[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        return self._file(str(self._info[template]).format(video_key=self._camera, **indexes))

    def _read_steps(self, path: Path) -> Any:
        columns = ["episode_index", "frame_index", "task_index"]
        if self._action:
            columns.append(self._action)
        return self._arrow.parquet.read_table(path, columns=columns)

    def _read_images(self, path: Path) -> dict[int, bytes]:
        """Return the first frame of each episode in a data file that holds its images itself."""
        columns, first = ["episode_index", self._camera], [("frame_index", "==", 0)]
        rows = self._arrow.parquet.read_table(path, columns=columns, filters=first).to_pylist()
        return {row["episode_index"]: row[self._camera]["bytes"] for row in rows}


def _joined(tasks: list[str]) -> str:
    """Return an episode's tasks as one prompt. Without any, the prompt is blank and not missing."""
    if not tasks:
        return " "
    earlier = [task.rstrip(". ") for task in tasks[:-1]]
    return ", then ".join([*earlier, tasks[-1]])


def _is_depth(name: str, feature: dict[str, Any]) -> bool:
    info = feature.get("info") or feature.get("video_info") or {}
    return bool(info.get("video.is_depth_map") or info.get("is_depth_map") or "depth" in name)


def _cause(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, FileNotFoundError):
        return f"there is no file {error.filename or error}"
    return str(error).partition("\n")[0][:300]
