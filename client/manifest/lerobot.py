"""Reads a LeRobot v3 dataset as a manifest, with a row for each episode."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...spec.actions import DOMAINS
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ..installation import require
from .action_files import with_action_files
from .records import Record, Unreadable, Warn

_INFO = "meta/info.json"


def is_dataset(path: Path) -> bool:
    with suppress(OSError):
        return (path / _INFO).is_file() and any(
            (path / name).is_dir() for name in ("data", "videos")
        )
    return False


class Episodes:
    """Each call yields the dataset's records. Their first frames stay on disk until `close`."""

    def __init__(self, root: Path, camera: str | None, warn: Warn) -> None:
        require("lerobot", "Reading a LeRobot dataset")
        import pyarrow  # It is slow to import.
        import pyarrow.compute
        import pyarrow.parquet

        self._root, self._arrow = root, pyarrow
        # Any of these means that a file is damaged, or is not as LeRobot writes it.
        self._damage = (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            self._arrow.ArrowException,
        )
        self._steps_of, self._images_of = (
            lru_cache(1)(self._read_steps),
            lru_cache(1)(self._read_images),
        )
        try:
            self._info = json.loads((root / _INFO).read_text("utf-8-sig"))
            self._check_info()
            self._camera = self._choose_camera(camera, warn)
            self._defaults = self._read_defaults(warn)
            tasks = self._arrow.parquet.read_table(root / "meta/tasks.parquet").to_pylist()
            # The text is the index of a pandas table, which older versions leave unnamed.
            self._tasks = {
                t["task_index"]: t.get("task", t.get("__index_level_0__")) for t in tasks
            }
        except self._damage as error:
            raise Unreadable(f"{root}: its meta folder cannot be read: {_cause(error)}") from None
        self._frames = tempfile.TemporaryDirectory(prefix="reelq-frames-")

    def __call__(self) -> Iterator[Record]:
        for path in sorted(self._root.glob("meta/episodes/*/*.parquet")):
            try:
                names = self._arrow.parquet.read_schema(path).names
                columns = [name for name in names if not name.startswith("stats/")]
                episodes = self._arrow.parquet.read_table(path, columns=columns).to_pylist()
            except self._damage as error:
                raise Unreadable(f"{path}: cannot be read: {_cause(error)}") from None
            for episode in episodes:
                place = f"episode {episode.get('episode_index')}"
                try:
                    yield self._record(place, episode)
                except self._damage as error:
                    yield Record(place, problem=f"cannot be read: {_cause(error)}")

    def close(self) -> None:
        self._frames.cleanup()

    def _check_info(self) -> None:
        if not str(version := self._info.get("codebase_version")).startswith("v3."):
            raise Unreadable(
                f"{self._root}: is a LeRobot dataset of version {brief(version)}; convert it to "
                "v3.0 with LeRobot's own script"
            )
        if "action" not in (features := self._info["features"]):
            raise Unreadable(
                f"{self._root}: has no feature named action, only {', '.join(features)}"
            )

    def _choose_camera(self, wanted: str | None, warn: Warn) -> str:
        features = self._info["features"]
        cameras: list[str] = [n for n in features if features[n]["dtype"] in ("video", "image")]
        chosen = [name for name in cameras if wanted in (None, name, name.rpartition(".")[2])]
        if not chosen:
            has = f"only {', '.join(cameras)}" if cameras else "nor any other"
            raise Unreadable(f"{self._root}: has no camera {wanted or 'to start from'}, {has}")
        if len(chosen) > 1:
            warn(f"clips start from {chosen[0]}; --camera chooses {' or '.join(chosen[1:])}")
        return chosen[0]

    def _read_defaults(self, warn: Warn) -> dict[str, Any]:
        defaults = {"action_mode": "forward_dynamics", "fps": self._info["fps"]}
        if self._info.get("robot_type") in DOMAINS:
            defaults["domain_name"] = self._info["robot_type"]
        # Our own exports say so if their actions are in the model's units.
        if not (self._info["features"]["action"].get("info") or {}).get("normalized"):
            try:
                defaults |= with_action_files({"action_stats": self._root})
            except InvalidRequest as error:
                warn(f"the dataset's own statistics cannot be used. {error}")
        return defaults

    def _record(self, place: str, episode: dict[str, Any]) -> Record:
        number, data = episode["episode_index"], self._file_of(episode, "data", "data_path")
        field = self._arrow.compute.field
        steps = self._steps_of(data).filter(field("episode_index") == number).sort_by("frame_index")
        if len(steps) != episode["length"] or not len(steps):
            raise ValueError(f"{data.name} has {len(steps)} of its {episode['length']} frames")
        frame = Path(self._frames.name, f"episode-{number:06d}.png")
        if not frame.exists():
            self._first_frame(episode, data).convert("RGB").save(frame)
        task = self._tasks[steps["task_index"][0].as_py()]
        cells = {"id": frame.stem, "prompt": task or " ", "input": frame, "episode_index": number}
        defaults = self._defaults | {"action": steps["action"].to_pylist()}
        source = f"{self._root.as_posix()}#episode={number}&camera={self._camera}"
        return Record(place, cells, defaults=defaults, source=source)

    def _first_frame(self, episode: dict[str, Any], data: Path) -> Any:
        import av
        from PIL import Image

        if self._info["features"][self._camera]["dtype"] == "image":
            return Image.open(io.BytesIO(self._images_of(data)[episode["episode_index"]]))
        prefix = f"videos/{self._camera}"
        start, margin = episode[f"{prefix}/from_timestamp"], 0.5 / self._info["fps"]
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
        return self._root / str(self._info[template]).format(video_key=self._camera, **indexes)

    def _read_steps(self, path: Path) -> Any:
        columns = ["episode_index", "frame_index", "task_index", "action"]
        return self._arrow.parquet.read_table(path, columns=columns)

    def _read_images(self, path: Path) -> dict[int, bytes]:
        """The first frame of each episode in a data file that holds its images itself."""
        columns, first = ["episode_index", self._camera], [("frame_index", "==", 0)]
        rows = self._arrow.parquet.read_table(path, columns=columns, filters=first).to_pylist()
        return {row["episode_index"]: row[self._camera]["bytes"] for row in rows}


def _cause(error: BaseException) -> str:
    if isinstance(error, KeyError):
        return f"{error} is missing"
    if isinstance(error, FileNotFoundError):
        return f"there is no file {error.filename or error}"
    return str(error).partition("\n")[0][:300]
