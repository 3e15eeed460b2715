"""Resolves a request that has `views`, for NVIDIA's Transfer-Auto or Sim-Auto."""

import math
from collections.abc import Iterator
from typing import Any

from .architecture import RigConfig
from .card import Defaults, ModelCard
from .chunks import require_one_piece, rounded_up
from .errors import InvalidRequest
from .prompts import Canvas, camera_text, camera_texts, plain_text
from .recipe import ResolvedClip, TransferRecipe, ViewRecipe
from .request import MAX_FRAMES, JobRequest
from .sizes import TIERS
from .timing import count_frames, leading_video
from .upload import NOT_UPLOADED, Source, Sources
from .views import CameraView, ViewFile, view_input_name

# These limits are NVIDIA's.
_PROMPT_TOKENS = 4096
_TRAINED_FPS, _TRAINED_FRAMES = 30, 397
_TRAINED_TIERS = "480p", "720p"
# A file's average rate is seldom exact.
_RATE_TOLERANCE = 0.01
_REFUSED = "generate_sound", "num_video_frames_per_chunk", "num_first_chunk_conditional_frames"


def check_model(request: JobRequest, card: ModelCard) -> None:
    """Refuse `views` for a model without cameras, and their absence for one with them."""
    rig = card.architecture.rig
    if request.views and rig is None:
        raise InvalidRequest(
            f"views: {card.name} makes one camera at a time; use a pool that serves "
            "Cosmos3-Nano-Transfer-Auto or -Sim-Auto, or give one control under controls"
        )
    if request.views and request.release <= 2:
        raise InvalidRequest(f"as_release: release {request.release} had no views; leave it out")
    if rig and rig.cameras and not request.views:
        raise InvalidRequest(
            f"views: {card.name} only follows the world scenario maps of a car's cameras; give a "
            f'list such as [{{"camera": "{rig.cameras[0]}", "control": "video_..."}}]'
        )


def with_checkpoints_defaults(request: JobRequest, card: ModelCard) -> JobRequest:
    """Fill in whether the prompt names the controls, and the length at which NVIDIA cuts it."""
    assert card.architecture.rig
    own = {
        "emphasize_control_in_prompt": card.architecture.rig.emphasizes_control,
        "max_sequence_length": _PROMPT_TOKENS,
        "control_guidance": card.transfer_defaults.control_guidance,
    }
    return request.model_copy(
        update={name: value for name, value in own.items() if getattr(request, name) is None}
    )


def example_views(rig: RigConfig, count: int) -> list[dict[str, Any]]:
    """Return `views` for the rig's first cameras, with stand-ins for their controls."""
    if count > len(rig.cameras):
        raise InvalidRequest(f"views: the model has only {len(rig.cameras)} cameras, not {count}")
    return [{"camera": name, "control": f"video_{NOT_UPLOADED}"} for name in rig.cameras[:count]]


def resolve_clip(
    request: JobRequest, card: ModelCard, values: Defaults, sources: Sources
) -> ResolvedClip:
    """Resolve the clip that every camera makes, and each camera's prompt and inputs."""
    model, views = card.architecture, request.views or ()
    _check_request(request, card)
    _check_rates(views, sources)
    if request.match_input:
        _check_sizes(views, sources)
    scene = leading_video(sources)
    width, height = values.frame_size(request.aspect_ratio, scene)
    num_frames = _length(request, card, sources, values.num_frames)
    canvas = Canvas(width, height, rounded_up(model, num_frames), values.fps)
    if not model.causal:
        require_one_piece(model, (width, height, canvas.num_frames), chunked=False, chains=False)
    given, input_frames = _given_frames(request, card, num_frames)
    _check_inputs(views, sources, input_frames)
    captions = request.captions
    return ResolvedClip(
        texts=camera_texts(request, canvas),
        width=width,
        height=height,
        num_frames=num_frames,
        chunk_frames=canvas.num_frames,
        chunk_overlap=0,
        input_frames=input_frames,
        given_latent_frames=given,
        transfer=TransferRecipe(
            controls=(),
            guidance=1 if request.control_guidance is None else request.control_guidance,
            guidance_interval=request.control_guidance_interval,
        ),
        views=tuple(
            ViewRecipe(
                camera=view.camera,
                caption=plain_text(captions[view.camera]),
                prompt=camera_text(request, canvas, view.camera),
                control=view.control,
                input=view.input,
            )
            for view in views
        ),
        warnings=tuple(_warnings(request, card, canvas, num_frames, scene)),
    )


def _check_request(request: JobRequest, card: ModelCard) -> None:
    assert card.architecture.rig
    known = card.architecture.rig.cameras
    for index, view in enumerate(request.views or ()):
        if view.camera not in known:
            meant = f"camera_{view.camera}"
            remedy = f"did you mean {meant}?" if meant in known else f"use {', '.join(known)}"
            raise InvalidRequest(
                f"views.{index}.camera: {view.camera} is not a camera of {card.name}; {remedy}"
            )
        if not view.control.startswith("video_"):
            raise InvalidRequest(
                f"views.{index}.control: that of {view.camera} is an image; a control is a video"
            )
    for name in _REFUSED:
        if getattr(request, name):
            raise InvalidRequest(f"{name}: this cannot go with views; leave it out")
    if request.num_frames == 1:
        raise InvalidRequest("num_frames: a job with views makes videos; ask for more than 1")
    if request.condition_video_keep == "last":
        raise InvalidRequest("condition_video_keep: a job with views starts at the first frame")


def _known(
    views: tuple[CameraView, ...], sources: Sources, file: ViewFile
) -> dict[str, tuple[str, Source]]:
    """Return the camera and the source of each such file that is known, by its field."""
    fields = {view_input_name(index, file): view.camera for index, view in enumerate(views)}
    return {field: (fields[field], sources[field]) for field in fields if field in sources}


def _check_rates(views: tuple[CameraView, ...], sources: Sources) -> None:
    files = _known(views, sources, "control") | _known(views, sources, "input")
    rates = [(field, camera, video.fps) for field, (camera, video) in files.items() if video.fps]
    for field, camera, rate in rates[1:]:
        _, first, leading = rates[0]
        if not math.isclose(rate, leading, rel_tol=_RATE_TOLERANCE):
            raise InvalidRequest(
                f"{field}: that of {camera} runs at {rate:.4g} fps, and the control of {first} at "
                f"{leading:.4g}; export all of them at one rate"
            )


def _check_sizes(views: tuple[CameraView, ...], sources: Sources) -> None:
    controls = _known(views, sources, "control").values()
    sizes = {camera: f"{control.width}x{control.height}" for camera, control in controls}
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{camera} {size}" for camera, size in sizes.items())
        raise InvalidRequest(
            f"match_input: the controls differ in size: {found}. Scale them alike, or set "
            "match_input to false"
        )


def _length(request: JobRequest, card: ModelCard, sources: Sources, default: int) -> int:
    """Count the controls' frames, unless `num_frames` takes fewer."""
    controls = _known(request.views or (), sources, "control")
    lengths = {camera: count_frames(field, video) for field, (camera, video) in controls.items()}
    if not lengths:
        return request.num_frames or default
    shortest = min(lengths.values())
    if shortest < 2:
        camera = min(lengths, key=lengths.__getitem__)
        raise InvalidRequest(f"views: the control of {camera} needs two frames or more")
    if request.num_frames and request.num_frames <= shortest:
        return request.num_frames
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{camera} {length}" for camera, length in lengths.items())
        raise InvalidRequest(
            f"views: the controls differ in length, with these frames: {found}. Cut them alike, "
            f"or set num_frames to {shortest} or less to take their start"
        )
    most = MAX_FRAMES if card.architecture.causal else _TRAINED_FRAMES
    if shortest > most and not request.num_frames:
        raise InvalidRequest(
            f"num_frames: the controls have {shortest:,} frames, and {card.name} is made for up "
            f"to {most:,}; set num_frames to say how many to take"
        )
    return shortest


def _given_frames(
    request: JobRequest, card: ModelCard, num_frames: int
) -> tuple[tuple[int, ...], int]:
    """Return the latent frames that a view's input fills, and how many of its frames that takes.

    If only some cameras have an input, those are known whole, and the others are made to match.
    """
    model, views = card.architecture, request.views or ()
    kinds = {view.input.partition("_")[0] for view in views if view.input}
    latent_frames = model.latent_shape(0, 0, rounded_up(model, num_frames))[0]
    if not kinds:
        return (), 0
    if len(kinds) > 1:
        raise InvalidRequest("views: some inputs are images and some videos; give all of one kind")
    if lacking := [view.camera for view in views if view.input is None]:
        if model.causal or kinds == {"image"}:
            raise InvalidRequest(
                f"views: {', '.join(lacking)} lack(s) an input; give every camera a first frame, "
                "or none"
            )
        if request.condition_frame_indexes_vision:
            raise InvalidRequest(
                f"condition_frame_indexes_vision: {', '.join(lacking)} lack(s) an input; give "
                "every camera one, or leave this out to keep the others' videos whole"
            )
        return tuple(range(latent_frames)), num_frames
    if model.causal or kinds == {"image"}:
        return (0,), 1
    given = tuple(sorted(set(request.condition_frame_indexes_vision or (0, 1))))
    if given[-1] >= latent_frames or len(given) == latent_frames:
        raise InvalidRequest(
            f"condition_frame_indexes_vision: {list(given[:9])} must leave some of the latent "
            f"frames 0 to {latent_frames - 1} to generate, and name no others; give fewer indexes"
        )
    return given, given[-1] * model.vae.scale_factor_temporal + 1


def _check_inputs(views: tuple[CameraView, ...], sources: Sources, needed: int) -> None:
    for field, (camera, source) in _known(views, sources, "input").items():
        if source.num_frames and source.num_frames < needed:
            raise InvalidRequest(
                f"{field}: that of {camera} has {source.num_frames} frame(s), and {needed} are "
                "needed; give a longer video, or an image for every camera"
            )


def _warnings(
    request: JobRequest, card: ModelCard, canvas: Canvas, num_frames: int, scene: Source | None
) -> Iterator[str]:
    is_causal, trained = card.architecture.causal is not None, f"NVIDIA trained {card.name}"
    if request.num_frames and request.num_frames > num_frames:
        yield f"num_frames is {num_frames}, not {request.num_frames}: the controls end there"
    if num_frames > _TRAINED_FRAMES and not is_causal:
        yield (
            f"num_frames is {num_frames}, and {trained} on up to {_TRAINED_FRAMES}, so quality "
            "may suffer"
        )
    if not math.isclose(canvas.fps, _TRAINED_FPS, rel_tol=_RATE_TOLERANCE):
        yield f"fps is {canvas.fps:.4g}, and {trained} at {_TRAINED_FPS}, so quality may suffer"
    if scene and scene.fps and not math.isclose(scene.fps, canvas.fps, rel_tol=_RATE_TOLERANCE):
        yield (
            f"fps is {canvas.fps:g}, but the controls run at {scene.fps:.4g}, so the clips play at "
            f"{canvas.fps / scene.fps:.2g} times their speed; leave fps out to keep it"
        )
    if not any((canvas.width, canvas.height) in TIERS[tier].values() for tier in _TRAINED_TIERS):
        yield (
            f"size is {canvas.width}x{canvas.height}, and {trained} on the sizes of "
            f"{' and '.join(_TRAINED_TIERS)}, so quality may suffer"
        )
    inputs = [view.input or "" for view in request.views or ()]
    continues = all(upload.startswith("video_") for upload in inputs) and not is_causal
    if request.condition_frame_indexes_vision not in (None, (0,)) and not continues:
        yield (
            "condition_frame_indexes_vision has no effect unless every camera's input is a video, "
            "and the model is not causal"
        )
    if request.num_conditional_frames is not None:
        yield "num_conditional_frames has no effect with views"
    if "negative_metadata_mode" in request.model_fields_set:
        yield "negative_metadata_mode has no effect with views"
