"""A clip's frame rate, and the length of its videos at that rate."""

from .errors import InvalidRequest
from .request import MAX_FPS, JobRequest
from .upload import Source, Sources


def leading_video(sources: Sources) -> Source | None:
    """Return the input, or else the first control. Each of its frames is one of the clip's."""
    return next(iter(sources.values()), None)


def with_rates(request: JobRequest, sources: Sources) -> Sources:
    """Give numbered frames the clip's rate, since they have none of their own."""
    leading = leading_video(sources)
    if leading is None or not any(map(_lacks_rate, sources.values())):
        return sources
    if _lacks_rate(leading) and request.fps is None:
        raise InvalidRequest(
            "fps: numbered frames and arrays have no rate of their own; set fps to the rate at "
            "which they were recorded"
        )
    rate = leading.fps or request.fps
    return {
        name: source._replace(fps=rate) if _lacks_rate(source) else source
        for name, source in sources.items()
    }


def _lacks_rate(source: Source) -> bool:
    return source.fps is None and (source.num_frames or 0) > 1


def frame_rate(request: JobRequest, sources: Sources, default: float) -> float:
    """Return the request's rate, or else that of its leading video, or else `default`."""
    video = leading_video(sources)
    follows_video = request.continues_video or request.controls or request.views
    if request.fps or video is None or not follows_video:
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
