"""Resolves a request that has `controls`. The defaults are those of vLLM-Omni."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from .card import Defaults, ModelCard
from .chunks import chunking, require_one_piece, require_room
from .controls import DERIVABLE, FORMATS, HINTS, Control, Hint, input_name
from .errors import InvalidRequest
from .frames import Conversion
from .prompts import Canvas, transfer_texts
from .recipe import KEEP_MASK, ControlRecipe, ResolvedClip, TransferRecipe
from .request import MAX_FRAMES, TRANSFER_FIELDS, JobRequest
from .timing import count_frames, leading_video
from .upload import Source, Sources


class _Guidance(NamedTuple):
    text: float
    control: float


# These apply to a control that is used alone.
_GUIDANCE: dict[Hint, _Guidance] = {
    "edge": _Guidance(3, 1.5),
    "blur": _Guidance(3, 1.5),
    "depth": _Guidance(3, 1.5),
    "seg": _Guidance(3, 2),
    "wsm": _Guidance(1, 3),
}
_FLOW_SHIFT, _CHUNK_FRAMES = 10, 93
_WSM_FRAMES = 101
# Exporters trim a few frames. Videos whose lengths differ by more are not of the same scene.
_SLACK_SHARE, _SLACK_SECONDS = 0.05, 0.25


def refuse_stray_fields(request: JobRequest) -> None:
    """Refuse the fields of a transfer in a request that has no `controls`."""
    if stray := [name for name in TRANSFER_FIELDS if getattr(request, name) is not None]:
        raise InvalidRequest(f"{', '.join(stray)}: this needs controls; add one, or leave it out")


def with_checkpoints_defaults(request: JobRequest, card: ModelCard) -> JobRequest:
    """Fill in the checkpoint's own values for a transfer."""
    own = card.transfer_defaults.model_dump(exclude_none=True)
    return request.model_copy(
        update={key: own[key] for key in own if getattr(request, key) is None}
    )


def defaults(request: JobRequest, card: ModelCard) -> Defaults:
    """Return the model's defaults, with those of the request's control if it has only one."""
    hints = _hints(request)
    own: dict[str, float] = {}
    if len(hints) == 1:
        own = {"guidance_scale": _GUIDANCE[hints[0]].text, "flow_shift": _FLOW_SHIFT}
    return card.defaults.model_copy(update=own)


def resolve_transfer(
    request: JobRequest, card: ModelCard, values: Defaults, sources: Sources
) -> ResolvedClip:
    """Resolve the clip and its controls."""
    model, hints = card.architecture, _hints(request)
    _check_model(card)
    controls = resolve_controls(request, sources)
    guidance = _GUIDANCE[hints[0]].control if len(hints) == 1 else 1
    transfer = TransferRecipe(
        controls=controls,
        guidance=guidance if request.control_guidance is None else request.control_guidance,
        guidance_interval=request.control_guidance_interval,
        keep_mask=request.keep_mask,
    )
    chunk = chunking(request, model, _WSM_FRAMES if hints == ["wsm"] else _CHUNK_FRAMES)
    given = request.num_first_chunk_conditional_frames or 0
    require_room("num_first_chunk_conditional_frames", given, chunk.frames)
    scene = leading_video(sources)
    width, height = values.frame_size(request.aspect_ratio, scene)
    require_one_piece(model, (width, height, chunk.frames), chunked=True, controlled=True)
    num_frames, warnings = resolve_length(request, sources, values.fps, chunk.frames)
    return ResolvedClip(
        texts=transfer_texts(request, Canvas(width, height, chunk.frames, values.fps), hints),
        width=width,
        height=height,
        num_frames=num_frames,
        chunk_frames=chunk.frames,
        chunk_overlap=chunk.overlap,
        input_frames=given,
        given_latent_frames=tuple(range(model.latent_shape(0, 0, given)[0])),
        transfer=transfer,
        warnings=(*warnings, *unused_fields(request, controls)),
    )


def resolve_controls(request: JobRequest, sources: Sources) -> tuple[ControlRecipe, ...]:
    """Refuse what no transfer can do, and resolve the controls in the model's order."""
    _check_request(request)
    asked = request.controls or {}
    total = sum(control.weight for control in asked.values())
    return tuple(_control(request, hint, asked[hint], total, sources) for hint in _hints(request))


def resolve_length(
    request: JobRequest, sources: Sources, fps: float, default: int
) -> tuple[int, list[str]]:
    """Return the clip's number of frames, and any warnings about its timing."""
    scene, videos = leading_video(sources), _videos(request, sources)
    rate = scene.fps if scene else None
    lengths = {field: count_frames(field, video, rate) for field, video in videos.items()}
    count = _clip_length(request, videos, lengths, rate, default)
    return count, list(_timing_warnings(request, count, lengths, fps, scene))


def _hints(request: JobRequest) -> list[Hint]:
    return [hint for hint in HINTS if hint in (request.controls or ())]


def _check_model(card: ModelCard) -> None:
    if card.architecture.is_distilled:
        raise InvalidRequest(f"controls: {card.name} is distilled; use Cosmos3-Nano or -Super")
    if not card.architecture.transformer.gated:  # Only Edge has an MLP without a gate.
        raise InvalidRequest(
            f"controls: {card.name} was not trained for transfer; use Cosmos3-Nano or -Super"
        )


def _check_request(request: JobRequest) -> None:
    if request.generate_sound:
        raise InvalidRequest("generate_sound: a job with controls has no sound; leave it out")
    if request.num_frames == 1:
        raise InvalidRequest("num_frames: a job with controls makes a video; ask for more than 1")
    if request.input and not request.continues_video:
        raise InvalidRequest("input: with controls it must be a video, and this is an image")
    if request.num_first_chunk_conditional_frames and not request.input:
        raise InvalidRequest("num_first_chunk_conditional_frames: this needs a video as input")
    if request.keep_mask and not request.input:
        raise InvalidRequest("keep_mask: this needs a video as input, whose pixels it keeps")
    if request.condition_video_keep == "last":
        raise InvalidRequest("condition_video_keep: a job with controls starts at the first frame")
    if not any(control.weight for control in (request.controls or {}).values()):
        raise InvalidRequest("controls: every weight is 0; give at least one a weight above 0")


def _control(
    request: JobRequest, hint: Hint, asked: Control, total: float, sources: Sources
) -> ControlRecipe:
    weight = asked.weight / total
    conversion = _conversion(request, hint, asked, sources.get(input_name(hint)))
    if asked.input is not None:
        if not asked.input.startswith("video_"):
            raise InvalidRequest(f"controls.{hint}.input: this is an image; a control is a video")
        return ControlRecipe(
            hint=hint,
            input=asked.input,
            weight=weight,
            preset=None,
            conversion=conversion,
            depth_range=asked.range,
        )
    if hint not in DERIVABLE:
        raise InvalidRequest(
            f"controls.{hint}.input: this is required, since only edge and blur can be derived"
        )
    if request.input is None:
        raise InvalidRequest(
            f"controls.{hint}: give it an input of its own, or give the request a video as input "
            "to derive it from"
        )
    preset = asked.preset or "medium"
    return ControlRecipe(hint=hint, input=request.input, weight=weight, preset=preset)


def _conversion(
    request: JobRequest, hint: Hint, asked: Control, source: Source | None
) -> Conversion | None:
    """Settle what a control's values are, from its `format` or else from its file."""
    field, formats = f"controls.{hint}", FORMATS.get(hint, ())
    if asked.format and asked.format not in formats:
        remedy = f"use {' or '.join(formats)}" if formats else "leave it out"
        raise InvalidRequest(f"{field}.format: {asked.format} is no format of {hint}; {remedy}")
    if asked.range and asked.format not in ("metric", "carla"):
        raise InvalidRequest(f"{field}.range: this needs the format metric or carla")
    if asked.range and asked.range[0] >= asked.range[1]:
        raise InvalidRequest(f"{field}.range: give the near distance first, and then the far one")
    if asked.format:
        return None if asked.format in ("levels", "colors") else asked.format
    if request.release <= 2 or source is None:
        return None
    if hint == "depth" and source.pixels in ("color", "deep"):
        what = "is in colour" if source.pixels == "color" else "has more than 8 bits"
        raise InvalidRequest(
            f"{field}.format: the file {what}, so say what it holds: metric for distances, carla "
            "for CARLA's packed depth, or levels for a picture with the nearest white"
        )
    if hint == "depth" and source.pixels is None:
        return "grey"  # The worker looks at the file, since its upload does not say.
    if hint == "seg":
        return "ids" if source.pixels in ("one_channel", "deep") else "colors"
    return None


def _videos(request: JobRequest, sources: Sources) -> dict[str, Source]:
    """Return the known videos whose lengths bear on the clip's, by their field."""
    controls = request.controls or {}
    names = {f"controls.{hint}": input_name(hint) for hint in _hints(request)}
    videos = {field: sources[name] for field, name in names.items() if name in sources}
    if request.keep_mask and request.keep_mask.startswith("video_") and KEEP_MASK in sources:
        videos[KEEP_MASK] = sources[KEEP_MASK]
    if scene := sources.get("input"):
        given = request.num_first_chunk_conditional_frames or 0
        if request.release > 2 and count_frames("input", scene) < given:
            raise InvalidRequest(
                f"num_first_chunk_conditional_frames: input has only {scene.num_frames} frame(s)"
            )
        # An input that only gives the shape or the first frames may end early.
        lasts_as_long = all(_seconds(scene) >= _seconds(video) for video in videos.values())
        derives = any(control.input is None for control in controls.values())
        if lasts_as_long or derives or request.keep_mask or request.match_input:
            videos = {"input": scene} | videos
    return videos


def _seconds(video: Source) -> float:
    return (video.num_frames or 0) / (video.fps or 1)


def _clip_length(
    request: JobRequest,
    videos: dict[str, Source],
    lengths: dict[str, int],
    rate: float | None,
    default: int,
) -> int:
    """Count the frames of the shortest video, unless `num_frames` takes fewer."""
    if not lengths:
        return request.num_frames or default
    field = min(lengths, key=lengths.__getitem__)
    shortest, longest = lengths[field], max(lengths.values())
    if shortest < 2:
        raise InvalidRequest(f"{field}: a control needs a video of two frames or more")
    count = min(request.num_frames or shortest, shortest)
    if count > MAX_FRAMES:
        raise InvalidRequest(
            f"{field}: it has {count:,} frames, over the limit of {MAX_FRAMES:,}; cut it, or take "
            "its start with num_frames"
        )
    if count == request.num_frames:
        return count
    rate = rate or 1
    slowest_frame = max(rate / (video.fps or rate) for video in videos.values())
    if longest - shortest > max(slowest_frame, min(_SLACK_SHARE * longest, _SLACK_SECONDS * rate)):
        found = ", ".join(f"{name} {length}" for name, length in lengths.items())
        raise InvalidRequest(
            f"num_frames: the videos differ in length, with these frames at the clip's rate: "
            f"{found}. Cut them alike, or set num_frames to {shortest} or less to take their start"
        )
    return count


def _timing_warnings(
    request: JobRequest, count: int, lengths: dict[str, int], fps: float, scene: Source | None
) -> Iterator[str]:
    if request.num_frames and request.num_frames > count:
        yield f"num_frames is {count}, not {request.num_frames}: the control ends there"
    if request.num_frames != count:
        for field, length in lengths.items():
            if length > count:
                yield f"{field} is cut from {length} to {count} frames, the shortest video's"
    if scene and scene.fps and not math.isclose(scene.fps, fps, rel_tol=0.01):
        yield (
            f"fps is {fps:g}, but the source runs at {scene.fps:.4g}, so the clip plays at "
            f"{fps / scene.fps:.2g} times its speed; leave fps out to keep it"
        )


def unused_fields(request: JobRequest, controls: tuple[ControlRecipe, ...]) -> Iterator[str]:
    for hint, control in (request.controls or {}).items():
        if control.preset and control.input:
            yield f"controls.{hint}.preset has no effect: this control is given, not derived"
    derives = any(control.preset for control in controls)
    uses_input = request.num_first_chunk_conditional_frames or request.keep_mask
    if request.input and not (derives or uses_input or request.match_input):
        yield (
            "input gives only the clip's shape and rate, since no control is derived from it; to "
            "start from its frames, set num_first_chunk_conditional_frames"
        )
    if request.condition_frame_indexes_vision:
        yield "condition_frame_indexes_vision has no effect with controls"
