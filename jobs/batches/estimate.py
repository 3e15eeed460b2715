"""Estimates the GPU time and storage of requests, and finds those that a pool cannot run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from ...spec.batch import BatchCost, Cost, Estimate, EstimateRequest
from ...spec.card import ModelCard
from ...spec.cost import flops
from ...spec.errors import InvalidRequest
from ...spec.job import UNFINISHED, Failure
from ...spec.presets import DEFAULT_MODEL, PUBLISHED_MODELS
from ...spec.recipe import Recipe
from ...spec.request import JobRequest, parse_request
from ...spec.resolve import card_to_guess_with, resolve
from ...spec.upload import NOT_UPLOADED, Source, Sources
from ..db.database import Database
from ..db.tables import BatchRecord, has_status, jobs
from ..queue.new_jobs import forecast
from ..storage import uploads

_RECENT_JOBS = 500
# These stand in until a pool has finished a job. They are what an H100 sustains, and the rough
# sizes of camera footage.
_NOMINAL_FLOPS = 600e12
_NOMINAL_LOSSY_BYTES_PER_PIXEL = 0.03
_NOMINAL_LOSSLESS_BYTES_PER_PIXEL = 1.5


@dataclass(frozen=True)
class _Rates:
    """How quickly a pool renders, and how large its files are."""

    flops_per_second: float | None
    """None until the pool has finished a job."""
    lossy_bytes_per_pixel: float
    lossless_bytes_per_pixel: float

    def cost_of(self, recipe: Recipe, model: ModelCard) -> Cost:
        seconds = flops(recipe, model) / (self.flops_per_second or _NOMINAL_FLOPS)
        pixels = recipe.width * recipe.height * recipe.num_frames
        if recipe.views:  # Each camera is stored on its own, and again beside the others.
            pixels = recipe.cameras * pixels + math.prod(recipe.video_size) * recipe.num_frames
        if recipe.lossless or recipe.num_frames == 1:
            size = pixels * self.lossless_bytes_per_pixel
        else:
            size = pixels * self.lossy_bytes_per_pixel
        return Cost(gpu_seconds=seconds, bytes=round(size), warnings=list(recipe.warnings))


def estimate(
    db: Database, tenant: str, pool: str, card: ModelCard | None, asked: EstimateRequest
) -> Estimate:
    """Return each request's cost or error. A pool with no model is taken to serve the default."""
    model = card or PUBLISHED_MODELS[DEFAULT_MODEL]
    rates = _measure(db, pool, model)
    # One request stands for many prompts, so the warning about unknown words is left to clients.
    for_any_prompt = model.model_copy(update={"vocabulary": ()})
    described = {name: Source(**dict(shape)) for name, shape in asked.inputs.items()}
    costs = []
    for fields in asked.requests:
        try:
            request = parse_request(asked.defaults | fields)
            sources = _sources_of(db, tenant, request, described)
            forecast(request, card, sources)  # This refuses what a submission would refuse.
            _require_uploads(db, tenant, request, described)
            assumed_card = for_any_prompt if card else card_to_guess_with(request)
            recipe = resolve(request, assumed_card, sources)
        except InvalidRequest as error:
            costs.append(Cost(error=Failure(code=error.code, message=error.message)))
        else:
            costs.append(rates.cost_of(recipe, model))
    return Estimate(
        model=model.name,
        measured=rates.flops_per_second is not None,
        data=costs,
        vocabulary=list(model.vocabulary),
    )


def cost_of(db: Database, batch: BatchRecord) -> BatchCost:
    """Return a batch's GPU time so far and to go.

    The work that is left is priced at the speed of the batch's latest clips, or else of its pool's.
    This reads every unfinished job, so it is not among the figures that clients poll.
    """
    if batch.state == "cancelled" or not batch.unfinished:
        return BatchCost(gpu_seconds=batch.gpu_seconds, gpu_seconds_left=0)
    of_batch = jobs.c.lane_id == batch.lane_id
    made = sa.select(jobs.c.work, jobs.c.gpu_seconds).where(
        has_status("succeeded"), jobs.c.work > 0
    )
    own = made.where(of_batch, jobs.c.finished_at.is_not(None)).order_by(jobs.c.finished_at.desc())
    of_pool = made.where(jobs.c.pool == batch.pool).order_by(jobs.c.created_at.desc())
    with db.connect() as connection:
        recent = connection.execute(own.limit(_RECENT_JOBS)).all()
        recent = recent or connection.execute(of_pool.limit(_RECENT_JOBS)).all()
        of_unfinished = sa.union_all(
            *(sa.select(jobs.c.work).where(of_batch, has_status(status)) for status in UNFINISHED)
        ).subquery()
        sums = (
            sa.func.coalesce(sa.func.sum(of_unfinished.c.work), 0),
            sa.func.count(of_unfinished.c.work),
        )
        work, known = connection.execute(sa.select(*sums)).one()
    if not recent:
        return BatchCost(gpu_seconds=batch.gpu_seconds, gpu_seconds_left=None)
    recent_work = sum(job.work for job in recent)
    # A job that was queued before its pool had a model has no `work`, and counts as average.
    work += max(batch.unfinished - known, 0) * recent_work / len(recent)
    left = work * sum(job.gpu_seconds for job in recent) / recent_work
    return BatchCost(gpu_seconds=batch.gpu_seconds, gpu_seconds_left=left)


def _sources_of(db: Database, tenant: str, request: JobRequest, described: Sources) -> Sources:
    """Return the shape of each input, from its upload or else from the caller's description."""
    stored = uploads.sources_for(db, tenant, request)
    sources = {}
    for name, upload_id in request.inputs.items():
        if source := stored.get(name) or described.get(upload_id):
            sources[name] = source
    return sources


def _require_uploads(db: Database, tenant: str, request: JobRequest, described: Sources) -> None:
    """Refuse an unknown upload, unless the caller has described it or has yet to send it."""
    undescribed = set(request.inputs.values()) - described.keys()
    uploaded = {upload_id for upload_id in undescribed if not upload_id.endswith(NOT_UPLOADED)}
    uploads.require(db, tenant, uploaded)


def _measure(db: Database, pool: str, model: ModelCard) -> _Rates:
    """Return the rates of the pool's recent clips from this model."""
    latest = (
        sa.select(jobs.c.pool, jobs.c.work, jobs.c.gpu_seconds, jobs.c.output, jobs.c.provenance)
        .add_columns(jobs.c.recipe.contains('"lossless":true').label("lossless"))
        .where(has_status("succeeded"))
        .order_by(jobs.c.created_at.desc())
        .limit(_RECENT_JOBS)
    )
    with db.connect() as connection:
        recent = connection.execute(latest).all()
    work = seconds = 0.0
    lossy, lossless = [], []
    for job in recent:
        if job.output and job.pool == pool and job.provenance["model"] == model.name and job.work:
            work += job.work
            seconds += job.gpu_seconds
            if job.lossless or job.output["num_frames"] == 1:
                lossless.append(job.output)
            else:
                lossy.append(job.output)
    return _Rates(
        flops_per_second=work / seconds if seconds else None,
        lossy_bytes_per_pixel=_bytes_per_pixel(lossy, _NOMINAL_LOSSY_BYTES_PER_PIXEL),
        lossless_bytes_per_pixel=_bytes_per_pixel(lossless, _NOMINAL_LOSSLESS_BYTES_PER_PIXEL),
    )


def _bytes_per_pixel(outputs: Sequence[Mapping[str, int]], default: float) -> float:
    pixels = sum(output["width"] * output["height"] * output["num_frames"] for output in outputs)
    if not pixels:
        return default
    return sum(output["bytes"] for output in outputs) / pixels
