"""The routes that list the models that the pools serve."""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel

from ...jobs.errors import NotFound
from ...spec.jsontext import brief
from ..dependencies import Caller, Service
from ..errors import documented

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


@router.get("/models/{model_id:path}", responses=documented(NotFound))
def get_model(model_id: str, caller: Caller, service: Service) -> Model:
    """Get one of those models. `GET /models` has its modes, defaults and limits."""
    for model in list_models(caller, service).data:
        if model.id == model_id:
            return model
    raise NotFound(
        f"The model {brief(model_id)} is not served; GET /v1/models lists those that are"
    )
