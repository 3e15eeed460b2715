"""Reads what `transformer/config.json` says of a causal model: its window, inputs and sampler."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat

from ...spec.actions import UNIFIED_WIDTH, Domain
from ...spec.architecture import DistilledConfig, TransformerConfig
from ...spec.controls import Hint
from ...spec.errors import CannotServe
from ...spec.presets import CAUSAL_DEFAULTS
from .files import optional_json

CAUSAL_BLOCK = "cosmos3_nano_sim_bimanual"
"""The key of a causal model's settings. Sim-Transfer's have this name too."""
PIPELINES = ("Cosmos3NanoSimTransferPipeline", "Cosmos3NanoSimBimanualPipeline")
NORMALIZERS = "*action_sources/*.json"


class _Control(BaseModel):
    mode: Literal["control_video"]
    hints: tuple[Hint, ...] = Field(min_length=1)
    transfer_control_attention_mode: Literal["causal_control_with_rgb_history"] | None = None
    share_vision_temporal_positions: Literal[True] = True


class _Embodiment(BaseModel):
    domain_id: NonNegativeInt


class _NormalizerFile(BaseModel):
    artifact_path: str = Field(pattern=r"^(\w[\w.-]*/)*\w[\w.-]*$")
    """The pattern keeps it inside the checkpoint's folder."""


class _Normalizer(BaseModel):
    method: Literal["global_asinh_unified_v1"] | None = None
    source: _NormalizerFile


class _Actions(BaseModel):
    mode: Literal["action"]
    schema_version: Literal[5]
    action_tokens_per_frame: Literal[4] = 4
    embodiments: dict[str, _Embodiment] = Field(min_length=1)
    default_embodiment: str | None = None
    normalizer: _Normalizer | None = None


class CausalSettings(BaseModel):
    """The settings under `CAUSAL_BLOCK`. They go before those of the checkpoint's other files."""

    schema_version: Literal[1]
    chunk_size: int
    window_frames: int | None
    sink_frames: int
    conditioning: Annotated[_Control | _Actions, Field(discriminator="mode")]
    fixed_step_sampler_config: DistilledConfig | None = None
    base_fps: PositiveFloat | None = None
    enable_fps_modulation: bool | None = None
    unified_3d_mrope_reset_spatial_ids: bool | None = None
    unified_3d_mrope_temporal_modality_margin: int | None = Field(
        None, alias="temporal_modality_margin"
    )

    def card_fields(self, architecture: dict[str, Any], folder: Path) -> dict[str, Any]:
        """Return the fields of the model's card, given those of its `architecture` so far."""
        own = self.model_dump(exclude_none=True)
        positions = {name: own[name] for name in own.keys() & TransformerConfig.model_fields}
        transformer = architecture["transformer"] | positions
        causal = own["conditioning"] | {"window_frames": 0} | own
        fields = {
            "architecture": architecture | {"transformer": transformer, "causal": causal},
            "defaults": CAUSAL_DEFAULTS,
        }
        actions = self.conditioning
        if isinstance(actions, _Actions):
            fields["domains"] = {
                name: Domain(embodiment.domain_id, UNIFIED_WIDTH)
                for name, embodiment in actions.embodiments.items()
            }
            if actions.normalizer:
                normalizer = optional_json(folder / actions.normalizer.source.artifact_path)
                fields["action_stats"] = normalizer.get("global")
        return fields


def is_causal(name: str, index: dict[str, Any], transformer: dict[str, Any]) -> bool:
    """Return whether a checkpoint is causal. One that says so without its settings is refused."""
    has_block = bool(transformer.get(CAUSAL_BLOCK))
    if index.get("_class_name") in PIPELINES and not has_block:
        raise CannotServe(
            f"{name} is a causal checkpoint, and its transformer/config.json lacks {CAUSAL_BLOCK}; "
            "use its latest revision"
        )
    return has_block
