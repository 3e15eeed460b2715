"""Fetches and decodes the frames of a job's clip, and those of its source."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from ..spec.errors import InvalidRequest
from ..spec.job import Job, camera_artifact
from ..spec.upload import PreviewLink, inputs_of
from ..spec.views import view_input_name
from .errors import Unreachable
from .session import LONG_CALL_SECONDS, Session

if TYPE_CHECKING:
    from av import VideoFrame
    from PIL.Image import Image


@contextmanager
def clip_of(session: Session, job: Job, camera: str | None = None) -> Iterator[Path]:
    """Yield a temporary copy of the job's clip, or of one camera's."""
    clip = job.views[camera] if camera else job.output
    route = f"artifacts/{camera_artifact(camera)}" if camera else "video"
    assert clip
    with tempfile.TemporaryDirectory() as folder:
        yield session.download(f"/jobs/{job.id}/{route}", clip.sha256, Path(folder, "clip"))


@contextmanager
def source_of(session: Session, job: Job, camera: str | None = None) -> Iterator[Path]:
    """Yield a temporary copy of the job's input, or else its first control, as the model got it.

    A camera's source is its control. The server makes the copy, since only that can read every
    format, and knows the crop and the rate.
    """
    name = next(iter(inputs_of(job.request)), None)
    if camera:
        name = view_input_name(list(job.views).index(camera), "control")
    if name is None:
        raise InvalidRequest("source: the row has no input or control to show; leave --source out")
    route = f"/jobs/{job.id}/previews/{name}"
    link = session.ask(PreviewLink, "GET", route, timeout=LONG_CALL_SECONDS)
    with tempfile.NamedTemporaryFile() as file:
        try:  # The link is signed, and a store refuses it together with the session's key.
            with httpx.stream("GET", link.url, timeout=LONG_CALL_SECONDS) as response:
                file.writelines(response.raise_for_status().iter_bytes())
        except httpx.HTTPError as error:
            raise Unreachable(f"Cannot fetch {job.id}'s source ({type(error).__name__})") from None
        file.flush()
        yield Path(file.name)


def pictures(path: Path) -> Iterator["Image"]:
    """Yield all frames of a clip, one at a time."""
    return map(_picture, _decoded(path))


def pictures_at(path: Path, numbers: Sequence[int], longest_side: int) -> list["Image"]:
    """Return the frames with these ascending numbers. The last stands in for those past the end."""

    def small(frame: "VideoFrame") -> "Image":
        picture = _picture(frame)
        picture.thumbnail((longest_side, longest_side))
        return picture

    found, frame = [], None
    for number, frame in enumerate(_decoded(path)):
        if number in numbers:
            found.append(small(frame))
    if frame is None:
        raise InvalidRequest("The clip has no frames")
    return found + [small(frame)] * (len(numbers) - len(found))


def _decoded(path: Path) -> Iterator["VideoFrame"]:
    import av  # It is slow to import.

    try:
        with av.open(path) as container:
            yield from container.decode(video=0)
    except (av.FFmpegError, IndexError):
        raise InvalidRequest("The clip cannot be decoded") from None


def _picture(frame: "VideoFrame") -> "Image":
    picture: Image = frame.to_image()  # type: ignore[no-untyped-call]
    return picture
