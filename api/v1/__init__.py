"""vLLM-Omni's and OpenAI's routes, as a translation onto the same jobs."""

from fastapi import APIRouter

from . import images, models, videos

router = APIRouter(prefix="/v1", tags=["vLLM-Omni and OpenAI"])
for part in (videos, images, models):
    router.include_router(part.router)
