"""Resolves a job's recipe at its first claim, and stores it so every retry makes the same clip."""

import json

from ...spec.admission import size_of_job
from ...spec.binding import binding_of
from ...spec.card import ModelCard
from ...spec.cost import flops
from ...spec.prompts import with_upsampled
from ...spec.recipe import RECIPE_VERSION, Recipe
from ...spec.request import parse_request
from ...spec.resolve import resolve
from ..db.database import Database
from ..db.tables import JobRecord
from ..db.texts import TextStore
from ..storage import uploads
from . import transitions
from .scheduling import Claim


def recipe_of(db: Database, texts: TextStore, claim: Claim) -> Recipe:
    """Return the job's stored recipe, or else resolve and store one.

    A recipe for another binding or recipe version is replaced. Raises `InvalidRequest` if the
    pool's model cannot run the job.
    """
    job, card = claim.job, claim.card
    if job.recipe and job.recipe_binding == binding_of(card):
        stored = texts.unpack(job.recipe, job.recipe_negative)
        if stored["version"] == RECIPE_VERSION:
            return Recipe.model_validate(stored)
    recipe = recipe_for(db, texts, job, card)
    fields = recipe.model_dump(mode="json")
    packed = texts.pack(fields)
    size = size_of_job(card.architecture, recipe)
    transitions.record(
        db,
        claim.ticket,
        recipe=packed.document,
        recipe_negative=packed.negative_digest,
        recipe_binding=binding_of(card),
        steps=recipe.steps,
        work=flops(recipe, card),
        need_tokens=size.tokens,
        need_pixels=size.pixels,
        warnings=list(dict.fromkeys([*(job.intake_warnings or ()), *recipe.warnings])),
    )
    # A retry must read back exactly this recipe, or it would not recognise its saved states.
    return Recipe.model_validate(fields)


def recipe_for(db: Database, texts: TextStore, job: JobRecord, card: ModelCard) -> Recipe:
    """Resolve the job's request for this model, and store nothing."""
    request = parse_request(texts.unpack(job.request, job.request_negative))
    request = request.stored_by(job.release)
    if job.upsampled_prompt:
        request = with_upsampled(request, json.loads(job.upsampled_prompt))
    return resolve(request, card, uploads.sources_for(db, job.tenant, request))
