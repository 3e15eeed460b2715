"""Reads what cosmos-framework, NVIDIA's trainer, writes: its exports and its names for tensors."""

import re
import shlex
from pathlib import Path
from typing import Any

from ...spec.architecture import Architecture, DistilledConfig
from ...spec.errors import CannotServe
from .files import StoredTensor, optional_json, shards, stored_tensors
from .settings import POSITIONS

# PEFT, diffusers, ComfyUI and the framework each put their own wrappers' names in front.
_OUTER = "base_model|transformer|diffusion_model|unet|model|net|language_model"
# Compiling, DDP, FSDP and activation checkpointing may wrap a module at any depth.
_INNER = "_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module"
_KOHYAS_WRAPPERS = re.compile(rf"^lora_(({_OUTER}|{_INNER})_)+")
_RENAMED = [
    (re.compile(rf"\b{theirs}\b"), ours)
    for theirs, ours in {
        r"([qkv])_proj_moe_gen": r"add_\1_proj",
        r"o_proj_moe_gen": "to_add_out",
        r"([qk])_norm_moe_gen": r"norm_added_\1",
        r"([qkv])_proj": r"to_\1",
        r"o_proj": "to_out",
        r"([qk])_norm": r"norm_\1",
        r"vae2llm": "proj_in",
        r"llm2vae": "proj_out",
        r"action2llm": "action_proj_in",
        r"llm2action": "action_proj_out",
        r"sound2llm": "audio_proj_in",
        r"llm2sound": "audio_proj_out",
        r"sound_modality_embed": "audio_modality_embed",
        r"time_embedder\.mlp\.0": "time_embedder.linear_1",
        r"time_embedder\.mlp\.2": "time_embedder.linear_2",
    }.items()
]


def without_training_wrappers(name: str) -> str:
    return re.sub(rf"\b({_INNER})\.", "", name)


def with_dots(name: str) -> str:
    """Restore the dots in a layer's name from kohya's trainers, which write underscores."""
    if not _KOHYAS_WRAPPERS.match(name):
        return name
    name = re.sub(rf"_({_INNER})(?=_)", "", _KOHYAS_WRAPPERS.sub("", name))
    name = re.sub(r"^layers_(\d+)_(self_attn|mlp_moe_gen|mlp)_", r"layers.\1.\2.", name)
    name = re.sub(r"^time_embedder_mlp_", "time_embedder.mlp.", name)
    return re.sub(r"^time_embedder_", "time_embedder.", name)


def diffusers_name(name: str) -> str:
    """Return diffusers' name for one of the transformer's tensors, whoever saved it."""
    name = re.sub(rf"^(({_OUTER})\.)+", "", without_training_wrappers(name))
    for theirs, ours in _RENAMED:
        name = theirs.sub(ours, name)
    return name


def export_config(folder: Path) -> dict[str, Any] | None:
    """Return the settings that an export was trained with, or None if the folder is not an
    export."""
    return None if any(folder.glob("*model_index.json")) else training_config(folder)


def training_config(folder: Path) -> dict[str, Any] | None:
    """Return the framework's settings, which its converter also leaves in diffusers' layout."""
    model = optional_json(folder / "config.json").get("model")
    config = model.get("config") if isinstance(model, dict) else None
    return config if isinstance(config, dict) else None


def export_files(folder: Path) -> list[Path]:
    return shards(folder, "model")


def export_tensors(folder: Path) -> list[StoredTensor]:
    return [tensor for path in export_files(folder) for tensor in stored_tensors(path)]


def export_architecture(folder: Path, base: Architecture) -> dict[str, Any]:
    """Return the fields of an export's architecture.

    They are the base's with the export's own settings, less any part that it has no tensors for.
    """
    shapes = {diffusers_name(tensor.name): tensor.shape for tensor in export_tensors(folder)}
    config = export_config(folder) or {}
    expert = config.get("diffusion_expert_config") or {}
    own = {key: expert[key] for key in POSITIONS if key in expert}
    if "timestep_range" in expert:
        own["timestep_scale"] = expert["timestep_range"] / base.scheduler.num_train_timesteps
    own["sound_latent_fps"] = config.get("sound_latent_fps", base.transformer.sound_latent_fps)
    domains, width = shapes.get("action_proj_out.bias.weight", (0, 0))
    own |= {"action_gen": bool(width), "action_dim": width, "num_embodiment_domains": domains}
    scheduler = fixed_steps(config) or base.scheduler
    is_distilled = isinstance(scheduler, DistilledConfig)
    if is_distilled and config.get("fixed_step_sampler_config", True) is None:
        raise CannotServe(f"{folder} is not distilled, so give it a --base-model that is not")
    sound = base.sound if "audio_modality_embed" in shapes and not is_distilled else None
    transformer = dict(base.transformer) | own
    return dict(base, transformer=transformer, scheduler=scheduler, sound=sound, fp8=None)


def fixed_steps(config: dict[str, Any]) -> DistilledConfig | None:
    """Return the sampler of a distilled model, or None for one that is not distilled."""
    fixed = config.get("fixed_step_sampler_config")
    return DistilledConfig.model_validate(fixed) if fixed else None


def refuse_training_checkpoint(folder: Path) -> None:
    """Raise `CannotServe` with the command to export it, if the folder holds a training checkpoint.

    Its index is a pickle, and loading one runs whatever code it holds.
    """
    patterns = "*.distcp", "model/*.distcp", "iter_*/model/*.distcp", "*/iter_*/model/*.distcp"
    found = [path for pattern in patterns for path in folder.glob(pattern)]
    if not found:
        return
    shard = max(found)
    checkpoint = shard.parents[1] if shard.parent.name == "model" else shard.parent
    runs = [parent for parent in checkpoint.parents if (parent / "config.yaml").exists()]
    run = runs[0] if runs else Path("RUN_DIR")
    command = ["python", "-m", "cosmos_framework.scripts.export_model"]
    command += ["--checkpoint-path", str(checkpoint), "--config-file", str(run / "config.yaml")]
    command += ["-o", str(run / "model")]
    raise CannotServe(
        f"{folder} holds a training checkpoint, which reelq does not unpickle. Export it in "
        f"cosmos-framework's environment, and give reelq {run / 'model'}:\n\n{shlex.join(command)}"
    )
