"""The published Cosmos 3 shapes, for `random:` models and for arithmetic before a download."""

import re

from .actions import DOMAINS, UNIFIED_WIDTH, ActionStats, Domain
from .architecture import (
    Architecture,
    CausalConfig,
    DistilledConfig,
    RigConfig,
    SchedulerConfig,
    SoundConfig,
    TransformerConfig,
    VaeConfig,
)
from .card import IMAGE_DEFAULTS, Defaults, ModelCard, Policy
from .driving import CAMERAS

DEFAULT_MODEL = "nvidia/Cosmos3-Nano"
SIM_TRANSFER, SIM_BIMANUAL = f"{DEFAULT_MODEL}-Sim-Transfer", f"{DEFAULT_MODEL}-Sim-Bimanual"
TRANSFER_AUTO, SIM_AUTO = f"{DEFAULT_MODEL}-Transfer-Auto", f"{DEFAULT_MODEL}-Sim-Auto"
TRANSFER_AUTO_DEFAULTS = Defaults(size="480p", num_frames=201, fps=30, guidance_scale=3)
SIM_AUTO_DEFAULTS = Defaults(size="480p", num_frames=297, fps=30)
CAUSAL_DEFAULTS = Defaults(size="480p", num_frames=121, fps=30)
EDGE_DEFAULTS = {
    "defaults": Defaults(size="480p", num_frames=121, guidance_scale=5, flow_shift=3),
    "image_defaults": IMAGE_DEFAULTS.model_copy(update={"size": "640x640"}),
}
# These are the settings of NVIDIA's server for its DROID policies.
DROID_POLICY = Policy(
    domain_name="droid_lerobot",
    raw_action_dim=8,
    action_chunk_size=32,
    action_view_point="concat_view",
    size="480p",
    fps=15,
    num_inference_steps=4,
    guidance_scale=3,
    flow_shift=5,
    takes_state=True,
    view_description=(
        "The top row is from the wrist-mounted camera. The bottom row contains two horizontally "
        "concatenated third-person perspective views of the scene from opposite sides, with the "
        "robot visible."
    ),
)
EDGE_DROID_POLICY = DROID_POLICY.model_copy(update={"guidance_interval": (960.0, 1001.0)})

_SCHEDULER = SchedulerConfig(
    prediction_type="flow_prediction",
    use_flow_sigmas=True,
    use_karras_sigmas=True,
    sigma_min=0.147,
    sigma_max=200,
)
_VAE = VaeConfig(
    is_residual=True,
    base_dim=160,
    decoder_base_dim=256,
    z_dim=48,
    in_channels=12,
    out_channels=12,
    patch_size=2,
    scale_factor_spatial=16,
    latents_mean=(0.0,) * 48,
    latents_std=(1.0,) * 48,
)
_NANO = TransformerConfig(sound_gen=True, sound_dim=64, action_gen=True, action_dim=64)
_SUPER = TransformerConfig(
    hidden_size=5120,
    intermediate_size=25600,
    num_hidden_layers=64,
    num_attention_heads=64,
    sound_gen=True,
    sound_dim=64,
    action_gen=True,
    action_dim=64,
)
_EDGE = TransformerConfig(
    hidden_size=2048,
    intermediate_size=9216,
    num_hidden_layers=28,
    num_attention_heads=16,
    hidden_act="relu2",
    rms_norm_eps=1e-5,
    rope_theta=1e8,
    vocab_size=131072,
    qk_norm_for_text=False,
    use_und_k_norm_for_gen=True,
    action_gen=True,
    action_dim=64,
)
_TINY = TransformerConfig(
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    head_dim=16,
    rope_axes_dim=(4, 2, 2),
    vocab_size=1024,
    sound_gen=True,
    sound_dim=64,
    action_gen=True,
    action_dim=64,
)
_TINY_VAE = _VAE.model_copy(update={"base_dim": 8, "decoder_base_dim": 8, "num_res_blocks": 1})
_TINY_SOUND = SoundConfig(dec_dim=4, dec_c_mults=(1, 1, 2, 2, 4))
_TINY_DEFAULTS = {
    "defaults": Defaults(size="64x64", num_frames=9, num_inference_steps=4),
    "image_defaults": IMAGE_DEFAULTS.model_copy(update={"size": "64x64", "num_inference_steps": 4}),
}

RANDOM_MODELS = {
    name: ModelCard(
        name=name,
        architecture=Architecture(transformer=shape, vae=vae, scheduler=_SCHEDULER, sound=sound),
    ).model_copy(update=defaults)
    for name, shape, vae, sound, defaults in [
        ("random:nano", _NANO, _VAE, SoundConfig(), {}),
        ("random:super", _SUPER, _VAE, SoundConfig(), {}),
        ("random:edge", _EDGE, _VAE, None, EDGE_DEFAULTS),
        ("random:tiny", _TINY, _TINY_VAE, _TINY_SOUND, _TINY_DEFAULTS),
    ]
}
RANDOM_MODELS |= {
    f"{name}-policy": RANDOM_MODELS[name].model_copy(
        update={"name": f"{name}-policy", "policy": DROID_POLICY}
    )
    for name in ("random:nano", "random:tiny")
}

_SIM_TRANSFER = CausalConfig(
    mode="control_video",
    chunk_size=1,
    window_frames=30,
    sink_frames=3,
    hints=("edge", "blur", "depth", "seg"),
)
_SIM_BIMANUAL = CausalConfig(
    mode="action", chunk_size=2, window_frames=64, sink_frames=8, default_embodiment="agibotworld"
)
_UNIFIED_DOMAINS = {
    name: Domain(domain.id, UNIFIED_WIDTH)
    for name, domain in DOMAINS.items()
    if domain.id in (2, 3, 15, 16, 22)
}


def _causal(name: str, base: str, causal: CausalConfig) -> ModelCard:
    """Return the card of a causal model with the layers of `base`."""
    card, has_actions = RANDOM_MODELS[base], causal.mode == "action"
    modalities = {"sound_gen": False, "sound_dim": None, "action_gen": has_actions}
    architecture = Architecture(
        transformer=card.architecture.transformer.model_copy(update=modalities),
        vae=card.architecture.vae,
        scheduler=DistilledConfig(t_list=(1, 15 / 16, 5 / 6, 5 / 8)),
        causal=causal,
    )
    unit_range = ActionStats(q01=[-1.0] * UNIFIED_WIDTH, q99=[1.0] * UNIFIED_WIDTH)
    return ModelCard(
        name=name,
        architecture=architecture,
        defaults=CAUSAL_DEFAULTS if base == "random:nano" else card.defaults,
        domains=_UNIFIED_DOMAINS if has_actions else {},
        action_stats=unit_range if has_actions else None,
    )


RANDOM_MODELS |= {
    name: _causal(name, base, causal)
    for name, base, causal in [
        ("random:sim-transfer", "random:nano", _SIM_TRANSFER),
        ("random:sim-bimanual", "random:nano", _SIM_BIMANUAL),
        ("random:tiny-sim-transfer", "random:tiny", _SIM_TRANSFER),
        ("random:tiny-sim-bimanual", "random:tiny", _SIM_BIMANUAL),
    ]
}

_SIM_AUTO = CausalConfig(
    mode="views", chunk_size=3, window_frames=5, sink_frames=1, text_sink_tokens=4
)


def _with_cameras(name: str, base: str, *, is_causal: bool) -> ModelCard:
    """Return the card of Transfer-Auto or Sim-Auto, with the layers of `base`."""
    card = _causal(name, base, _SIM_AUTO)
    rig = RigConfig(
        cameras=CAMERAS,
        rows=tuple(range(len(CAMERAS))),
        num_embeddings=12,
        cross_view_past_window_seconds=0.4,
        emphasizes_control=not is_causal,
    )
    transformer = card.architecture.transformer.model_copy(update={"base_fps": 30})
    parts: dict[str, object] = {"transformer": transformer, "rig": rig}
    if not is_causal:
        parts |= {"causal": None, "scheduler": _SCHEDULER}
    defaults = SIM_AUTO_DEFAULTS if is_causal else TRANSFER_AUTO_DEFAULTS
    if base == "random:tiny":
        defaults = defaults.model_copy(update=card.defaults.model_dump(exclude_unset=True))
    architecture = card.architecture.model_copy(update=parts)
    return ModelCard(name=name, architecture=architecture, defaults=defaults)


RANDOM_MODELS |= {
    name: _with_cameras(name, base, is_causal=name.endswith("sim-auto"))
    for name, base in [
        ("random:transfer-auto", "random:nano"),
        ("random:sim-auto", "random:nano"),
        ("random:tiny-transfer-auto", "random:tiny"),
        ("random:tiny-sim-auto", "random:tiny"),
    ]
}

PUBLISHED_MODELS = {
    name: RANDOM_MODELS[f"random:{name.rpartition('-')[2].lower()}"].model_copy(
        update={"name": name}
    )
    for name in (DEFAULT_MODEL, "nvidia/Cosmos3-Super", "nvidia/Cosmos3-Edge")
}
PUBLISHED_MODELS |= {
    f"{name}-FP8": PUBLISHED_MODELS[name].in_fp8().model_copy(update={"name": f"{name}-FP8"})
    for name in (DEFAULT_MODEL, "nvidia/Cosmos3-Edge")
}
PUBLISHED_MODELS |= {
    SIM_TRANSFER: _causal(SIM_TRANSFER, "random:nano", _SIM_TRANSFER),
    SIM_BIMANUAL: _causal(SIM_BIMANUAL, "random:nano", _SIM_BIMANUAL),
    TRANSFER_AUTO: _with_cameras(TRANSFER_AUTO, "random:nano", is_causal=False),
    SIM_AUTO: _with_cameras(SIM_AUTO, "random:nano", is_causal=True),
}


def why_unsupported(name: str) -> str | None:
    """Return the end of a sentence that refuses a model or pipeline class, if it is unsupported."""
    if re.search("cosmosdreams", name, re.IGNORECASE):
        return (
            "is one of NVIDIA's older causal checkpoints, which reelq does not run; use "
            "Cosmos3-Nano-Sim-Transfer or -Sim-Bimanual"
        )
    return None
