"""Resolves a request that has an `action_mode`: its domain, units, canvas and chunks."""

import math
from collections.abc import Iterator

from . import units
from .actions import CHUNK_SIZE, MAX_ACTIONS, ActionStats, Domain
from .card import Defaults, ModelCard, Policy
from .errors import InvalidRequest
from .jsontext import brief
from .prompts import Canvas, action_text, plain_text, system_text
from .recipe import ActionRecipe, ResolvedClip, Texts
from .request import ACTION_FIELDS, JobRequest, fields_with
from .sizes import ACTION_TIERS, GRID, frame_size, nearest_canvas, tier_for
from .timing import count_frames
from .traits import Trait
from .upload import Source

DEFAULTS = Defaults(size="480p", num_inference_steps=30, guidance_scale=1, flow_shift=10)
"""The defaults of NVIDIA's framework, for every model that is no policy."""


def refuse_stray_fields(request: JobRequest) -> None:
    """Refuse the fields of actions in a request that has no `action_mode`."""
    if stray := [name for name in ACTION_FIELDS if getattr(request, name) is not None]:
        raise InvalidRequest(
            f"{', '.join(stray)}: this needs an action_mode; add forward_dynamics, "
            "inverse_dynamics or policy"
        )


def with_checkpoints_defaults(request: JobRequest, card: ModelCard) -> JobRequest:
    """Fill in what a policy was trained on, if the request is in its domain."""
    policy = _policy_for(request, card)
    if policy is None:
        return request
    own = policy.request_fields
    if request.action_mode == "inverse_dynamics":  # Its actions are at its video's rate.
        own.pop("fps", None)
    return request.model_copy(
        update={name: value for name, value in own.items() if getattr(request, name) is None}
    )


def resolve_rollout(
    request: JobRequest, card: ModelCard, values: Defaults, source: Source | None
) -> ResolvedClip:
    """Resolve the clip and its actions."""
    assert request.action_mode
    policy = _policy_for(request, card)
    if request.is_observation and not (policy and policy.drives_droid):
        raise InvalidRequest(f"model: {card.name} is no DROID policy, so it cannot drive a robot")
    domain_name, domain, width = _domain(request, card)
    _check_model(card, domain_name, domain, width)
    check_input(request)
    stats = units.stats_for(request, card, domain_name, width)
    chunk_size = request.action_chunk_size or CHUNK_SIZE
    available = _available_actions(request, source)
    count = count_actions(request, chunk_size, available)
    _check_state(request, card, policy, width, chained=count > chunk_size)
    size, picture = fit_to_canvas(request, card, source)
    frame_width, frame_height = frame_size_of(request, card, source)
    actions = ActionRecipe(
        mode=request.action_mode,
        domain_name=domain_name,
        domain_id=domain.id,
        width=width,
        given=(request.action or [])[:count] if request.action_mode == "forward_dynamics" else None,
        stats=stats,
        canvas=size,
        picture=picture,
        state=request.state,
    )
    _check_units(request, card, actions)
    same_view = policy and policy.action_view_point == request.action_view_point
    canvas = Canvas(*size, chunk_size + 1, values.fps)
    input_frames = canvas.num_frames if request.action_mode == "inverse_dynamics" else 1
    view_description = policy.view_description if policy and same_view else ""
    return ResolvedClip(
        texts=Texts(
            prompt=action_text(request, canvas, view_description),
            negative_prompt=plain_text(request.negative_prompt),
            system_prompt=system_text(request, canvas, card.use_system_prompt),
        ),
        width=frame_width,
        height=frame_height,
        num_frames=count + 1,
        chunk_frames=canvas.num_frames,
        chunk_overlap=1,
        input_frames=input_frames,
        given_latent_frames=tuple(range(card.architecture.latent_shape(0, 0, input_frames)[0])),
        actions=actions,
        warnings=(
            *_length_warnings(request, chunk_size, count, available),
            *_other_warnings(request, values.fps, source),
        ),
    )


def frame_size_of(request: JobRequest, card: ModelCard, source: Source | None) -> tuple[int, int]:
    """Return the clip's width and height. The padding is cropped off in whole latent pixels."""
    width, height = fit_to_canvas(request, card, source)[1]
    return width // GRID * GRID, height // GRID * GRID


def width_shown(request: JobRequest) -> int | None:
    """Return the number of values in an action, going by the request alone."""
    if request.raw_action_dim:
        return request.raw_action_dim
    if request.action:
        return len(request.action[0])
    if request.state:
        return len(request.state)
    stats = request.action_stats
    return stats.unpadded_width if isinstance(stats, ActionStats) else None


def _policy_for(request: JobRequest, card: ModelCard) -> Policy | None:
    """Return the checkpoint's policy, if the request names its domain or asks for any policy."""
    if card.policy is None:
        return None
    asks_for_any = request.action_mode == "policy" and request.domain_name is None
    return card.policy if asks_for_any or request.domain_name == card.policy.domain_name else None


def _domain(request: JobRequest, card: ModelCard) -> tuple[str, Domain, int]:
    """Return the domain's name, the domain, and the width of the job's actions."""
    name = request.domain_name
    if name is None:
        raise InvalidRequest("domain_name: action_mode needs one, such as av, umi or droid_lerobot")
    domain = card.all_domains.get(name)
    if domain is None:
        raise InvalidRequest(
            f"domain_name: {brief(name)} is not a domain; use one of "
            f"{', '.join(card.all_domains)}, or declare it in the checkpoint's reelq.json"
        )
    widths, rows = (domain.width, *domain.other_widths), request.action or []
    width = request.raw_action_dim or domain.width
    shown = width_shown(request)
    # Only a policy knows DROID's joints. The other domains' widths depend on the dataset.
    if name != "droid_lerobot" and shown is not None and shown in widths:
        width = shown
    if width not in widths:
        raise InvalidRequest(
            f"raw_action_dim: {name} takes {' or '.join(map(str, widths))} values, not {width}"
        )
    for number, row in enumerate(rows):
        if len(row) != width:
            possible = len(row) in widths and number == 0
            hint = f"; for a model trained on {len(row)}, set raw_action_dim" if possible else ""
            raise InvalidRequest(
                f"action: row {number} has {len(row)} values, and {name} takes {width}{hint}"
            )
    return name, domain, width


def _check_model(card: ModelCard, domain_name: str, domain: Domain, width: int) -> None:
    config = card.architecture.transformer
    if not config.action_channels:
        raise InvalidRequest(f"action_mode: {card.name} has no action weights; use another model")
    if card.architecture.is_distilled:
        raise InvalidRequest(f"action_mode: {card.name} is distilled for video; use a base model")
    if width > config.action_channels or domain.id >= config.num_embodiment_domains:
        raise InvalidRequest(
            f"domain_name: {domain_name} is domain {domain.id} with {width} values, "
            f"and {card.name} has {config.num_embodiment_domains} domains of up to "
            f"{config.action_channels} values"
        )


def check_input(request: JobRequest) -> None:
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


def _check_state(
    request: JobRequest, card: ModelCard, policy: Policy | None, width: int, chained: bool
) -> None:
    if not (policy and policy.takes_state and request.action_mode == "policy"):
        if request.state:
            raise InvalidRequest(
                f"state: {card.name} takes none for {request.action_mode} in "
                f"{request.domain_name}; leave it out, or use a policy that was trained with one"
            )
        return
    if not request.is_observation and len(request.state or ()) != width:
        raise InvalidRequest(
            f"state: {card.name} starts from the robot's present state; give its {width} values, "
            "in the form of one action"
        )
    if chained:
        raise InvalidRequest(
            f"num_chunks: {card.name} needs the robot's state for each chunk; ask for one at a time"
        )


def _check_units(request: JobRequest, card: ModelCard, actions: ActionRecipe) -> None:
    field, rows = "action", actions.given
    if actions.state:
        field, rows = "state", [actions.state]
    if not rows or request.action_stats == "none" or request.release <= 2:
        return
    if actions.stats:
        units.require_within_stats(field, rows, actions.stats)
    else:
        units.require_model_units(field, rows, card, actions.domain_name)


def _available_actions(request: JobRequest, source: Source | None) -> int | None:
    """Count the actions that the request's list or video holds. None means no limit."""
    if request.action_mode == "forward_dynamics":
        return len(request.action or ())
    if request.action_mode == "policy" or source is None:
        return None
    frames = count_frames("input", source)
    if frames < 2:
        raise InvalidRequest("input: inverse_dynamics needs a video of two frames or more")
    return frames - 1


def count_actions(request: JobRequest, chunk_size: int, available: int | None) -> int:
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
        filled = math.ceil(available / chunk_size)
        if math.ceil(count / chunk_size) > filled:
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


def fit_to_canvas(
    request: JobRequest, card: ModelCard, source: Source | None
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the tier's canvas that is nearest in shape to the input, and the input's size on
    it."""
    is_causal = card.architecture.causal is not None
    tier = request.size or (card.defaults.size if is_causal else _tier(card, source))
    if not (tier in ACTION_TIERS or is_causal):
        raise InvalidRequest(
            f"size: {brief(tier)} is not a tier. With action_mode the frames keep the "
            f"input's shape; use {', '.join(sorted(ACTION_TIERS))}"
        )
    canvases = ACTION_TIERS.get(tier) or {"16:9": frame_size(tier)}
    width, height = (source.width, source.height) if source else canvases["16:9"]
    if not (request.is_observation or is_causal):  # diffusers first scales it onto the grid.
        width, height = (side // GRID * GRID or side for side in (width, height))
    canvas = nearest_canvas(canvases, width, height)
    scale = min(canvas[0] / width, canvas[1] / height, 1)
    picture = int(scale * width + 0.5), int(scale * height + 0.5)
    if min(picture) < GRID:
        raise InvalidRequest(
            f"input: at {tier} it is {picture[0]}x{picture[1]}, and each side needs {GRID} pixels"
        )
    return canvas, picture


def _tier(card: ModelCard, source: Source | None) -> str:
    """Return the input's own tier. The model was not trained on a canvas that is mostly padding."""
    tier = tier_for(source.width, source.height) if source else DEFAULTS.size
    is_edge = not card.architecture.transformer.gated  # Edge is made for up to 480p.
    return "480p" if is_edge and tier == "720p" else tier


def _origin(request: JobRequest) -> str:
    return "the input video" if request.action_mode == "inverse_dynamics" else "the action list"


def _length_warnings(
    request: JobRequest, chunk_size: int, count: int, available: int | None
) -> Iterator[str]:
    if available is None:
        return
    if count < available:
        field = "num_frames" if request.num_frames else "num_chunks"
        yield f"{field} cuts {_origin(request)} to the first {count} actions"
    if spare := -count % chunk_size:
        yield (
            f"{_origin(request)} is {spare} short of filling its last chunk of {chunk_size} "
            f"actions, so its end is repeated; the result stops at {count} actions"
        )


def _other_warnings(request: JobRequest, fps: float, source: Source | None) -> Iterator[str]:
    for name in fields_with(Trait.IGNORED_WITH_ACTIONS):
        if getattr(request, name):
            yield f"{name} has no effect with action_mode"
    if request.action and request.action_mode != "forward_dynamics":
        yield f"action has no effect: {request.action_mode} predicts the actions"
    own_fps = source.fps if source and request.action_mode == "inverse_dynamics" else None
    if own_fps and not math.isclose(own_fps, fps, rel_tol=0.01):
        yield f"fps is {fps:g}, but the input video runs at {own_fps:.4g}; leave fps out to keep it"
