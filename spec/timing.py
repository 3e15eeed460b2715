"""A clip's frame rate, and the length of its videos at that rate."""

from .errors import InvalidRequest
from .request import MAX_FPS, JobRequest
from .upload import Source, Sources


def leading_video(sources: Sources) -> Source | None:
    """Return the input, or else the first control. Each of its frames is one of the clip's."""
    return next(iter(sources.values()), None)


def frame_rate(request: JobRequest, sources: Sources, default: float) -> float:
    """Return the request's rate, or else that of its leading video, or else `default`."""
    video = leading_video(sources)
    if request.fps or video is None or not (request.continues_video or request.controls):
        return request.fps or default
    if video.num_frames is None:
        raise InvalidRequest(
            "fps: the video was uploaded before reelq measured rates; set fps, or upload it again"
        )
    if video.fps and not 1 <= video.fps <= MAX_FPS:
        raise InvalidRequest(
            f"fps: the video runs at {video.fps:.4g}, and a clip at 1 to {MAX_FPS}; export it at "
            "such a rate, or set fps to play its frames at another speed"
        )
    return video.fps or default


def count_frames(field: str, video: Source, rate: float | None = None) -> int:
    """Count a video's frames, as they are or once it is sampled at `rate`."""
    if video.num_frames is None:
        raise InvalidRequest(
            f"{field}: this video was uploaded before reelq counted frames; upload it again"
        )
    if rate and video.fps:
        return round(video.num_frames * rate / video.fps)
    return video.num_frames
