"""The routes of vLLM-Omni and OpenAI. They make the same jobs as `/jobs` does."""

from fastapi import APIRouter

from . import images, models, videos

router = APIRouter(prefix="/v1", tags=["vLLM-Omni and OpenAI"])
for part in (videos, images, models):
    router.include_router(part.router)
