"""A job before it is stored. Single jobs and the rows of batches are both inserted from this."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ...spec.admission import size_of_job
from ...spec.card import ModelCard
from ...spec.cost import flops
from ...spec.request import JobRequest, Priority
from ...spec.resolve import check_without_card, resolve
from ...spec.upload import INPUT_NAMES, Sources
from ..db.texts import Packed


def new_job_id() -> str:
    """Return a new id. Ids sort by age, which breaks ties and keeps inserts at an index's end."""
    return f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(7)}"


@dataclass(frozen=True, slots=True)
class JobForecast:
    """What a request will need. Its cost is unknown until its pool has a model."""

    release: int
    """The release whose defaults it takes."""
    inputs: Mapping[str, str]
    """The ids of its uploads, by the name of each input."""
    steps: int | None
    work: float | None = None
    """Its floating-point operations."""
    need_tokens: int | None = None
    need_pixels: int | None = None
    warnings: tuple[str, ...] = ()


def forecast(request: JobRequest, card: ModelCard | None, sources: Sources) -> JobForecast:
    """Work out what a request will need. Raises `InvalidRequest` if it cannot run."""
    if card is None:
        check_without_card(request, sources)
        has_chunks = request.action_mode or request.controls or request.num_video_frames_per_chunk
        steps = None if has_chunks else request.num_inference_steps
        return JobForecast(request.release, request.inputs, steps)
    recipe = resolve(request, card, sources)
    size = size_of_job(card.architecture, recipe)
    return JobForecast(
        release=request.release,
        inputs=request.inputs,
        steps=recipe.steps,
        work=flops(recipe, card),
        need_tokens=size.tokens,
        need_pixels=size.pixels,
        warnings=tuple(recipe.warnings),
    )


@dataclass(slots=True, kw_only=True)
class NewJob:
    """A job to insert. The `jobs` table explains the fields that are named after its columns."""

    id: str = field(default_factory=new_job_id)
    pool: str
    priority: Priority
    tenant: str
    request: Packed
    forecast: JobForecast
    upsampling_key: str | None = None
    upsampled_prompt: str | None = None
    upsampled_by: str | None = None
    intake_warnings: tuple[str, ...] = ()
    webhook_url: str | None = None
    idempotency_key: str | None = None
    request_digest: str | None = None
    retry_of: str | None = None
    token_id: str | None = None

    def columns(self) -> dict[str, Any]:
        """Return the job's row, apart from its lane, place and times, which the insert adds."""
        warnings = [*self.intake_warnings, *self.forecast.warnings]
        row = {
            "id": self.id,
            "status": "queued",
            "pool": self.pool,
            "priority": self.priority,
            "tenant": self.tenant,
            "request": self.request.document,
            "request_negative": self.request.negative_digest,
            "release": self.forecast.release,
            "steps": self.forecast.steps,
            "work": self.forecast.work,
            "need_tokens": self.forecast.need_tokens,
            "need_pixels": self.forecast.need_pixels,
            "warnings": warnings or None,
            "intake_warnings": list(self.intake_warnings) or None,
            "awaits_prompt": self.upsampling_key is not None and self.upsampled_prompt is None,
            "upsampling_key": self.upsampling_key,
            "upsampled_prompt": self.upsampled_prompt,
            "upsampled_by": self.upsampled_by,
            "webhook_url": self.webhook_url,
            "idempotency_key": self.idempotency_key,
            "request_digest": self.request_digest,
            "retry_of": self.retry_of,
            "token_id": self.token_id,
        }
        for name in INPUT_NAMES:
            row[name] = self.forecast.inputs.get(name)
        return row

    def view_inputs(self) -> list[dict[str, str]]:
        """Return the job's rows of the table `view_inputs`."""
        return [
            {"job_id": self.id, "name": name, "upload_id": upload_id}
            for name, upload_id in self.forecast.inputs.items()
            if name not in INPUT_NAMES
        ]
