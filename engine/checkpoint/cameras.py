"""Reads what `transformer/config.json` says of a model with several cameras."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from ...spec.architecture import DistilledConfig
from ...spec.card import Defaults
from ...spec.driving import CAMERAS
from ...spec.errors import CannotServe
from ...spec.presets import SIM_AUTO_DEFAULTS, TRANSFER_AUTO_DEFAULTS

TRANSFER_BLOCK, SIM_BLOCK = "multiview", "cosmos3_nano_sim_auto"
BLOCKS = {"Cosmos3MultiviewPipeline": TRANSFER_BLOCK, "Cosmos3NanoSimAutoPipeline": SIM_BLOCK}
"""The key of each pipeline's settings."""
_BACKBONE = "cosmos3_multiview"
# NVIDIA's guides and its model card use 3, where the published block has this.
_PUBLISHED_GUIDANCE = 6


def _is_described(camera: str) -> str:
    if camera not in CAMERAS:
        raise ValueError("reelq does not know how a prompt describes this camera")
    return camera


class _Embedding(BaseModel):
    num_embeddings: PositiveInt
    camera_ids: dict[str, NonNegativeInt]


class _InferenceDefaults(BaseModel):
    resolution: Literal["480", "720", 480, 720] | None = None
    fps: PositiveFloat | None = None
    num_inference_steps: PositiveInt | None = Field(None, alias="num_steps")
    guidance_scale: float | None = Field(None, alias="guidance")
    guidance_interval: tuple[float, float] | None = None
    flow_shift: PositiveFloat | None = Field(None, alias="shift")
    control_guidance: float | None = None
    control_guidance_interval: None = None
    normalize_cfg: Literal[False] = False
    emphasize_control_in_prompt: bool = True

    def over(self, usual: Defaults) -> Defaults:
        own = self.model_dump(include=set(Defaults.model_fields), exclude_none=True)
        if self.guidance_scale == _PUBLISHED_GUIDANCE:
            del own["guidance_scale"]
        if self.resolution:
            own["size"] = f"{self.resolution}p"
        return usual.model_copy(update=own)


class _Rig(BaseModel):
    cameras: tuple[Annotated[str, AfterValidator(_is_described)], ...]
    rig_view_embedding: _Embedding
    inference_defaults: _InferenceDefaults = _InferenceDefaults()

    def rig(self, seconds: float, emphasizes_control: bool) -> dict[str, Any]:
        rows = self.rig_view_embedding.camera_ids
        return {
            "cameras": self.cameras,
            "rows": [rows[camera] for camera in self.cameras if camera in rows],
            "num_embeddings": self.rig_view_embedding.num_embeddings,
            "cross_view_past_window_seconds": seconds,
            "emphasizes_control": emphasizes_control,
        }


class TransferAutoSettings(_Rig):
    """The settings under `TRANSFER_BLOCK`."""

    cross_view_past_window_seconds: float
    # Only older revisions have these, and their attention is another.
    attention_scope: None = None
    backend: None = None
    fixed_step_sampler_config: None = None

    def card_fields(self, architecture: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of the model's card, given those of its `architecture` so far."""
        own = self.inference_defaults
        rig = self.rig(self.cross_view_past_window_seconds, own.emphasize_control_in_prompt)
        return {
            "architecture": architecture | {"rig": rig},
            "defaults": own.over(TRANSFER_AUTO_DEFAULTS),
            "transfer_defaults": {"control_guidance": own.control_guidance},
        }


class _Chunk(BaseModel):
    frames_per_chunk: PositiveInt


class _Ring(BaseModel):
    cache_chunks: PositiveInt
    sink_chunks: PositiveInt


class _Replay(BaseModel):
    cross_view_past_window_seconds: float
    control_visibility: Literal["causal"] = "causal"
    controls_read_strict_past_clean_rgb: Literal[True] = True
    clean_pass_causality: Literal["chunk"] = "chunk"
    attention_scope: Literal["decomposed"] = "decomposed"
    deduplicate_cross_view: Literal[True] = True


class _Prompt(BaseModel):
    text_sink_tokens: NonNegativeInt = 0
    emphasize_control_in_prompt: bool = False
    text_position_mode: Literal["fixed"] = "fixed"
    system_prompt_rgb: Literal["av_multiview_transfer"] = "av_multiview_transfer"
    fractional_duration: Literal[False] = False
    media_text_extent: None = None
    media_rope_scale: Annotated[float, Field(ge=1, le=1)] = 1
    sink_age_cap_seconds: None = None


class _Positions(BaseModel):
    base_fps: PositiveFloat | None = None
    enable_fps_modulation: bool | None = None
    unified_3d_mrope_reset_spatial_ids: bool | None = Field(None, alias="reset_spatial_ids")
    unified_3d_mrope_temporal_modality_margin: int | None = Field(
        None, alias="temporal_modality_margin"
    )


class SimAutoSettings(_Rig):
    """The settings under `SIM_BLOCK`. They go before those of the checkpoint's other files."""

    schema_version: Literal[1] = 1
    chunk: _Chunk
    ring: _Ring
    replay: _Replay
    prompt: _Prompt = _Prompt()
    mrope: _Positions = _Positions()
    fixed_step_sampler_config: DistilledConfig | None = None

    def card_fields(self, architecture: dict[str, Any]) -> dict[str, Any]:
        """Return the fields of the model's card, given those of its `architecture` so far."""
        size, prompt = self.chunk.frames_per_chunk, self.prompt
        # The first chunk is one latent frame, and a window counts the frame in progress too.
        causal = {
            "mode": "views",
            "chunk_size": size,
            "window_frames": 2 + size * (self.ring.cache_chunks - 1),
            "sink_frames": 1 + size * (self.ring.sink_chunks - 1),
            "text_sink_tokens": prompt.text_sink_tokens,
        }
        rig = self.rig(
            self.replay.cross_view_past_window_seconds, prompt.emphasize_control_in_prompt
        )
        transformer = architecture["transformer"] | self.mrope.model_dump(exclude_none=True)
        parts = {"transformer": transformer, "causal": causal, "rig": rig}
        return {
            "architecture": architecture | parts,
            "defaults": self.inference_defaults.over(SIM_AUTO_DEFAULTS),
        }


def read_settings(
    name: str, index: dict[str, Any], transformer: dict[str, Any]
) -> TransferAutoSettings | SimAutoSettings | None:
    """Return the settings of a checkpoint with several cameras, or None for any other."""
    if block := transformer.get(SIM_BLOCK):
        return SimAutoSettings.model_validate(block)
    wanted = BLOCKS.get(index.get("_class_name", ""))
    if wanted != SIM_BLOCK and (block := transformer.get(TRANSFER_BLOCK)):
        return TransferAutoSettings.model_validate(block)
    if wanted or transformer.get("backbone_type") == _BACKBONE:
        raise CannotServe(
            f"{name} is a multi-camera checkpoint, and its transformer/config.json lacks "
            f"{wanted or TRANSFER_BLOCK}; use its latest revision"
        )
    return None
