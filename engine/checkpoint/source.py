"""Finds a model by its name, which is a hub id, a folder, `demo` or `random:SHAPE`.

The worker's own process uses this, so it must not import torch.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...spec.architecture import DistilledConfig, SchedulerConfig
from ...spec.card import ModelCard
from ...spec.errors import CannotServe
from ...spec.jsontext import brief
from ...spec.presets import EDGE_DEFAULTS, RANDOM_MODELS

_SHIPPED = {"demo": Path(__file__).parents[1] / "demo"}
_INDEX, _MODULAR_INDEX = "model_index.json", "modular_model_index.json"
_TRANSFORMER, _VAE = "transformer/config.json", "vae/config.json"
_SCHEDULER, _SOUND = "scheduler/scheduler_config.json", "sound_tokenizer/config.json"
_REELQ = "reelq.json"
_OWN_KEYS = ("defaults", "image_defaults", "vocabulary", "action_stats")
_CONFIGS = [_INDEX, _MODULAR_INDEX, _TRANSFORMER, _VAE, _SCHEDULER, _SOUND, _REELQ]
_WEIGHTS = [f"{part}/*.safetensors*" for part in ("transformer", "vae", "sound_tokenizer")]
_SAMPLE_BYTES, _SAMPLE_EVERY_BYTES = 4096, 4 << 20
_PIPELINES = (
    "Cosmos3OmniPipeline",
    "Cosmos3OmniDiffusersPipeline",
    "Cosmos3OmniModularPipeline",
    "Cosmos3DistilledModularPipeline",
)
_DISTILLED = "FlowMatchEulerDiscreteScheduler"
_SCHEDULERS = ("UniPCMultistepScheduler", "Cosmos3EdgeUniPCMultistepScheduler", _DISTILLED)


def is_on_hub(model: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", model)) and not _is_folder(model)


def describe(model: str, revision: str | None = None) -> ModelCard:
    """Read a model's card. For a hub model, this downloads its configs and pins the commit."""
    if is_on_hub(model):
        folder = _download(model, revision, _CONFIGS)
        return _read_card(folder, model, revision=folder.name)
    if revision is not None:
        raise CannotServe(f"--revision is for hub models, and {model} is not one; leave it out")
    if model in RANDOM_MODELS:
        return RANDOM_MODELS[model]
    if model in _SHIPPED:
        return _read_card(_SHIPPED[model], model, revision=None)
    if _is_folder(model):
        folder = Path(model).resolve()
        card = _read_card(folder, str(folder), revision=None)
        return card.model_copy(update={"fingerprint": _fingerprint(folder)})
    raise CannotServe(
        f"There is no model {model!r}. Give a hub id such as nvidia/Cosmos3-Nano, a folder in "
        f"diffusers' layout, or one of {', '.join([*_SHIPPED, *RANDOM_MODELS])}"
    )


def fetch(card: ModelCard) -> Path | None:
    """Return the folder of the weights, downloading them if needed; None for random weights."""
    if card.name in RANDOM_MODELS:
        return None
    if card.revision is None:
        return _SHIPPED.get(card.name, Path(card.name))
    return _download(card.name, card.revision, [*_CONFIGS, *_WEIGHTS, "text_tokenizer/*"])


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that reelq reads, and their indexes."""
    return sorted(path for pattern in _WEIGHTS for path in folder.glob(pattern))


def _fingerprint(folder: Path) -> str:
    """A digest of samples of the weights, since reading all of them would take minutes.

    The samples are so close together that every projection of a real model has one.
    """
    digest = hashlib.sha256()
    for path in weight_files(folder):
        with suppress(OSError), path.open("rb") as file:  # Loading reports an unreadable file.
            size = path.stat().st_size
            for start in range(0, size, min(_SAMPLE_BYTES + size // 1000, _SAMPLE_EVERY_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()[:16]


def _is_folder(name: str) -> bool:
    with suppress(OSError):
        return bool(name) and Path(name).is_dir()
    return False


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=files))
    # The hub client raises its HTTP library's errors as well as its own.
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        pinned = f" --revision {revision}" if revision else ""
        raise CannotServe(
            f"Could not download {model} at revision {revision or 'main'}. Check the name and "
            f"the network; a gated model needs its licence accepted and HF_TOKEN set. For a node "
            f"with no network, fill its cache with `reelq download {model}{pinned}`. ({cause})"
        ) from error


def _read_card(folder: Path, name: str, revision: str | None) -> ModelCard:
    def optional(file: str) -> dict[str, Any]:
        return read_json(folder / file) if (folder / file).exists() else {}

    modular = optional(_MODULAR_INDEX)
    index = modular | (optional(_INDEX) if modular else read_json(folder / _INDEX))
    transformer, vae, scheduler = (read_json(folder / f) for f in (_TRANSFORMER, _VAE, _SCHEDULER))
    for file, config, known in ((_INDEX, index, _PIPELINES), (_SCHEDULER, scheduler, _SCHEDULERS)):
        if (found := config.get("_class_name")) not in known:
            raise CannotServe(f"{name}: {file} is for {found}; reelq runs {' or '.join(known)}")
    if transformer.get("quantization_config"):
        raise CannotServe(
            f"{name} holds quantized weights; serve the BF16 checkpoint, and ask for speedup fp8"
        )
    with _explaining_bad_config(name):
        architecture = {"transformer": transformer, "vae": vae}
        sampler = _sampler(scheduler, index)
        has_sound = transformer.get("sound_gen") and isinstance(sampler, SchedulerConfig)
        sound = optional(_SOUND) if has_sound else None
        card = EDGE_DEFAULTS if transformer.get("hidden_act") == "relu2" else {}
        own = optional(_REELQ)
        return ModelCard.model_validate(
            card
            | (_distilled_task(name, index) if isinstance(sampler, DistilledConfig) else {})
            | {key: own[key] for key in _OWN_KEYS if key in own}
            | {"name": name, "revision": revision}
            | {"architecture": architecture | {"scheduler": sampler, "sound": sound or None}}
        )


def _distilled_task(name: str, index: dict[str, Any]) -> dict[str, Any]:
    """Only a distilled checkpoint's name tells its task.

    Other checkpoints ignore the index's system prompt, since diffusers saves it as on by default.
    """
    tasks = re.findall(r"(text2image|image2video)[-_]?4step", name.lower())
    return {
        "task": tasks[-1] if tasks else None,
        "use_system_prompt": index.get("default_use_system_prompt") or False,
    }


def _sampler(config: dict[str, Any], index: dict[str, Any]) -> SchedulerConfig | DistilledConfig:
    if config["_class_name"] == _DISTILLED:
        # vLLM-Omni reads the noise levels from the scheduler, and diffusers from the index.
        fixed = config.get("fixed_step_sampler_config") or {"t_list": index.get("distilled_sigmas")}
        return DistilledConfig.model_validate(config | fixed)
    native = index.get("use_native_flow_schedule", False)
    return SchedulerConfig.model_validate(config | {"use_native_flow_schedule": native})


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
def _explaining_bad_config(name: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problems = [
            ".".join(map(str, each["loc"])).removeprefix("architecture.")
            + ("" if isinstance(each["input"], dict) else f" = {brief(each['input'])}")
            + f": {each['msg']}"
            for each in error.errors()
        ]
        raise CannotServe(f"{name} has a config reelq cannot run: {'; '.join(problems)}") from None
