"""Makes the episodes' videos from clips and attachments, and remembers which it has made."""

import json
import shutil
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import av
from av.container import InputContainer

from .....spec.job import VIDEO
from ....episodes import videos
from ....episodes.description import (
    ATTACHMENT,
    DESCRIPTION_FILE,
    EpisodeDescription,
    VideoFormat,
    video_file,
)
from ...destination import Destination, new_draft
from ...samples import File, Sample, attachment_key, to_json
from ...scratch import Scratch, pack, unpack
from .dataset import FILES_PER_CHUNK, VIDEO_PATH, VideoPlace
from .statistics import Levels

ROLLOUT_CAMERA = "observation.images.camera"

_VIDEOS_MADE = ".reelq-episodes"
"""The folder that lists each video with the file that it was made from, so none is made twice."""
# An AV1 encoder takes some hundred megabytes.
_ENCODERS_AT_ONCE = 4


class MadeVideo(NamedTuple):
    source_sha256: str
    sha256: str
    levels: list[list[int]]
    """The counts of its `Levels`. They are empty for a video that is as it was recorded."""


class EpisodeVideos:
    def __init__(self, destination: Destination, scratch: Scratch) -> None:
        self._destination, self._scratch = destination, scratch
        self._encoders = threading.Semaphore(_ENCODERS_AT_ONCE)
        scratch.create("CREATE TABLE videos (path PRIMARY KEY, video)")

    def make(self, group: int, samples: list[Sample]) -> list[File]:
        """Make those of a group's videos that are missing or outdated, and return all."""
        name, known = f"{_VIDEOS_MADE}/{group:04d}.json", {}
        with suppress(ValueError, TypeError, AttributeError):
            listed = json.loads(self._destination.read(name))
            known = {path: MadeVideo(*video) for path, video in listed.items()}

        def make_all(sample: Sample) -> dict[str, MadeVideo]:
            paths = {camera: video_path(sample, camera) for camera in cameras_made_from(sample)}
            return {
                path: self._make(sample, camera, known.get(path)) for camera, path in paths.items()
            }

        made: dict[str, MadeVideo] = {}
        for of_sample in self._scratch.map(make_all, samples):
            made |= of_sample
        if made != known:
            self._destination.write(name, to_json(made).encode())
        for path, video in made.items():
            self._scratch.run("REPLACE INTO videos VALUES (?, ?)", path, pack(video))
        return [File(path, video.sha256) for path, video in made.items()]

    def levels_of(self, sample: Sample) -> Levels:
        """Return the levels of the video that was made from a sample's clip."""
        path = video_path(sample, camera_of(sample))
        packed = self._scratch.value("SELECT video FROM videos WHERE path = ?", path)
        return Levels(unpack(MadeVideo, packed).levels)

    def _make(self, sample: Sample, camera: str, known: MadeVideo | None) -> MadeVideo:
        path, is_generated = video_path(sample, camera), camera == camera_of(sample)
        source = sample.files[VIDEO if is_generated else attachment_key(ATTACHMENT)].sha256
        if known and known[:2] == (source, self._destination.digest(path)):
            return known
        draft = new_draft()
        target, levels = self._destination.local(draft), []
        if is_generated:
            with self._encoders:
                levels = self._encode(sample, target).counts.tolist()
        else:
            with (
                opened_episode(self._destination, sample) as (archive, _),
                archive.open(video_file(camera)) as recorded,
                target.open("wb") as copy,
            ):
                shutil.copyfileobj(recorded, copy)
        made = MadeVideo(source, str(self._destination.digest(draft)), levels)
        self._destination.move(draft, path)
        return made

    def _encode(self, sample: Sample, target: Path) -> Levels:
        """Encode a clip again. That of a restyled camera gets the format of its recording."""
        levels = Levels()
        with self._destination.open(sample.file_name) as file, videos.reading(file) as clip:
            fps, format = sample.fps, videos.format_of(clip)
            if note := sample.episode:
                with opened_episode(self._destination, sample) as (_, description):
                    fps, format = description.kind.fps, description.formats[note.camera]
            elif format.pix_fmt == VideoFormat().pix_fmt:
                format = VideoFormat(tags=format.tags)
            else:
                format = VideoFormat()
            videos.encode(counted_frames(clip, levels), target, fps, format)
        return levels


def counted_frames(clip: InputContainer, levels: Levels) -> Iterator[av.VideoFrame]:
    """Yield a clip's frames, and add each to the levels."""
    for frame in clip.decode(video=0):
        levels.add(frame.to_ndarray(format="rgb24"))
        yield frame


@contextmanager
def opened_episode(
    destination: Destination, sample: Sample
) -> Iterator[tuple[zipfile.ZipFile, EpisodeDescription]]:
    """Open the attachment of a restyled episode."""
    path = sample.files[attachment_key(ATTACHMENT)].path
    with destination.open(path) as file, zipfile.ZipFile(file) as archive:
        yield archive, EpisodeDescription.model_validate_json(archive.read(DESCRIPTION_FILE))


def camera_of(sample: Sample) -> str:
    return sample.episode.camera if sample.episode else ROLLOUT_CAMERA


def cameras_made_from(sample: Sample) -> list[str]:
    """Return the cameras whose videos come from a sample.

    Those that were not restyled come from the attachment of the first that was.
    """
    note = sample.episode
    if note is None:
        return [ROLLOUT_CAMERA]
    own = [note.camera] if note.is_video else []
    return own + note.recorded if note.is_first else own


def folder_of(sample: Sample) -> str:
    """Return the start of the paths of a sample's dataset. Each split is a dataset of its own."""
    return f"{sample.split}/" if sample.has_split else ""


def place_of(sample: Sample) -> VideoPlace:
    return VideoPlace(sample.row_number // FILES_PER_CHUNK, sample.row_number)


def video_path(sample: Sample, camera: str) -> str:
    return folder_of(sample) + VIDEO_PATH.format(video_key=camera, **place_of(sample)._asdict())
