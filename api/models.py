"""The route that says what the pools' models can do."""

from fastapi import APIRouter

from ..spec.models import Models
from .dependencies import KeyOrToken, Service

router = APIRouter(tags=["Models"])


@router.get("/models")
def describe_models(caller: KeyOrToken, service: Service) -> Models:
    """List each pool's model, with its modes, adapters, defaults and limits."""
    return service.models()
