"""Finds a model by its name, which is a hub id, a folder, `demo` or `random:SHAPE`.

The worker's own process uses this, so it must not import torch.
"""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...spec.architecture import ALWAYS_FP8, DistilledConfig, SchedulerConfig
from ...spec.binding import identity_of
from ...spec.card import ModelCard
from ...spec.errors import CannotServe
from ...spec.jsontext import brief
from ...spec.presets import EDGE_DEFAULTS, RANDOM_MODELS, why_unsupported
from . import cameras, causal, framework, purpose, settings
from .adapter_files import digest_of, read_adapter
from .files import is_folder, optional_json, read_json
from .hub import download, is_on_hub

_SHIPPED = {"demo": Path(__file__).parents[1] / "demo"}
_INDEX, _MODULAR_INDEX = "model_index.json", "modular_model_index.json"
_TRANSFORMER, _VAE = "transformer/config.json", "vae/config.json"
_SCHEDULER, _SOUND = "scheduler/scheduler_config.json", "sound_tokenizer/config.json"
_CONFIGS = [
    *(_INDEX, _MODULAR_INDEX, _TRANSFORMER, _VAE, _SCHEDULER, _SOUND),
    *("config.json", purpose.CHECKPOINT, purpose.REELQ, causal.NORMALIZERS),
]
_CODEC_WEIGHTS = ["vae/*.safetensors*", "sound_tokenizer/*.safetensors*"]
_TRANSFORMER_WEIGHTS = "transformer/*.safetensors*"
_WEIGHTS = [_TRANSFORMER_WEIGHTS, *_CODEC_WEIGHTS]
_SAMPLE_BYTES, _SAMPLE_EVERY_BYTES = 4096, 4 << 20
_SAMPLED_AT_ONCE = 16  # On a cold disk, each sample waits for its own read.
_PIPELINES = (
    "Cosmos3OmniPipeline",
    "Cosmos3OmniDiffusersPipeline",
    "Cosmos3OmniModularPipeline",
    "Cosmos3DistilledModularPipeline",
    *causal.PIPELINES,
    *cameras.BLOCKS,
)
_DISTILLED = "FlowMatchEulerDiscreteScheduler"
_SCHEDULERS = ("UniPCMultistepScheduler", "Cosmos3EdgeUniPCMultistepScheduler", _DISTILLED)


def describe(model: str, revision: str | None = None, base: str | None = None) -> ModelCard:
    """Read a model's card. For a hub model, this downloads its configs and pins the commit.

    `base` is for a fine-tune that NVIDIA's framework exported, and `revision` is then the base's.
    """
    if is_folder(model) and model not in _SHIPPED:
        folder = Path(model).resolve()
        if framework.export_config(folder) is not None:
            return _describe_export(folder, base, revision)
        if not (folder / _TRANSFORMER).exists():
            framework.refuse_training_checkpoint(folder)
    if base is not None:
        raise CannotServe(
            f"--base-model is for a folder that cosmos-framework's export_model wrote, and {model} "
            "is not one. For an adapter, serve its base model with --lora NAME=PATH"
        )
    if is_on_hub(model):
        _refuse_unsupported(model, model)
        folder = _download(model, revision, _CONFIGS)
        return _read_card(folder, model, revision=folder.name)
    if revision is not None:
        raise CannotServe(f"--revision is for hub models, and {model} is not one; leave it out")
    if model in RANDOM_MODELS:
        return RANDOM_MODELS[model]
    if model in _SHIPPED or is_folder(model):
        folder = _SHIPPED.get(model) or Path(model).resolve()
        card = _read_card(folder, model if model in _SHIPPED else str(folder), revision=None)
        return card.model_copy(update={"fingerprint": _fingerprint(_files(folder, _WEIGHTS))})
    raise CannotServe(
        f"There is no model {model!r}. Give a hub id such as nvidia/Cosmos3-Nano, a folder in "
        f"diffusers' layout, or one of {', '.join([*_SHIPPED, *RANDOM_MODELS])}"
    )


def fetch(card: ModelCard) -> Path | None:
    """Return the folder of the weights, downloading them if needed; None for random weights.

    For an export, this is its base's folder, whose transformer is not downloaded.
    """
    name = card.base or card.name
    weights = _CODEC_WEIGHTS if card.base else _WEIGHTS
    if name in RANDOM_MODELS:
        return None
    if card.revision is None:
        return _SHIPPED.get(name, Path(name))
    return _download(name, card.revision, [*_CONFIGS, *weights, "text_tokenizer/*"])


def weight_files(card: ModelCard, folder: Path) -> list[Path]:
    """Return the safetensors files that reelq reads and their indexes, in the order of loading."""
    codecs = _files(folder, _CODEC_WEIGHTS)
    if card.base:
        return codecs + framework.export_files(Path(card.name))
    return codecs + _files(folder, [_TRANSFORMER_WEIGHTS])


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))


def _describe_export(folder: Path, base: str | None, revision: str | None) -> ModelCard:
    if base is None:
        raise CannotServe(
            f"{folder} is an export of cosmos-framework, which holds only the transformer. Name "
            "the model that it was tuned from, as in --base-model nvidia/Cosmos3-Nano"
        )
    card, trained = describe(base, revision), framework.export_config(folder) or {}
    if card.architecture.causal or card.architecture.rig:
        kind = "is causal" if card.architecture.causal else "has several cameras"
        raise CannotServe(
            f"--base-model: {base} {kind}, and reelq reads no export of such a model; convert "
            "the fine-tune to diffusers' layout"
        )
    settings.check_training(str(folder), trained, purpose.ignored(folder), is_export=True)
    with _explaining_bad_config(str(folder)):
        architecture = framework.export_architecture(folder, card.architecture)
        own = {"name": str(folder), "base": card.name, "architecture": architecture}
        tuned = purpose.with_purpose(ModelCard.model_validate(dict(card) | own), folder)
    # Samples could miss an adapter, which is all that differs between the exports of a LoRA run.
    adapter = digest_of(read_adapter(folder, tuned.architecture))
    rest = f"{identity_of(card)} {adapter}"
    # The same tensors make other clips under other sampling settings, so those count too.
    if _sampling(tuned) != _sampling(card):
        rest += f" {_sampling(tuned)}"
    fingerprint = _fingerprint(framework.export_files(folder), rest.encode())
    return tuned.model_copy(update={"fingerprint": fingerprint})


def _sampling(card: ModelCard) -> tuple[object, ...]:
    """Return the settings besides the weights that decide what an export's clips look like."""
    config, scheduler = card.architecture.transformer, card.architecture.scheduler
    levels = scheduler.t_list if isinstance(scheduler, DistilledConfig) else None
    return levels, config.timestep_scale, config.sound_latent_fps


def _fingerprint(files: list[Path], rest: bytes = b"") -> str:
    """Return a digest of samples of the weights, since reading all of them would take minutes.

    The samples are so close together that every projection of a real model has one.
    """
    digest = hashlib.sha256(rest)
    with ThreadPoolExecutor(_SAMPLED_AT_ONCE) as threads:
        for samples in threads.map(_samples_of, files):
            digest.update(samples)
    return digest.hexdigest()[:16]


def _samples_of(path: Path) -> bytes:
    samples = bytearray()
    with suppress(OSError), path.open("rb") as file:  # Loading reports an unreadable file.
        size = path.stat().st_size
        for start in range(0, size, min(_SAMPLE_BYTES + size // 1000, _SAMPLE_EVERY_BYTES)):
            samples += os.pread(file.fileno(), _SAMPLE_BYTES, start)
    return bytes(samples)


def _download(model: str, revision: str | None, files: list[str]) -> Path:
    pinned = f" --revision {revision}" if revision else ""
    return download(model, revision, files, f"reelq download {model}{pinned}")


def _read_card(folder: Path, name: str, revision: str | None) -> ModelCard:
    modular = optional_json(folder / _MODULAR_INDEX)
    # A checkpoint needs only one of the two indexes.
    index = modular | optional_json(folder / _INDEX) if modular else read_json(folder / _INDEX)
    backbone = optional_json(folder / _TRANSFORMER).get("backbone_type")
    _refuse_unsupported(name, index.get("_class_name"), backbone)
    transformer = read_json(folder / _TRANSFORMER)
    vae = read_json(folder / _VAE)
    scheduler = read_json(folder / _SCHEDULER)
    for file, config, known in ((_INDEX, index, _PIPELINES), (_SCHEDULER, scheduler, _SCHEDULERS)):
        found = config.get("_class_name")
        if found not in known:
            raise CannotServe(f"{name}: {file} is for {found}; reelq runs {' or '.join(known)}")
    trained, ignored = framework.training_config(folder) or {}, purpose.ignored(folder)
    settings.check_transformer(name, transformer, ignored)
    is_causal = causal.is_causal(name, index, transformer)
    with _explaining_bad_config(name):
        rig = cameras.read_settings(name, index, transformer)
    if rig is None:  # Their blocks say how the multi-camera models attend.
        settings.check_training(name, trained, ignored, is_export=False, is_causal=is_causal)
    fp8 = _step_policy(name, transformer.get("quantization_config"))
    with _explaining_bad_config(name):
        block = (
            causal.CausalSettings.model_validate(transformer[causal.CAUSAL_BLOCK])
            if is_causal
            else None
        )
        own = block or rig
        sampler = (own and own.fixed_step_sampler_config) or _sampler(scheduler, index)
        has_sound = transformer.get("sound_gen") and isinstance(sampler, SchedulerConfig)
        sound = optional_json(folder / _SOUND) if has_sound else None
        is_distilled = isinstance(sampler, DistilledConfig)
        if framework.fixed_steps(trained) and not is_distilled:
            raise CannotServe(
                f"{name}: config.json has a fixed_step_sampler_config, and {_SCHEDULER} has none; "
                "convert the checkpoint again"
            )
        architecture = {
            "transformer": transformer,
            "vae": vae,
            "fp8": fp8,
            "scheduler": sampler,
            "sound": sound or None,
        }
        fields = {
            "name": name,
            "revision": revision,
            "architecture": architecture,
            # Only a distilled checkpoint's index counts, since diffusers saves this as on for all.
            "use_system_prompt": is_distilled and bool(index.get("default_use_system_prompt")),
        }
        defaults = EDGE_DEFAULTS if transformer.get("hidden_act") == "relu2" else {}
        if block:
            fields |= block.card_fields(architecture, folder)
        elif rig:
            fields |= rig.card_fields(architecture)
        return purpose.with_purpose(ModelCard.model_validate(defaults | fields), folder)


def _refuse_unsupported(model: str, *names: object) -> None:
    for name in names:
        if reason := why_unsupported(str(name)):
            raise CannotServe(f"{model} {reason}")


def _sampler(config: dict[str, Any], index: dict[str, Any]) -> SchedulerConfig | DistilledConfig:
    if config["_class_name"] == _DISTILLED:
        # vLLM-Omni reads the noise levels from the scheduler, and diffusers from the index.
        fixed = config.get("fixed_step_sampler_config") or {"t_list": index.get("distilled_sigmas")}
        return DistilledConfig.model_validate(config | fixed)
    native = index.get("use_native_flow_schedule", False)
    return SchedulerConfig.model_validate(config | {"use_native_flow_schedule": native})


def _step_policy(name: str, quantization: Any) -> Any:
    """Return which steps a quantized checkpoint runs in FP8, or None if it is not quantized.

    One that states no policy runs every step in FP8.
    """
    if not quantization:
        return None
    config = quantization if isinstance(quantization, dict) else {}
    method, format = config.get("quant_method"), config.get("quant_algo")
    if (method, format) != ("modelopt", "FP8"):
        raise CannotServe(
            f"{name} is quantized with quant_method {method} and quant_algo {format}, and reelq "
            "runs only modelopt's FP8; serve the BF16 checkpoint, and ask for speedup fp8"
        )
    return (config.get("runtime") or {}).get("diffusion_step_policy") or ALWAYS_FP8


@contextmanager
def _explaining_bad_config(name: str) -> Iterator[None]:
    """Turn a validation error in the block into a `CannotServe` that names each bad setting."""
    try:
        yield
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            setting = ".".join(map(str, detail["loc"])).removeprefix("architecture.")
            if not isinstance(detail["input"], dict):
                setting += f" = {brief(detail['input'])}"
            problems.append(f"{setting}: {detail['msg']}")
        raise CannotServe(f"{name} has a config reelq cannot run: {'; '.join(problems)}") from None
