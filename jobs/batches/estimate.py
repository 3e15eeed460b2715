"""Estimates the GPU time and storage of requests, and finds those that a pool cannot run."""

from dataclasses import dataclass

import sqlalchemy as sa

from ...spec.batch import Cost, Estimate, EstimateRequest
from ...spec.card import ModelCard
from ...spec.cost import flops
from ...spec.errors import InvalidRequest
from ...spec.job import Failure
from ...spec.presets import DEFAULT_MODEL, PUBLISHED_MODELS
from ...spec.request import parse_request
from ...spec.resolve import card_to_guess_with, resolve
from ...spec.upload import NOT_UPLOADED, Source
from ..db.database import Database
from ..db.tables import has_status, jobs
from ..queue.new_jobs import forecast
from ..storage import uploads

_RECENT_JOBS = 500
# Used until a pool has finished a job: what an H100 sustains, and rough sizes of camera footage.
_NOMINAL_FLOPS = 600e12
_NOMINAL_BYTES_PER_PIXEL = {False: 0.03, True: 1.5}


@dataclass(frozen=True)
class _Scale:
    flops_per_second: float | None
    bytes_per_pixel: dict[bool, float]
    """For lossless files (True) and for the others (False)."""


def estimate(
    db: Database, tenant: str, pool: str, card: ModelCard | None, asked: EstimateRequest
) -> Estimate:
    """A pool that has no model yet is taken to serve the default one."""
    model = card or PUBLISHED_MODELS[DEFAULT_MODEL]
    scale = _measure(db, pool, model)
    # One request stands for many prompts, so the warning about unknown words is left to clients.
    for_any_prompt, costs = model.model_copy(update={"vocabulary": ()}), []
    described = {name: Source(**dict(shape)) for name, shape in asked.inputs.items()}
    for fields in asked.requests:
        try:
            request = parse_request(asked.defaults | fields)
            stored = uploads.sources_for(db, tenant, request)
            sources = {
                name: source
                for name, upload in request.inputs.items()
                if (source := stored.get(name) or described.get(upload))
            }
            forecast(request, card, sources)
            named = {*request.inputs.values()} - described.keys()
            uploads.require(db, tenant, {name for name in named if not name.endswith(NOT_UPLOADED)})
            recipe = resolve(
                request, for_any_prompt if card else card_to_guess_with(request), sources
            )
        except InvalidRequest as error:
            costs.append(Cost(error=Failure(code=error.code, message=error.message)))
            continue
        pixels = recipe.width * recipe.height * recipe.num_frames
        lossless = recipe.lossless or recipe.num_frames == 1
        seconds = flops(recipe, model) / (scale.flops_per_second or _NOMINAL_FLOPS)
        size = round(pixels * scale.bytes_per_pixel[lossless])
        costs.append(Cost(gpu_seconds=seconds, bytes=size, warnings=list(recipe.warnings)))
    measured, words = scale.flops_per_second is not None, list(model.vocabulary)
    return Estimate(model=model.name, measured=measured, data=costs, vocabulary=words)


def _measure(db: Database, pool: str, model: ModelCard) -> _Scale:
    latest = (
        sa.select(jobs.c.pool, jobs.c.work, jobs.c.gpu_seconds, jobs.c.output, jobs.c.provenance)
        .add_columns(jobs.c.recipe.contains('"lossless":true').label("lossless"))
        .where(has_status("succeeded"))
        .order_by(jobs.c.created_at.desc())
        .limit(_RECENT_JOBS)
    )
    with db.connect() as connection:
        ours = [
            job
            for job in connection.execute(latest)
            if job.output
            and job.pool == pool
            and job.provenance["model"] == model.name
            and job.work
        ]
    sizes = dict(_NOMINAL_BYTES_PER_PIXEL)
    for lossless in sizes:
        files = [
            job.output
            for job in ours
            if lossless == (job.lossless or job.output["num_frames"] == 1)
        ]
        if pixels := sum(file["width"] * file["height"] * file["num_frames"] for file in files):
            sizes[lossless] = sum(file["bytes"] for file in files) / pixels
    seconds = sum(job.gpu_seconds for job in ours)
    return _Scale(sum(job.work for job in ours) / seconds if seconds else None, sizes)
