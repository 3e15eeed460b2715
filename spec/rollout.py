"""Resolves a request that has an `action_mode`: its domain, units, canvas and chunks."""

import math
from collections.abc import Iterator
from typing import Any

from .actions import DOMAINS, MAX_ACTIONS, ActionStats
from .architecture import DistilledConfig
from .card import Defaults, ModelCard
from .errors import InvalidRequest
from .prompts import Canvas, action_text, plain_text, system_text
from .recipe import ActionRecipe
from .request import ACTION_FIELDS, JobRequest
from .sizes import ACTION_TIERS, GRID, nearest_canvas
from .upload import Source

DEFAULTS = Defaults(size="480p", num_inference_steps=30, guidance_scale=1, flow_shift=10)
"""These are the defaults of NVIDIA's framework, for every model."""
CHUNK_SIZE = 16

_WITHOUT_EFFECT = (
    *("aspect_ratio", "use_duration_template", "use_resolution_template"),
    *("condition_frame_indexes_vision", "num_video_frames_per_chunk", "num_conditional_frames"),
)
# Normalised values are mostly from -1 to 1, and a raw pose moves by a few metres at most.
_SMALL, _LARGE, _LARGE_IF_RAW, _ABSURD = 0.1, 3, 10, 1e6


def refuse_stray_fields(request: JobRequest) -> None:
    """For a request without an `action_mode`."""
    if stray := [name for name in ACTION_FIELDS if getattr(request, name) is not None]:
        raise InvalidRequest(
            f"{', '.join(stray)}: this needs an action_mode; add forward_dynamics, "
            "inverse_dynamics or policy"
        )


def resolve_rollout(
    request: JobRequest, card: ModelCard, values: Defaults, source: Source | None
) -> tuple[dict[str, Any], list[str]]:
    """The fields of the recipe that describe the clip and its actions, and any warnings."""
    assert request.action_mode
    domain_name, width = _domain(request)
    _check_model(card, domain_name, width)
    _check_input(request)
    stats = _stats(request, card, domain_name, width)
    chunk_size = request.action_chunk_size or CHUNK_SIZE
    available = _available_actions(request, source)
    count = _count_actions(request, chunk_size, available)
    size, picture = _fit(request, source)
    frame_width, frame_height = frame_size_of(request, source)
    actions = ActionRecipe(
        mode=request.action_mode,
        domain_name=domain_name,
        domain_id=DOMAINS[domain_name].id,
        width=width,
        given=(request.action or [])[:count] if request.action_mode == "forward_dynamics" else None,
        stats=stats,
        canvas=size,
        picture=picture,
    )
    canvas = Canvas(*size, chunk_size + 1, values.fps)
    input_frames = canvas.num_frames if request.action_mode == "inverse_dynamics" else 1
    fields = {
        "prompt": action_text(request, canvas),
        "negative_prompt": plain_text(request.negative_prompt),
        "system_prompt": system_text(request, canvas, card.use_system_prompt),
        "width": frame_width,
        "height": frame_height,
        "num_frames": count + 1,
        "chunk_frames": canvas.num_frames,
        "chunk_overlap": 1,
        "input_frames": input_frames,
        "condition_frame_indexes_vision": range(
            card.architecture.latent_shape(0, 0, input_frames)[0]
        ),
        "sound_samples": 0,
        "actions": actions,
    }
    return fields, [
        *_length_warnings(request, chunk_size, count, available),
        *_unit_warnings(actions),
        *_other_warnings(request, values.fps, source),
    ]


def frame_size_of(request: JobRequest, source: Source | None) -> tuple[int, int]:
    """The clip's width and height. The padding is cropped off in whole pixels of the latents."""
    width, height = _fit(request, source)[1]
    return width // GRID * GRID, height // GRID * GRID


def _domain(request: JobRequest) -> tuple[str, int]:
    """The domain's name, and the width of the job's actions."""
    if (name := request.domain_name) is None:
        raise InvalidRequest("domain_name: action_mode needs one, such as av, umi or droid_lerobot")
    domain, rows = DOMAINS[name], request.action or []
    widths = domain.width, *domain.other_widths
    width = request.raw_action_dim or domain.width
    if name == "libero" and not request.raw_action_dim:  # Its width depends on the dataset.
        shown = rows[0] if rows else request.action_stats.q01 if request.action_stats else []
        width = len(shown) if len(shown) in widths else width
    if width not in widths:
        raise InvalidRequest(
            f"raw_action_dim: {name} takes {' or '.join(map(str, widths))} values, not {width}"
        )
    for number, row in enumerate(rows):
        if len(row) != width:
            possible = len(row) in widths and not number
            hint = f"; for a model trained on {len(row)}, set raw_action_dim" if possible else ""
            raise InvalidRequest(
                f"action: row {number} has {len(row)} values, and {name} takes {width}{hint}"
            )
    return name, width


def _check_model(card: ModelCard, domain_name: str, width: int) -> None:
    config = card.architecture.transformer
    if not config.action_channels:
        raise InvalidRequest(f"action_mode: {card.name} has no action weights; use another model")
    if isinstance(card.architecture.scheduler, DistilledConfig):
        raise InvalidRequest(f"action_mode: {card.name} is distilled for video; use a base model")
    if width > config.action_channels or DOMAINS[domain_name].id >= config.num_embodiment_domains:
        raise InvalidRequest(
            f"domain_name: {domain_name} is domain {DOMAINS[domain_name].id} with {width} values, "
            f"and {card.name} has {config.num_embodiment_domains} domains of up to "
            f"{config.action_channels} values"
        )


def _check_input(request: JobRequest) -> None:
    if request.action_mode == "inverse_dynamics" and not request.continues_video:
        raise InvalidRequest("input: inverse_dynamics needs a video, whose actions it infers")
    if request.input is None:
        raise InvalidRequest(f"input: {request.action_mode} needs an image or video to start from")
    if request.action_mode == "forward_dynamics" and not request.action:
        raise InvalidRequest("action: forward_dynamics needs the actions, as a list of rows")
    if request.controls:
        raise InvalidRequest("controls: a job with action_mode takes none; leave one of them out")
    if request.generate_sound:
        raise InvalidRequest("generate_sound: a job with action_mode has no sound; leave it out")
    if request.action_mode == "inverse_dynamics" and request.condition_video_keep == "last":
        raise InvalidRequest("condition_video_keep: inverse_dynamics starts at the first frame")


def _stats(request: JobRequest, card: ModelCard, name: str, width: int) -> ActionStats | None:
    own = card.action_stats
    stats = request.action_stats or (own.get(name) if isinstance(own, dict) else own)
    if stats and name == "umi" and len(stats.q01) == 2 * width:
        # NVIDIA's file is for two arms, and its framework uses the first.
        return ActionStats(q01=stats.q01[:width], q99=stats.q99[:width])
    if stats and len(stats.q01) != width:
        whose = "these" if request.action_stats else f"those in the reelq.json of {card.name}"
        raise InvalidRequest(
            f"action_stats: {whose} have {len(stats.q01)} values, and {name} takes {width}"
        )
    return stats


def _available_actions(request: JobRequest, source: Source | None) -> int | None:
    """How many actions the request's list or video holds. None if nothing limits them."""
    if request.action_mode == "forward_dynamics":
        return len(request.action or ())
    if request.action_mode == "policy" or source is None:
        return None
    if source.num_frames is None:
        raise InvalidRequest(
            "input: this video was uploaded before reelq counted frames; upload it again"
        )
    if source.num_frames < 2:
        raise InvalidRequest("input: inverse_dynamics needs a video of two frames or more")
    return source.num_frames - 1


def _count_actions(request: JobRequest, chunk_size: int, available: int | None) -> int:
    field, count = "input", available or chunk_size
    if request.num_frames is not None:
        field, count = "num_frames", request.num_frames - 1
        if not count or request.num_chunks not in (None, math.ceil(count / chunk_size)):
            chunks = request.num_chunks or 1
            raise InvalidRequest(
                f"num_frames: {chunks} chunk(s) of {chunk_size} actions make "
                f"{chunks * chunk_size + 1} frames, not {request.num_frames}; leave it out"
            )
    elif request.num_chunks is not None:
        field, count = "num_chunks", request.num_chunks * chunk_size
    if available is not None:
        if math.ceil(count / chunk_size) > (filled := math.ceil(available / chunk_size)):
            raise InvalidRequest(
                f"{field}: the {available} actions of {_origin(request)} fill only {filled} "
                f"chunk(s) of {chunk_size}; leave it out"
            )
        count = min(count, available)
    if count > MAX_ACTIONS:
        raise InvalidRequest(
            f"{field}: this is {count:,} actions, over the limit of {MAX_ACTIONS:,}; ask for "
            f"{MAX_ACTIONS // chunk_size} or fewer with num_chunks"
        )
    return count


def _fit(request: JobRequest, source: Source | None) -> tuple[tuple[int, int], tuple[int, int]]:
    """The tier's canvas that is nearest in shape to the input, and the input's size on it."""
    tier = request.size or DEFAULTS.size
    canvases = ACTION_TIERS[tier]
    width, height = source[:2] if source else canvases["16:9"]
    if not request.is_observation:  # diffusers first scales an input down onto the grid.
        width, height = (side // GRID * GRID or side for side in (width, height))
    canvas = nearest_canvas(canvases, width, height)
    scale = min(canvas[0] / width, canvas[1] / height, 1)
    picture = int(scale * width + 0.5), int(scale * height + 0.5)
    if min(picture) < GRID:
        raise InvalidRequest(
            f"input: at {tier} it is {picture[0]}x{picture[1]}, and each side needs {GRID} pixels"
        )
    return canvas, picture


def _origin(request: JobRequest) -> str:
    return "the input video" if request.action_mode == "inverse_dynamics" else "the action list"


def _length_warnings(
    request: JobRequest, chunk_size: int, count: int, available: int | None
) -> Iterator[str]:
    if available is None:
        return
    if count < available:
        field = "num_frames" if request.num_frames else "num_chunks"
        yield f"{field} cuts {_origin(request)} from {available} actions to the first {count}"
    if spare := -count % chunk_size:
        yield (
            f"{_origin(request)} is {spare} short of filling its last chunk of {chunk_size} "
            f"actions, so its end is repeated; the result stops at {count} actions"
        )


def _unit_warnings(actions: ActionRecipe) -> Iterator[str]:
    """The model takes any numbers without complaint, so wrong units would go unnoticed."""
    if not actions.given:
        return
    rows = actions.in_model_units(actions.given)
    sizes = [max(map(abs, column)) for column in zip(*rows, strict=True)]
    largest = max(sizes)
    where = f"column {sizes.index(largest)} reaches {largest:.3g}"
    if largest > _ABSURD:
        cause = "action_stats: under them" if actions.stats else "action:"
        raise InvalidRequest(f"{cause} {where}, where the model expects -1 to 1; check the units")
    if actions.stats:
        if largest > _LARGE:
            yield f"action is far outside action_stats: once normalised, {where}; check the units"
        return
    domain = DOMAINS[actions.domain_name]
    raw = domain.raw or (actions.domain_name, actions.width) == ("droid_lerobot", 8)
    # A rotation and a gripper are near 1 in any units, so only the translation tells.
    motion = largest if raw else max(sizes[:3])
    remedy = "give action_stats to send real units"
    if largest > (_LARGE_IF_RAW if raw else _LARGE):
        yield f"action looks unnormalised: {where}, where the model expects -1 to 1; {remedy}"
    elif 0 < motion < _SMALL:
        yield (
            f"action looks unnormalised: its motion is at most {motion:.2g}, where the model "
            f"expects -1 to 1, so little will move; {remedy}"
        )


def _other_warnings(request: JobRequest, fps: float, source: Source | None) -> Iterator[str]:
    for name in _WITHOUT_EFFECT:
        if getattr(request, name):
            yield f"{name} has no effect with action_mode"
    if request.action and request.action_mode != "forward_dynamics":
        yield f"action has no effect: {request.action_mode} predicts the actions"
    own_fps = source.fps if source and request.action_mode == "inverse_dynamics" else None
    if own_fps and not math.isclose(own_fps, fps, rel_tol=0.01):
        yield f"fps is {fps:g}, but the input video runs at {own_fps:.4g}; set fps to match it"
