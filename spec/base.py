"""The base classes of the models that travel over HTTP."""

from pydantic import BaseModel, ConfigDict


class Body(BaseModel):
    """What a caller sends. An unknown field is refused, since it is probably a misspelling."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class View(BaseModel):
    """What the server answers. An unknown field is ignored, since a later server may add some."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)
