"""A job's recipe: resolved at its first claim, and stored so that every retry makes that clip."""

from ...spec.card import ModelCard
from ...spec.cost import flops
from ...spec.recipe import Recipe
from ...spec.request import parse_request
from ...spec.resolve import resolve
from ..db.database import Database
from ..db.texts import Texts
from . import transitions
from .scheduling import Claim


def recipe_of(db: Database, texts: Texts, claim: Claim, card: ModelCard) -> Recipe:
    """Raises `InvalidRequest` for a job, accepted before its pool had a model, that cannot run."""
    job = claim.job
    if job.recipe:
        return Recipe.model_validate(texts.unpack(job.recipe, job.recipe_negative))
    recipe = resolve(parse_request(texts.unpack(job.request, job.request_negative)), card)
    document, negative = texts.pack(recipe.model_dump(mode="json"))
    transitions.record_recipe(
        db,
        claim.ticket,
        recipe=document,
        recipe_negative=negative,
        steps=recipe.num_inference_steps,
        work=flops(recipe, card),
        warnings=list(dict.fromkeys([*(job.warnings or ()), *recipe.warnings])),
    )
    return recipe
