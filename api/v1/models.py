"""The route that lists the models that the pools serve."""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel

from ..dependencies import Caller, Service

router = APIRouter()


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "reelq"
    root: str
    permission: list[Any] = []
    adapters: list[str]
    """The names that `lora` can have, in any of the model's pools."""


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


@router.get("/models")
def list_models(caller: Caller, service: Service) -> ModelList:
    """List the models that are served. Those with the most ready replicas come first."""
    pools = sorted(service.pools(), key=lambda pool: -pool.replicas)
    since = {pool.model: int(pool.bound_at.timestamp()) for pool in pools}
    models = []
    for name, at in since.items():
        adapters = {each for pool in pools if pool.model == name for each in pool.adapters}
        models.append(Model(id=name, root=name, created=at, adapters=sorted(adapters)))
    return ModelList(data=models)
