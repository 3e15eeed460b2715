"""Finding a model by name: a hub id, a folder or `random:SHAPE`. Imports no torch."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ..spec.architecture import Architecture
from ..spec.card import Defaults, ModelCard
from ..spec.errors import CannotServe
from ..spec.jsontext import brief
from ..spec.presets import EDGE_DEFAULTS, RANDOM_MODELS

_INDEX = "model_index.json"
_CONFIGS = {
    "transformer": "transformer/config.json",
    "vae": "vae/config.json",
    "scheduler": "scheduler/scheduler_config.json",
}
_PIPELINES = ("Cosmos3OmniPipeline", "Cosmos3OmniDiffusersPipeline")
_SCHEDULERS = ("UniPCMultistepScheduler", "Cosmos3EdgeUniPCMultistepScheduler")
_WEIGHTS = ["transformer/*.safetensors*", "vae/*.safetensors*", "text_tokenizer/*"]


def is_on_hub(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", model)) and not os.path.isdir(model)


def describe(model: str, revision: str | None = None) -> ModelCard:
    """A model's card. From the hub this downloads four small files and pins the commit."""
    if is_on_hub(model):
        folder = _download(model, revision, [_INDEX, *_CONFIGS.values()])
        return _read_card(folder, model, revision=folder.name)
    if revision is not None:
        raise CannotServe(f"--revision is for hub models, and {model} is not one; leave it out")
    if model in RANDOM_MODELS:
        return RANDOM_MODELS[model]
    if os.path.isdir(model):
        folder = Path(os.path.abspath(model))
        return _read_card(folder, str(folder), revision=None)
    raise CannotServe(
        f"There is no model {model!r}. Give a hub id such as nvidia/Cosmos3-Nano, a folder in "
        f"diffusers' layout, or one of {', '.join(RANDOM_MODELS)}"
    )


def fetch(card: ModelCard) -> Path | None:
    """The folder that holds the weights, downloaded if need be. None for random weights."""
    if card.name in RANDOM_MODELS:
        return None
    if card.revision is None:
        return Path(card.name)
    return _download(card.name, card.revision, [_INDEX, *_CONFIGS.values(), *_WEIGHTS])


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files))
    except (
        Exception
    ) as error:  # The hub client raises its HTTP library's errors as well as its own.
        cause = " ".join(str(error).split())[:300]
        raise CannotServe(
            f"Could not download {model} at revision {revision or 'main'}. Check the name and "
            f"the network; a gated model needs its licence accepted and HF_TOKEN set. ({cause})"
        ) from error


def _read_card(folder: Path, name: str, revision: str | None) -> ModelCard:
    index = read_json(folder / _INDEX)
    configs = {part: read_json(folder / file) for part, file in _CONFIGS.items()}
    for file, config, known in (
        (_INDEX, index, _PIPELINES),
        (_CONFIGS["scheduler"], configs["scheduler"], _SCHEDULERS),
    ):
        if (found := config.get("_class_name")) not in known:
            raise CannotServe(f"{name}: {file} is for {found}; reelq runs {' or '.join(known)}")
    if configs["transformer"].get("quantization_config"):
        raise CannotServe(f"{name} holds quantized weights; use the model's BF16 checkpoint")
    configs["scheduler"]["use_native_flow_schedule"] = index.get("use_native_flow_schedule", False)
    with _explained(name):
        architecture = Architecture.model_validate(configs)
    defaults = Defaults() if architecture.transformer.gated else EDGE_DEFAULTS
    return ModelCard(name=name, revision=revision, architecture=architecture, defaults=defaults)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CannotServe(
            f"{path} is missing: this is not a Cosmos 3 checkpoint in diffusers' layout"
        ) from None
    except (OSError, ValueError) as error:
        raise CannotServe(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(value, dict):
        raise CannotServe(f"{path} does not hold a JSON object")
    return value


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problems = [
            ".".join(map(str, each["loc"]))
            + ("" if isinstance(each["input"], dict) else f" = {brief(each['input'])}")
            + f": {each['msg']}"
            for each in error.errors()
        ]
        raise CannotServe(f"{name} has a config reelq cannot run: {'; '.join(problems)}") from None
