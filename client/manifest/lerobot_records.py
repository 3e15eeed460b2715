"""Turns the episodes of a LeRobot dataset into records: to roll them out, or to restyle them."""

import io
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyarrow as arrow
import pyarrow.parquet as parquet
from PIL import Image
from pydantic import ValidationError

from ...spec.actions import DOMAINS
from ...spec.batch import Flags, Reading
from ...spec.errors import InvalidRequest
from ..episodes import videos
from ..episodes.description import (
    ATTACHMENT,
    DESCRIPTION_FILE,
    NOTE,
    STEPS_FILE,
    EpisodeDescription,
    EpisodeNote,
    Figures,
    VideoFormat,
    video_file,
)
from ..episodes.tables import with_column
from ..folders import files_in, zip_folder
from .action_files import with_action_files
from .lerobot_files import Episode, LeRobotFiles
from .records import Record, Unreadable, Warn

_ALL_CAMERAS = "all"
_ACTION_FEATURES = ("action", "actions")  # OpenPI's converters use the second name.


class Rollouts:
    """Makes a record of each episode's first frame and actions."""

    def __init__(self, files: LeRobotFiles, flags: Flags, scratch: Path, warn: Warn) -> None:
        self._files, self._scratch = files, scratch
        reading, kind = flags.reading or Reading(), files.kind
        self._action = next((name for name in _ACTION_FEATURES if name in kind.features), None)
        self._camera, *others = _chosen_cameras(files, reading)
        if others and (reading.cameras or reading.camera == _ALL_CAMERAS):
            raise InvalidRequest(
                "camera: a rollout starts from one camera; name one, or restyle several with "
                "--control"
            )
        if others:
            warn(f"clips start from {self._camera}; --camera chooses {' or '.join(others)}")
        self._suggested: dict[str, Any] = {"action_mode": "forward_dynamics", "fps": kind.fps}
        if kind.robot_type in DOMAINS:
            self._suggested["domain_name"] = kind.robot_type
        if reading.dataset_stats:
            self._suggested |= with_action_files({"action_stats": files.root})

    def records_of(self, place: str, episode: Episode) -> list[Record]:
        columns = ["frame_index", "task_index", *filter(None, [self._action])]
        pieces, first_image = [], None
        for piece in self._files.steps(episode):
            pieces.append(piece.select(columns))
            if first_image is None and not self._files.is_video(self._camera):
                first_image = Image.open(io.BytesIO(piece[self._camera][0]["bytes"].as_py()))
        steps = arrow.concat_tables(pieces).sort_by("frame_index")
        frame = self._scratch / f"{_name_of(episode)}.png"
        (first_image or self._first_video_frame(episode)).convert("RGB").save(frame)
        cells = {
            "id": frame.stem,
            "prompt": _joined(self._files, steps["task_index"].to_pylist()),
            "input": str(frame),
            "episode_index": episode["episode_index"],
        }
        suggested = dict(self._suggested)
        if self._action:
            suggested["action"] = steps[self._action].to_pylist()
        source = _source_of(self._files, episode, self._camera)
        return [Record(place, cells, suggested=suggested, source=source)]

    def _first_video_frame(self, episode: Episode) -> Image.Image:
        with self._files.video(episode, self._camera) as (video, span):
            return Image.fromarray(next(videos.frames_of(video, span)).to_ndarray(format="rgb24"))


class Restylings:
    """Makes a record of each chosen camera of an episode. The rest of it becomes an attachment."""

    def __init__(self, files: LeRobotFiles, flags: Flags, scratch: Path) -> None:
        self._files, self._scratch = files, scratch
        self._has_prompt = "prompt" in flags.defaults
        reading = flags.reading or Reading()
        self._restyled = _chosen_cameras(files, reading)
        if len(self._restyled) > 1 and not (reading.camera or reading.cameras):
            raise InvalidRequest(
                f"camera: the dataset has {', '.join(self._restyled)}; restyle them with --camera "
                "all, or name those that you want"
            )
        if depth := [name for name in self._restyled if files.is_depth(name)]:
            raise InvalidRequest(
                f"camera: {depth[0]} is depth, which has no look; leave it out, and it is kept"
            )
        if "input" in flags.defaults:
            raise InvalidRequest("input: each episode is its own input; leave it out")
        self._others = [name for name in files.cameras if name not in self._restyled]
        self._restyled_images = [name for name in self._restyled if not files.is_video(name)]
        try:
            self._notes = {camera: self._note_for(camera) for camera in self._restyled}
        except ValidationError:
            raise Unreadable(f"{files.root}: a camera's name cannot be that of a folder") from None

    def records_of(self, place: str, episode: Episode) -> list[Record]:
        files, name = self._files, _name_of(episode)
        folder = self._scratch / name
        travelling = folder / ATTACHMENT
        (travelling / "videos").mkdir(parents=True)
        inputs = {camera: folder / f"camera-{at}" for at, camera in enumerate(self._restyled)}

        tasks = self._save_steps(episode, travelling / STEPS_FILE, inputs)
        formats: dict[str, VideoFormat] = {}
        for camera in filter(files.is_video, files.cameras):
            if camera in inputs:
                inputs[camera] = inputs[camera].with_suffix(".mp4")
            with files.video(episode, camera) as (video, span):
                formats[camera] = videos.format_of(video)
                if camera in inputs:
                    videos.require_encoder(formats[camera])
                videos.cut(video, span, inputs.get(camera, travelling / video_file(camera)))
        description = EpisodeDescription(
            kind=files.kind,
            tasks={index: files.tasks[index] or "" for index in tasks},
            formats=formats,
            statistics={camera: _statistics_of(episode, camera) for camera in self._others},
        )
        (travelling / DESCRIPTION_FILE).write_bytes(description.model_dump_json().encode())
        attachment = folder / f"{name}.zip"
        zip_folder(travelling, files_in(travelling), attachment)
        shutil.rmtree(travelling)

        task = _joined(files, tasks)
        return [
            Record(
                place,
                self._cells(episode, camera, task) | {"input": str(inputs[camera])},
                suggested={"fps": files.kind.fps},
                source=_source_of(files, episode, camera),
                group=name,
                attachments={ATTACHMENT: str(attachment)},
                placeholders={"task": task},
            )
            for camera in self._restyled
        ]

    def _note_for(self, camera: str) -> EpisodeNote:
        return EpisodeNote(
            camera=camera,
            is_video=self._files.is_video(camera),
            restyled=self._restyled,
            recorded=list(filter(self._files.is_video, self._others)),
            kind=self._files.kind.digest(),
        )

    def _cells(self, episode: Episode, camera: str, task: str) -> dict[str, Any]:
        files = self._files
        is_ambiguous = sum(_short(name) == _short(camera) for name in files.cameras) > 1
        short = camera if is_ambiguous else _short(camera)
        cells = {
            "id": f"{_name_of(episode)}/camera={short}",
            "episode_index": episode["episode_index"],
            "camera": short,
            "task": task,
            NOTE: self._notes[camera].model_dump(),
        }
        return cells if self._has_prompt else cells | {"prompt": "{task}"}

    def _save_steps(self, episode: Episode, target: Path, inputs: dict[str, Path]) -> list[int]:
        """Save the episode's data, and return its tasks.

        The images of a restyled camera go into its folder of `inputs` instead.
        """
        tasks: dict[int, None] = {}
        count = 0
        with ExitStack() as stack:
            writer = None
            for piece in self._files.steps(episode):
                if piece["frame_index"].to_pylist() != list(range(count, count + len(piece))):
                    raise ValueError("its rows of data are not in the order of their frames")
                tasks |= dict.fromkeys(piece["task_index"].to_pylist())
                for camera in self._restyled_images:
                    _save_images(piece[camera], inputs[camera], count)
                    piece = with_column(piece, camera, [None] * len(piece))
                writer = writer or stack.enter_context(parquet.ParquetWriter(target, piece.schema))
                writer.write_table(piece)
                count += len(piece)
        return list(tasks)


def _chosen_cameras(files: LeRobotFiles, reading: Reading) -> list[str]:
    """Return the cameras that flags name, or else all but depth, in the dataset's order."""
    chosen = set()
    for wanted in reading.cameras or [reading.camera or _ALL_CAMERAS]:
        found = [name for name in files.cameras if wanted in (name, _short(name))]
        if wanted == _ALL_CAMERAS:
            found = [name for name in files.cameras if not files.is_depth(name)]
        if not found:
            has = f"only {', '.join(files.cameras)}" if files.cameras else "nor any other"
            missing = "to start from" if wanted == _ALL_CAMERAS else wanted
            raise Unreadable(f"{files.root}: has no camera {missing}, {has}")
        chosen.update(found)
    return [name for name in files.cameras if name in chosen]


def _save_images(images: arrow.ChunkedArray, folder: Path, first: int) -> None:
    """Save each image as it is stored. The server goes by a frame's content, not by its suffix."""
    folder.mkdir(exist_ok=True)
    for number, image in enumerate(images.to_pylist(), first):
        (folder / f"{number:06d}.png").write_bytes(image["bytes"])


def _statistics_of(episode: Episode, camera: str) -> Figures:
    prefix = f"stats/{camera}/"
    return {key.removeprefix(prefix): episode[key] for key in episode if key.startswith(prefix)}


def _short(camera: str) -> str:
    return camera.rpartition(".")[2]


def _name_of(episode: Episode) -> str:
    return f"episode-{episode['episode_index']:06d}"


def _source_of(files: LeRobotFiles, episode: Episode, camera: str) -> str:
    return f"{files.root.as_posix()}#episode={episode['episode_index']}&camera={camera}"


def _joined(files: LeRobotFiles, indexes: Iterable[int]) -> str:
    """Return an episode's tasks as one prompt. Without any, the prompt is blank and not missing."""
    tasks = [files.tasks[index] for index in dict.fromkeys(indexes) if files.tasks[index]]
    if not tasks:
        return " "
    earlier = [task.rstrip(". ") for task in tasks[:-1]]
    return ", then ".join([*earlier, tasks[-1]])
