"""A job as vLLM-Omni and the OpenAI SDK show one."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict

from ...spec.job import Failure, Job, Status
from ...spec.jsontext import as_text
from ...spec.views import prompt_of
from .actions import VideoAction
from .calls import failure_of, stage_durations

VideoStatus = Literal["queued", "in_progress", "completed", "failed"]

_STATUSES: dict[Status, VideoStatus] = {
    "queued": "queued",
    "running": "in_progress",
    "succeeded": "completed",
    "failed": "failed",
    "cancelled": "failed",
}


class Video(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    """The job's id, which works under `/jobs` too."""
    object: Literal["video"] = "video"
    model: str
    prompt: str
    status: VideoStatus
    progress: int
    """The percentage that is done, from 0 to 100."""
    size: str | None
    seconds: str | None
    """The clip's length, rounded. Like `size` and `fps`, it is null until the pool has a model."""
    fps: float | None
    num_frames: int | None
    duration_s: float | None
    quality: str = "default"
    media_type: str
    file_name: str | None
    created_at: int
    completed_at: int | None
    expires_at: int | None
    """When retention may delete it. For a batch's job, null until the batch has completed."""
    error: Failure | None
    warnings: list[str]
    inference_time_s: float | None
    stage_durations: dict[str, float]
    peak_memory_mb: float
    metrics: dict[str, Any]
    remixed_from_video_id: None = None
    action: VideoAction | None = None
    """The actions of a completed job that has an `action_mode`. A list leaves them out."""

    @classmethod
    def of(cls, job: Job, model: str, recipe: dict[str, Any], expires_at: datetime | None) -> Self:
        """Describe a job. `recipe` is its resolved request, or empty if there is none yet."""
        prompt = job.request["prompt"] or prompt_of(job.request)
        frames, fps = recipe.get("num_frames"), recipe.get("fps")
        duration = frames / fps if frames and fps else None
        ended = int(job.finished_at.timestamp()) if job.finished_at else None
        media_type = "image/png" if job.request.get("num_frames") == 1 else "video/mp4"
        peak_memory_mb = job.provenance.peak_memory_mb if job.provenance else None
        return cls(
            id=job.id,
            model=model,
            prompt=as_text(prompt),
            status=_STATUSES[job.status],
            progress=100 if job.artifacts else 99 * job.progress.step // (job.progress.steps or 1),
            size="{width}x{height}".format(**recipe) if recipe else None,
            seconds=str(max(round(duration), 1)) if duration else None,
            fps=fps,
            num_frames=frames,
            duration_s=duration,
            media_type=media_type,
            file_name=f"{job.id}.{media_type.partition('/')[2]}" if job.output else None,
            created_at=int(job.created_at.timestamp()),
            completed_at=ended,
            expires_at=int(expires_at.timestamp()) if expires_at else None,
            error=failure_of(job),
            warnings=job.warnings,
            inference_time_s=job.timings.total,
            stage_durations=stage_durations(job),
            peak_memory_mb=peak_memory_mb or 0,
            metrics=job.model_dump(include={"queue_position", "eta_seconds", "gpu_seconds"}),
        )


class VideoList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class VideoDeleted(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: bool = True
