"""Resolves a request to one of NVIDIA's causal models."""

import math
from collections.abc import Iterator
from typing import Any

from . import cameras, rollout, transfer, units
from .actions import CHUNK_SIZE, UNIFIED_WIDTH, ActionStats, unified_slots
from .architecture import CausalConfig
from .card import Defaults, ModelCard
from .errors import InvalidRequest
from .jsontext import brief
from .prompts import Canvas, causal_transfer_texts, plain_text, system_text
from .recipe import ActionRecipe, ResolvedClip, Texts, TransferRecipe
from .request import CAUSAL_FIELDS, JobRequest, fields_with
from .sizes import GRID, TIERS
from .speedups import CAUSAL, approximations
from .timing import leading_video
from .traits import Trait
from .upload import NOT_UPLOADED, Source, Sources

# These limits are NVIDIA's. Its 832x480 stretches a 16:9 picture by 2.6%.
_MOST_STRETCH = 0.03
_MOST_TRANSFER_FRAMES = 601
_PROMPT_TOKENS = 4096
_BIMANUAL_FPS = 30
_TRAINED_TIER = "480p"
_POSE_VALUES = 9


def refuse_stray_fields(request: JobRequest, card: ModelCard) -> None:
    """Refuse the fields of a causal model in a request to another."""
    if stray := [name for name in CAUSAL_FIELDS if getattr(request, name) is not None]:
        raise InvalidRequest(
            f"{', '.join(stray)}: this is for a causal model, and {card.name} is none; leave it out"
        )


def window_defaults(card: ModelCard) -> dict[str, int]:
    """Return the request fields that give the checkpoint's window, if it is causal."""
    causal = card.architecture.causal
    if causal is None:
        return {}
    return {
        "kv_cache_inference_size": causal.window_frames,
        "attention_sink_size": causal.sink_frames,
    }


def example_fields(card: ModelCard, num_frames: int, views: int = 2) -> dict[str, Any]:
    """Return the fields of a request that the model takes, with stand-ins for its inputs."""
    causal, video = card.architecture.causal, f"video_{NOT_UPLOADED}"
    if rig := card.architecture.rig:
        return {
            "views": cameras.example_views(rig, min(len(rig.cameras), views)),
            "num_frames": num_frames,
        }
    if causal is None:
        return {}
    if causal.mode == "control_video":
        return {"controls": {causal.hints[0]: {"input": video}}, "num_frames": num_frames}
    return {
        "action_mode": "forward_dynamics",
        "domain_name": next(iter(card.domains)),
        "action": [[0.0] * UNIFIED_WIDTH] * (num_frames - 1),
        "action_stats": "none",
        "input": video,
    }


def with_checkpoints_defaults(request: JobRequest, card: ModelCard) -> JobRequest:
    """Fill in the window, and the length at which NVIDIA cuts a prompt."""
    own = window_defaults(card) | {"max_sequence_length": _PROMPT_TOKENS}
    return request.model_copy(
        update={name: value for name, value in own.items() if getattr(request, name) is None}
    )


def resolve_clip(
    request: JobRequest, card: ModelCard, values: Defaults, sources: Sources
) -> ResolvedClip:
    """Resolve the clip, and its control or its actions."""
    causal = card.architecture.causal
    assert causal is not None
    _check_sampling(request, card)
    if causal.mode == "action":
        clip = _resolve_bimanual(request, card, causal, values, sources.get("input"))
    elif causal.mode == "views":
        _check_whole_chunks(request, card, causal)
        clip = cameras.resolve_clip(request, card, values, sources)
    else:
        clip = _resolve_transfer(request, card, causal, values, sources)
    return clip._replace(
        chunk_frames=causal.chunk_size * card.architecture.vae.scale_factor_temporal,
        warnings=(*clip.warnings, *_warnings(request, card, clip)),
    )


def _check_sampling(request: JobRequest, card: ModelCard) -> None:
    for field in ("guidance_scale", "control_guidance"):
        if getattr(request, field) not in (None, 1):
            raise InvalidRequest(f"{field}: {card.name} has no guidance; leave it out, or use 1")
    named = [request.speedup] if isinstance(request.speedup, str) else request.speedup
    if useless := approximations([name for name in named if name != "fast"]).difference(CAUSAL):
        raise InvalidRequest(
            f"speedup: {card.name} takes a few short steps without guidance, and so cannot use "
            f"{', '.join(sorted(useless))}; use {', '.join(CAUSAL)} or fast"
        )
    window, sinks = request.kv_cache_inference_size, request.attention_sink_size or 0
    if window and sinks >= window:
        raise InvalidRequest(
            f"attention_sink_size: {sinks} leaves no room in a window of {window} latent frames; "
            "lower it, or raise kv_cache_inference_size"
        )


def _check_whole_chunks(request: JobRequest, card: ModelCard, causal: CausalConfig) -> None:
    """Refuse a window that would cut a chunk in two. The clip's first chunk is one frame."""
    window, sinks = request.kv_cache_inference_size, request.attention_sink_size or 0
    size = causal.chunk_size
    if window and (sinks - 1) % size:
        raise InvalidRequest(
            f"attention_sink_size: {card.name} keeps whole chunks, of one latent frame and then "
            f"{size}; use 1, {1 + size}, {1 + 2 * size} and so on"
        )
    if window and (window - sinks - 1) % size:
        raise InvalidRequest(
            f"kv_cache_inference_size: {card.name} keeps whole chunks of {size} latent frames; use "
            f"{sinks + 1 + size}, {sinks + 1 + 2 * size} and so on, or 0 to keep all"
        )


def _resolve_transfer(
    request: JobRequest, card: ModelCard, causal: CausalConfig, values: Defaults, sources: Sources
) -> ResolvedClip:
    hints = list(request.controls or ())
    if request.action_mode or len(hints) != 1 or hints[0] not in causal.hints:
        field = "action_mode" if request.action_mode else "controls"
        raise InvalidRequest(
            f"{field}: {card.name} only follows a control; give it exactly one of "
            f"{', '.join(causal.hints)}"
        )
    if request.num_first_chunk_conditional_frames:
        raise InvalidRequest(
            f"num_first_chunk_conditional_frames: {card.name} starts from no given frames; leave "
            "it out"
        )
    controls, scene = transfer.resolve_controls(request, sources), leading_video(sources)
    width, height = values.frame_size(request.aspect_ratio, scene)
    num_frames, warnings = transfer.resolve_length(request, sources, values.fps, values.num_frames)
    if scene and not request.match_input:
        warnings += _check_stretch(scene, width, height, is_asked_for=values.size not in TIERS)
    if num_frames > _MOST_TRANSFER_FRAMES:
        warnings.append(
            f"num_frames is {num_frames}, and NVIDIA gives {card.name} for up to "
            f"{_MOST_TRANSFER_FRAMES}, so quality may suffer"
        )
    return ResolvedClip(
        texts=causal_transfer_texts(request, Canvas(width, height, num_frames, values.fps), hints),
        width=width,
        height=height,
        num_frames=num_frames,
        chunk_frames=None,
        chunk_overlap=0,
        input_frames=0,
        given_latent_frames=(),
        transfer=TransferRecipe(
            controls=controls, guidance=1, guidance_interval=None, keep_mask=request.keep_mask
        ),
        warnings=(*warnings, *transfer.unused_fields(request, controls)),
    )


def _check_stretch(scene: Source, width: int, height: int, *, is_asked_for: bool) -> list[str]:
    """Refuse a size that distorts the picture, or only warn if it was given in pixels."""
    ratio = scene.width * height / (scene.height * width)
    stretch = max(ratio, 1 / ratio) - 1
    if stretch <= _MOST_STRETCH:
        return []
    problem = (
        f"{width}x{height} stretches a picture of {scene.width}x{scene.height} by {stretch:.0%}"
    )
    if is_asked_for:
        return [f"size {problem}; match_input gives it its own shape back"]
    scale = math.sqrt(width * height / (scene.width * scene.height))
    sides = (max(round(side * scale / GRID), 1) * GRID for side in (scene.width, scene.height))
    raise InvalidRequest(
        f"size: this model crops nothing, and {problem}; set match_input to get its own shape "
        f"back, or give a size in pixels, such as {'x'.join(map(str, sides))}"
    )


def _resolve_bimanual(
    request: JobRequest,
    card: ModelCard,
    causal: CausalConfig,
    values: Defaults,
    source: Source | None,
) -> ResolvedClip:
    if request.action_mode != "forward_dynamics":
        raise InvalidRequest(
            f"action_mode: {card.name} only makes video from an image and actions; use "
            "forward_dynamics, with input and action"
        )
    rollout.check_input(request)
    if request.state or request.format_prompt_as_json:
        field = "state" if request.state else "format_prompt_as_json"
        raise InvalidRequest(f"{field}: {card.name} was trained without this; leave it out")
    rows = request.action or []
    count = rollout.count_actions(request, request.action_chunk_size or CHUNK_SIZE, len(rows))
    names = _domain_names(request, card, causal, len(rows))[:count]
    ids = tuple(card.domains[name].id for name in names)
    _check_rows(request, card, rows[:count], names)
    canvas, picture = rollout.fit_to_canvas(request, card, source)
    width, height = rollout.frame_size_of(request, card, source)
    actions = ActionRecipe(
        mode="forward_dynamics",
        domain_name=names[0],
        domain_id=ids[0],
        domain_ids=ids if len(set(ids)) > 1 else None,
        width=UNIFIED_WIDTH,
        given=rows[:count],
        stats=_stats(request, card, names[0]),
        canvas=canvas,
        picture=picture,
    )
    if request.action_stats != "none":
        _check_units(actions)
    system = system_text(request, Canvas(*canvas, count + 1, values.fps), on_by_default=False)
    return ResolvedClip(
        texts=Texts(plain_text(request.prompt), negative_prompt="", system_prompt=system),
        width=width,
        height=height,
        num_frames=count + 1,
        chunk_frames=None,
        chunk_overlap=0,
        input_frames=1,
        given_latent_frames=(0,),
        actions=actions,
        warnings=tuple(_bimanual_warnings(request, card, values.fps, count)),
    )


def _domain_names(
    request: JobRequest, card: ModelCard, causal: CausalConfig, rows: int
) -> list[str]:
    """Return the domain of each row."""
    field = "domain_names" if request.domain_names else "domain_name"
    if request.domain_names and request.domain_name:
        raise InvalidRequest("domain_names: give either this or domain_name, not both")
    names = list(request.domain_names or [request.domain_name or causal.default_embodiment or ""])
    if len(names) not in (1, rows):
        raise InvalidRequest(
            f"domain_names: {len(names)} names do not match the {rows} actions; give one for each"
        )
    if unknown := set(names).difference(card.domains):
        raise InvalidRequest(
            f"{field}: {brief(min(unknown))} is not a domain of {card.name}; use one of "
            f"{', '.join(card.domains)}"
        )
    return names * (rows // len(names))


def _check_rows(
    request: JobRequest, card: ModelCard, rows: list[list[float]], names: list[str]
) -> None:
    """Refuse an action of another form, or with a value in a column that its domain lacks."""
    if request.raw_action_dim not in (None, UNIFIED_WIDTH):
        raise InvalidRequest(f"raw_action_dim: {card.name} takes {UNIFIED_WIDTH}; leave it out")
    for number, (row, name) in enumerate(zip(rows, names, strict=True)):
        if len(row) != UNIFIED_WIDTH:
            raise InvalidRequest(
                f"action: row {number} has {len(row)} values, and {card.name} takes "
                f"{UNIFIED_WIDTH} in every domain, with zeros for the parts that a robot lacks"
            )
        slots = unified_slots(card.domains[name].id)
        stray = [column for column, value in enumerate(row) if value and column not in slots]
        if stray and request.action_stats != "none":
            raise InvalidRequest(
                f"action: row {number} has {row[stray[0]]:g} in column {stray[0]}, which {name} "
                "does not use; set it to 0, or give another domain_name"
            )


def _stats(request: JobRequest, card: ModelCard, domain_name: str) -> ActionStats | None:
    """Return the statistics that bring real units into the model's, unless the rows are there."""
    if request.action_space and isinstance(request.action_stats, ActionStats):
        raise InvalidRequest(
            "action_space: this says that the actions are normalised, and action_stats that they "
            "are not; leave one of them out"
        )
    if request.action_space or request.action_stats == "none":
        return None
    stats = units.stats_for(request, card, domain_name, UNIFIED_WIDTH)
    if stats is None:
        raise InvalidRequest(
            f"action_space: {card.name} came without its normaliser; give action_stats, or "
            "normalise the actions and set this to normalized_unified_v1"
        )
    return stats


def _check_units(actions: ActionRecipe) -> None:
    """Refuse actions that are plainly not in the units that the request says."""
    rows = actions.given or []
    slots = [unified_slots(actions.domain_of(number)) for number in range(len(rows))]
    if actions.stats:
        units.require_unified_within_stats(rows, slots, actions.stats)
    elif units.has_true_rotations(
        [row[min(used) :][:_POSE_VALUES] for row, used in zip(rows, slots, strict=True)]
    ):
        raise InvalidRequest(
            "action_space: the poses have true rotations, so these are real units; leave it out "
            'to have them normalised, or set action_stats to "none" to send them as they are'
        )


def _bimanual_warnings(
    request: JobRequest, card: ModelCard, fps: float, count: int
) -> Iterator[str]:
    if count < len(request.action or ()):
        field = "num_frames" if request.num_frames else "num_chunks"
        yield f"{field} cuts the action list to the first {count} actions"
    if fps != _BIMANUAL_FPS:
        yield f"fps is {fps:g}, and NVIDIA's examples have {_BIMANUAL_FPS}, so quality may suffer"
    for name in (*fields_with(Trait.IGNORED_WITH_ACTIONS), "action_view_point"):
        if getattr(request, name):
            yield f"{name} has no effect with {card.name}"


def _warnings(request: JobRequest, card: ModelCard, clip: ResolvedClip) -> Iterator[str]:
    width, height = clip.actions.canvas if clip.actions else (clip.width, clip.height)
    if not clip.views and (width, height) not in TIERS[_TRAINED_TIER].values():
        yield (
            f"size is {width}x{height}, and NVIDIA trained its causal models on the sizes of "
            f"{_TRAINED_TIER}, so quality may suffer"
        )
    window, sinks = request.kv_cache_inference_size, request.attention_sink_size or 0
    if window and window - sinks < 2:
        yield "kv_cache_inference_size keeps no recent frame, so the clip may look washed out"
    if window and not sinks:
        yield "attention_sink_size is 0, so the clip's brightness may drift"
    if request.negative_prompt:
        yield f"negative_prompt has no effect: {card.name} has no guidance"
    for name in ("num_video_frames_per_chunk", "num_conditional_frames"):
        if clip.transfer and not clip.views and getattr(request, name) is not None:
            yield f"{name} has no effect: {card.name} makes a clip of any length in one chain"
