"""The shape of a Cosmos 3 model, under the names that its config files use.

Defaults are those of diffusers' classes, which a config file may leave out.
"""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

TIME_FEATURES = 256
"""The sines and cosines from which a timestep is embedded."""


class _Config(BaseModel):
    # Published files carry keys that nothing reads, such as `qk_norm` and `clip_output`.
    model_config = ConfigDict(frozen=True, extra="ignore")


class TransformerConfig(_Config):
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 12288
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 8
    head_dim: PositiveInt = 128
    hidden_act: Literal["silu", "relu2"] = "silu"
    attention_bias: bool = False
    rms_norm_eps: float = 1e-6
    qk_norm_for_text: bool = True
    use_und_k_norm_for_gen: bool = False
    vocab_size: PositiveInt = 151936
    latent_channel: PositiveInt = 48
    latent_patch_size: PositiveInt = 2
    patch_latent_dim: PositiveInt = 192
    rope_theta: float = 5e6
    rope_axes_dim: tuple[int, int, int] = (24, 20, 20)
    base_fps: float = 24
    enable_fps_modulation: bool = True
    unified_3d_mrope_reset_spatial_ids: bool = True
    unified_3d_mrope_temporal_modality_margin: int = 15000
    timestep_scale: float = 0.001
    sound_gen: bool = False
    sound_dim: PositiveInt | None = None
    sound_latent_fps: float = 25
    action_gen: bool = False
    action_dim: int | None = None
    num_embodiment_domains: int = 32

    @model_validator(mode="before")
    @classmethod
    def _read_older_rope_key(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("rope_axes_dim") is None:
            axes = (values.get("rope_scaling") or {}).get("mrope_section", (24, 20, 20))
            return {**values, "rope_axes_dim": axes}
        return values

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        if self.patch_latent_dim != self.latent_channel * self.latent_patch_size**2:
            raise ValueError("patch_latent_dim is not latent_channel x latent_patch_size squared")
        return self

    @property
    def gated(self) -> bool:
        return self.hidden_act == "silu"

    @property
    def action_channels(self) -> int | None:
        """The width to which every domain's actions are padded. None without action weights."""
        return self.action_dim if self.action_gen else None

    def block_parameters(self, tensor_parallel: int = 1) -> int:
        """Count the weights in one rank's share of one block, which are the same in both towers."""
        queries = self.num_attention_heads // tensor_parallel
        keys = max(1, self.num_key_value_heads // tensor_parallel)
        mlp = (3 if self.gated else 2) * self.intermediate_size // tensor_parallel
        return self.hidden_size * (2 * (queries + keys) * self.head_dim + mlp)


class VaeConfig(_Config):
    """Wan 2.2's autoencoder. Wan 2.1's, with `is_residual` false, is another network."""

    is_residual: Literal[True]
    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = None
    z_dim: PositiveInt = 16
    dim_mult: tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: PositiveInt = 2
    temperal_downsample: tuple[bool, ...] = (False, True, True)
    in_channels: PositiveInt = 3
    out_channels: PositiveInt = 3
    patch_size: PositiveInt | None = None
    scale_factor_spatial: PositiveInt = 8
    scale_factor_temporal: PositiveInt = 4
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        levels = len(self.dim_mult) - 1
        if self.scale_factor_spatial != (self.patch_size or 1) * 2**levels:
            raise ValueError("scale_factor_spatial does not follow from patch_size and dim_mult")
        if self.scale_factor_temporal != 2 ** sum(self.temperal_downsample):
            raise ValueError("scale_factor_temporal does not follow from temperal_downsample")
        if not len(self.latents_mean) == len(self.latents_std) == self.z_dim:
            raise ValueError("latents_mean and latents_std must have z_dim values each")
        return self

    @property
    def encoder_widths(self) -> list[int]:
        """The channels that enter the first down-block, followed by those that leave each block."""
        return [self.base_dim * factor for factor in (1, *self.dim_mult)]

    @property
    def decoder_widths(self) -> list[int]:
        """The channels that enter the first up-block, followed by those that leave each block."""
        base = self.decoder_base_dim or self.base_dim
        return [base * factor for factor in (self.dim_mult[-1], *self.dim_mult[::-1])]


class SoundConfig(_Config):
    """The decoder of Cosmos 3's audio autoencoder. Variants that no release uses are refused."""

    sampling_rate: PositiveInt = 48000
    vocoder_input_dim: PositiveInt = 64
    dec_dim: PositiveInt = 320
    dec_c_mults: tuple[PositiveInt, ...] = (1, 2, 4, 8, 16)
    dec_strides: tuple[PositiveInt, ...] = (2, 4, 5, 6, 8)
    dec_out_channels: Literal[1, 2] = 2
    dec_type: Literal["oobleck"] = "oobleck"
    activation: Literal["snakebeta"] = "snakebeta"
    snake_logscale: Literal[True] = True
    dec_use_snake: Literal[True] = True
    dec_final_tanh: Literal[False] = False
    dec_use_tanh_at_final: Literal[False] = False
    dec_anti_aliasing: Literal[False] = False
    dec_use_nearest_upsample: Literal[False] = False
    latent_mean: None = None
    latent_std: None = None

    def tokens(self, samples: int) -> int:
        return math.ceil(samples / math.prod(self.dec_strides))


class DistilledConfig(_Config):
    """The stochastic sampler of a distilled checkpoint, whose few noise levels are fixed."""

    t_list: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(min_length=1)
    sample_type: Literal["sde"] = "sde"
    stochastic_sampling: Literal[True] = True
    num_train_timesteps: PositiveInt = 1000
    shift: float = 1.0
    use_dynamic_shifting: Literal[False] = False
    use_karras_sigmas: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    invert_sigmas: Literal[False] = False
    shift_terminal: None = None

    @field_validator("t_list", mode="before")
    @classmethod
    def _drop_final_zero(cls, levels: Any) -> Any:
        """Drop the level after the last step, which NVIDIA's framework may or may not list."""
        return levels[:-1] if isinstance(levels, list) and levels[-1:] == [0] else levels


class SchedulerConfig(_Config):
    """The UniPC solver for flow matching. Options that would change the solver are refused."""

    prediction_type: Literal["flow_prediction"]
    use_flow_sigmas: Literal[True]
    num_train_timesteps: PositiveInt = 1000
    solver_order: Literal[1, 2, 3] = 2
    solver_type: Literal["bh1", "bh2"] = "bh2"
    disable_corrector: tuple[int, ...] = ()
    flow_shift: float = 1.0
    use_karras_sigmas: bool = False
    sigma_min: float | None = None
    sigma_max: float | None = None
    use_native_flow_schedule: bool = False  # This comes from model_index.json.
    final_sigmas_type: Literal["zero"] = "zero"
    lower_order_final: Literal[True] = True
    predict_x0: Literal[True] = True
    thresholding: Literal[False] = False
    use_dynamic_shifting: Literal[False] = False
    use_exponential_sigmas: Literal[False] = False
    use_beta_sigmas: Literal[False] = False
    shift_terminal: None = None

    @model_validator(mode="after")
    def _karras_has_bounds(self) -> Self:
        if self.use_karras_sigmas and not (self.sigma_min and self.sigma_max):
            raise ValueError("use_karras_sigmas needs sigma_min and sigma_max")
        return self


class CausalConfig(_Config):
    """How a causal model makes a clip: a few latent frames at a time, after those it has stored."""

    schema_version: Literal[1] = 1
    mode: Literal["control_video", "action", "views"]
    chunk_size: Literal[1, 2, 3]
    """The latent frames that are denoised together. NVIDIA's older revisions had 4."""
    window_frames: NonNegativeInt
    sink_frames: NonNegativeInt
    hints: tuple[str, ...] = ()
    """The kinds of control that it follows."""
    default_embodiment: str | None = None
    text_sink_tokens: NonNegativeInt = 0
    """How many of a prompt's first tokens are attended to twice."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.mode == "control_video" and self.chunk_size != 1:
            raise ValueError("a model that follows a control must have a chunk_size of 1")
        if self.mode == "action" and self.chunk_size > 2:
            raise ValueError("a model that follows actions must have a chunk_size of 1 or 2")
        if 0 < self.window_frames <= self.sink_frames:
            raise ValueError("sink_frames is not below window_frames")
        return self


class RigConfig(_Config):
    """The cameras that a model makes together, and how much they see of each other."""

    cameras: tuple[str, ...] = Field(min_length=1)
    rows: tuple[NonNegativeInt, ...]
    """Each camera's row in the rig embedding, which is added to all of its tokens."""
    num_embeddings: PositiveInt
    cross_view_past_window_seconds: Annotated[float, Field(ge=0)]
    emphasizes_control: bool
    """Whether a prompt ends with a sentence about following the controls, by default."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len(self.rows) != len(self.cameras) or max(self.rows) >= self.num_embeddings:
            raise ValueError("each camera needs one of the rig embedding's rows in camera_ids")
        return self

    def row_of(self, camera: str) -> int:
        return self.rows[self.cameras.index(camera)]


Activations = Literal["a16", "native"]
"""In NVIDIA's words, whether the linear layers get 16-bit inputs or FP8 ones."""


class EndSteps(_Config):
    """How the first or the last few steps multiply."""

    count: NonNegativeInt = 3
    mode: Activations = "a16"

    def is_exact(self, distance: int) -> bool:
        return self.mode == "a16" and distance < self.count


class StepPolicy(_Config):
    """Which steps multiply in FP8. The defaults are NVIDIA's, which `speedup: fp8` follows too."""

    schema_version: Literal[1] = 1
    type: Literal["first_last_n"] = "first_last_n"
    index_space: Literal["denoising_loop_iteration"] = "denoising_loop_iteration"
    default_mode: Literal["native"] = "native"
    first_steps: EndSteps = EndSteps()
    last_steps: EndSteps = EndSteps()
    overlap: Activations = "a16"
    """For a step that is among both the first and the last."""
    reasoner: Activations = "a16"
    """For the text tower."""

    def is_fp8(self, step: int, steps: int) -> bool:
        first, last = self.first_steps.is_exact(step), self.last_steps.is_exact(steps - 1 - step)
        return self.overlap == "native" if first and last else not (first or last)


EVERY_STEP_IN_FP8 = StepPolicy(first_steps=EndSteps(count=0), last_steps=EndSteps(count=0))
"""What `speedup: fp8` means for a causal model, whose four steps are all first or last ones."""
ALWAYS_FP8 = EVERY_STEP_IN_FP8.model_copy(update={"reasoner": "native"})


class Architecture(_Config):
    transformer: TransformerConfig
    vae: VaeConfig
    scheduler: SchedulerConfig | DistilledConfig
    sound: SoundConfig | None = None
    fp8: StepPolicy | None = None
    """The step policy of a checkpoint whose blocks are stored in FP8. None for any other."""
    causal: CausalConfig | None = None
    rig: RigConfig | None = None

    @model_validator(mode="after")
    def _parts_match(self) -> Self:
        if self.vae.z_dim != self.transformer.latent_channel:
            raise ValueError("the VAE's z_dim is not the transformer's latent_channel")
        if self.sound and self.sound.vocoder_input_dim != self.transformer.sound_dim:
            raise ValueError("the sound tokenizer's channels are not the transformer's sound_dim")
        if self.causal and not self.is_distilled:
            raise ValueError("a causal model needs the scheduler of a distilled one")
        return self

    @property
    def is_distilled(self) -> bool:
        return isinstance(self.scheduler, DistilledConfig)

    def latent_shape(self, width: int, height: int, num_frames: int) -> tuple[int, int, int]:
        """Return the latents' frames, rows and columns."""
        time, space = self.vae.scale_factor_temporal, self.vae.scale_factor_spatial
        return (num_frames - 1) // time + 1, height // space, width // space

    def cross_view_frames(self, fps: float) -> int:
        """Count the latent frames of other cameras that a frame sees: its own and some before."""
        assert self.rig
        # The tolerance is NVIDIA's. It keeps a frame that lies exactly at the window's start.
        seconds = self.rig.cross_view_past_window_seconds + 1e-4
        return 1 + math.floor(seconds * fps / self.vae.scale_factor_temporal)

    def video_tokens(self, width: int, height: int, num_frames: int) -> int:
        frames, rows, columns = self.latent_shape(width, height, num_frames)
        patch = self.transformer.latent_patch_size
        return frames * math.ceil(rows / patch) * math.ceil(columns / patch)
