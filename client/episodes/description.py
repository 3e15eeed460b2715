"""Describes a recorded episode, so that an export can rebuild it without its dataset.

Each camera of a restyled episode is a row. The rows share one attachment, a ZIP with the files that
are named here, and each has an `EpisodeNote` in its metadata.
"""

import hashlib
import json
from typing import Annotated, Any

from pydantic import BaseModel, Field

ATTACHMENT = "lerobot_episode"
"""The name of the attachment."""
NOTE = "lerobot"
"""The key of the note in a row's metadata."""
DESCRIPTION_FILE = "episode.json"
STEPS_FILE = "steps.parquet"

# A camera's name becomes that of a folder in an export.
_CameraName = Annotated[str, Field(pattern=r"^[^./\\:\x00][^/\\:\x00]{0,199}$")]
Figures = dict[str, Any]
"""A feature's statistics as LeRobot names them. Each is a list, which may be nested."""


class VideoFormat(BaseModel, frozen=True):
    """How a video is coded. LeRobot joins two videos only if they agree in this."""

    codec: str = "h264"
    pix_fmt: str = "yuv420p"
    timescale: int | None = None
    has_b_frames: bool = False
    tags: dict[str, int] = {}
    """FFmpeg's numbers for what the colours mean, by the name of each tag."""


class DatasetKind(BaseModel):
    """The part of `meta/info.json` that datasets must share to be merged."""

    fps: int | float
    robot_type: str | None = None
    features: dict[str, dict[str, Any]]

    @property
    def steps_at_once(self) -> int:
        """How many steps to read at a time, which is few if they hold images."""
        has_images = any(feature["dtype"] == "image" for feature in self.features.values())
        return 32 if has_images else 256

    def digest(self) -> str:
        text = json.dumps(self.model_dump(), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:12]


class EpisodeDescription(BaseModel):
    kind: DatasetKind
    tasks: dict[int, str]
    """The text for each `task_index` in its steps."""
    formats: dict[str, VideoFormat] = {}
    """The format of each camera that is a video."""
    statistics: dict[str, Figures] = {}
    """The recorded statistics of the cameras that are not restyled."""


class EpisodeNote(BaseModel):
    """What an export must know of a row's episode before it downloads anything."""

    camera: _CameraName
    """The row's own camera, by its name as a feature."""
    is_video: bool
    """False if the camera has an image in each step instead."""
    restyled: Annotated[list[str], Field(min_length=1)]
    """All cameras that have a row."""
    recorded: list[_CameraName]
    """The other cameras that are videos. The attachment holds them as they were recorded."""
    kind: str
    """The digest of the dataset's kind."""

    @property
    def is_first(self) -> bool:
        return self.camera == self.restyled[0]


def video_file(camera: str) -> str:
    """Return the name in the attachment of a camera that is not restyled."""
    return f"videos/{camera}.mp4"
