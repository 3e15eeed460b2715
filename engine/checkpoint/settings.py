"""Refuses a checkpoint's settings unless reelq obeys them, or knows them to be harmless."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...spec.architecture import TransformerConfig
from ...spec.jsontext import brief
from .cameras import SIM_BLOCK, TRANSFER_BLOCK
from .causal import CAUSAL_BLOCK
from .files import refuse_any

# reelq's network and samplers are those that these values give.
_REQUIRED: dict[str, Any] = {
    "causal_training_strategy": "none",
    "enable_input_bias": True,
    "joint_attn_implementation": "two_way",
    "position_embedding_type": "unified_3d_mrope",
    "qk_norm_for_diffusion": True,
    "temporal_compression_factor_sound": 1,
    "use_moe": True,
    "video_temporal_causal": False,
    "vision_gen": True,
    "natten_parameter_list": None,
    "flex_attention.enabled": False,
    "rope_scaling.mrope_interleaved": True,
    "rope_scaling.rope_type": "default",
    "diffusion_expert_config.enable_media_modality_embedding": False,
    "diffusion_expert_config.enable_sound_modality_embedding": True,
    "diffusion_expert_config.enable_vision_modality_embeddings": False,
    "diffusion_expert_config.sound_base_temporal_compression_factor": None,
    "diffusion_expert_config.vision_temporal_position_mode": "latent_index",
    "rectified_flow_inference_config.num_train_timesteps": 1000,
    "rectified_flow_inference_config.scheduler_type": "unipc",
    "rectified_flow_inference_config.use_dynamic_shifting": False,
}
# A causal model differs in these. How it was trained to be causal does not change how it runs.
_REQUIRED_IF_CAUSAL = {
    **{key: value for key, value in _REQUIRED.items() if key != "causal_training_strategy"},
    "joint_attn_implementation": "three_way",
    "video_temporal_causal": True,
}
_REQUIRED_WITH_CAMERAS = {
    key: value for key, value in _REQUIRED.items() if key != "joint_attn_implementation"
}
_REQUIRED_OF_SIM_AUTO = _REQUIRED_IF_CAUSAL | {"joint_attn_implementation": "multiview"}
_REQUIRED_BY_BLOCK = {
    CAUSAL_BLOCK: _REQUIRED_IF_CAUSAL,
    SIM_BLOCK: _REQUIRED_OF_SIM_AUTO,
    TRANSFER_BLOCK: _REQUIRED_WITH_CAMERAS,
}
# These settings are groups, whose members are judged one by one.
_GROUPS = {key.partition(".")[0] for key in _REQUIRED if "." in key}

POSITIONS = (
    *("base_fps", "enable_fps_modulation"),
    *("unified_3d_mrope_reset_spatial_ids", "unified_3d_mrope_temporal_modality_margin"),
)
"""The settings of the rotary positions, in which a fine-tune may differ from its base."""

_KNOWN_TO_TRANSFORMER = {
    *TransformerConfig.model_fields,
    *("quantization_config", "rope_scaling.mrope_section"),
    # These matter only in training or to transformers' own classes, or repeat another setting.
    *("attention_dropout", "freeze_und", "initializer_range", "dtype", "torch_dtype", "use_cache"),
    *("backbone_type", "model_type", "transformers_version", "max_position_embeddings"),
    *("qk_norm", "max_action_dim", "temporal_compression_factor"),
}
_KNOWN_TO_FRAMEWORK = {
    *(f"diffusion_expert_config.{key}" for key in (*POSITIONS, "timestep_range")),
    *("fixed_step_sampler_config", "sound_latent_fps", "vlm_config", "lora_alpha"),
    # The tensors and their shapes tell these.
    *("action_gen", "max_action_dim", "num_embodiment_domains", "sound_gen", "sound_dim"),
    *("lora_enabled", "lora_rank", "lora_target_modules", "state_ch", "quantization"),
    *("exclude_reasoner_weights_from_checkpoint", "diffusion_expert_config.patch_spatial"),
    # The base model brings the codecs.
    *("tokenizer", "sound_tokenizer", "load_vision_tokenizer", "latent_downsample_factor"),
    # These matter only in training, or say how the framework spreads and schedules its work.
    *("activation_checkpointing", "attention_io_layout", "compile", "ema", "lbl", "parallelism"),
    *("input_caption_key", "input_image_key", "input_video_key", "log_enc_time_every_n"),
    *("max_num_tokens_after_packing", "precision", "resolution", "state_t"),
    *("rectified_flow_training_config", "rectified_flow_inference_config.shift"),
    *("flex_attention.backend", "flex_attention.mask"),
    "diffusion_expert_config.load_weights_from_pretrained",
    "diffusion_expert_config.max_vae_latent_side_after_patchify",
}


def check_transformer(name: str, config: Mapping[str, Any], ignored: Collection[str]) -> None:
    """Check a `transformer/config.json`. `ignored` has the keys that `reelq.json` vouches for."""
    own = (required for block, required in _REQUIRED_BY_BLOCK.items() if config.get(block))
    unmet = _unmet(config, next(own, _REQUIRED))
    unknown = _unknown(config, {*_KNOWN_TO_TRANSFORMER, *_REQUIRED_BY_BLOCK, *ignored})
    refuse_any(f"{name}: reelq cannot run transformer/config.json", [*unmet, *unknown])


def check_training(
    name: str,
    config: Mapping[str, Any],
    ignored: Collection[str],
    *,
    is_export: bool,
    is_causal: bool = False,
) -> None:
    """Check the framework's settings in a `config.json`.

    In diffusers' layout, NVIDIA's converter has moved all that matters into the other files, so
    only a setting that is known to need another network counts there.
    """
    unknown = _unknown(config, {*_KNOWN_TO_FRAMEWORK, *ignored}) if is_export else ()
    unmet = _unmet(config, _REQUIRED_IF_CAUSAL if is_causal else _REQUIRED)
    refuse_any(f"{name}: reelq cannot run config.json", [*unmet, *unknown])


def _unmet(config: Mapping[str, Any], required: Mapping[str, Any]) -> Iterator[str]:
    for key, value in _flattened(config):
        if key in required and value != required[key]:
            yield f"{key} is {brief(value)}, and only {brief(required[key])} is supported"


def _unknown(config: Mapping[str, Any], known: Collection[str]) -> Iterator[str]:
    for key, value in _flattened(config):
        if key not in known and key not in _REQUIRED:
            yield (
                f"{key} = {brief(value)} is unknown (if it is harmless, list it under ignore in "
                "reelq.json)"
            )


def _flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the settings that have a value, less `_` keys, which only name a class or version."""
    for key, value in config.items():
        if key in _GROUPS and isinstance(value, dict):
            yield from _flattened(value, f"{key}.")
        elif value is not None and not key.startswith("_"):
            yield prefix + key, value
