"""The routes that list the models that the pools serve."""

from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel

from ...jobs.errors import NotFound
from ...spec.jsontext import brief
from ..dependencies import Caller, Service
from ..errors import documented

router = APIRouter()


class ServedModel(BaseModel):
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
    data: list[ServedModel]


@router.get("/models")
def list_models(caller: Caller, service: Service) -> ModelList:
    """List the models that are served. Those with the most ready replicas come first."""
    pools = sorted(service.pools(), key=lambda pool: -pool.replicas)
    cards = service.router.cards()
    models: dict[str, ServedModel] = {}
    for pool in pools:
        served_names = cards[pool.name].served_names if pool.name in cards else ()
        for name in (*served_names, pool.model):
            new = ServedModel(
                id=name, root=pool.model, created=int(pool.bound_at.timestamp()), adapters=[]
            )
            model = models.setdefault(name, new)
            model.adapters = sorted({*model.adapters, *pool.adapters})
    return ModelList(data=list(models.values()))


@router.get("/models/{model_id:path}", responses=documented(NotFound))
def get_model(model_id: str, caller: Caller, service: Service) -> ServedModel:
    """Get one of those models. `GET /models` has its modes, defaults and limits."""
    for model in list_models(caller, service).data:
        if model.id == model_id:
            return model
    raise NotFound(
        f"The model {brief(model_id)} is not served; GET /v1/models lists those that are"
    )
