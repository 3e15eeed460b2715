"""Decides whether a request fits in a replica's memory.

Denoising needs memory in proportion to the clip's tokens, and decoding in proportion to the pixels
of one frame. The estimate is rough, so only a request far past it is refused.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .architecture import Architecture
from .card import Capacity
from .cost import text_tokens_of
from .errors import InvalidRequest
from .memory import CAUSAL_CODECS, gib
from .recipe import Recipe
from .sizes import GRID
from .sparse import BLOCK, FP8_PAGE, PAGE
from .window import Window

# These are shares of a replica's free memory. On an H100, the measured peaks of large requests
# were 0.9 to 1.1 times the estimate.
_WARN_AT = 0.9
_REFUSE_AT = 1.4
# A still image is decoded as one frame, where a video is decoded four frames at a time.
_STILL_SHARE = 0.5
# Cards of one type differ a little in memory, which does not make one of them larger.
_LARGER_BY = 1.1
# The step cache keeps two residuals for each branch, while the branches of cameras take turns.
_CACHE_FACTOR = 1.55
_UNLIMITED = 2**31 - 1


class Size(NamedTuple):
    """The two measures of a job that decide its memory, or the most that a replica can hold."""

    tokens: int
    pixels: int


def size_of_job(model: Architecture, recipe: Recipe) -> Size:
    """Return the size of one of the job's chunks, since it holds one at a time."""
    if recipe.is_causal:  # A stored token takes about as much as one that is being denoised.
        return Size(recipe.cameras * Window.of(model, recipe).tokens, recipe.width * recipe.height)
    size = size_of(model, *recipe.chunk_shape, recipe.controls_a_camera)
    return size._replace(tokens=recipe.cameras * size.tokens)


def size_of(
    model: Architecture, width: int, height: int, num_frames: int, controls: int = 0
) -> Size:
    """Return the size of one generation. Each control has as many tokens as the video."""
    pixels = round(width * height * (_STILL_SHARE if num_frames == 1 else 1))
    return Size((1 + controls) * model.video_tokens(width, height, num_frames), pixels)


def largest_size(capacity: Capacity) -> Size:
    """Return the largest size that fits a replica."""
    free = capacity.free
    units = capacity.bytes_per_token, capacity.bytes_per_pixel
    return Size(*(min(int(free / unit), _UNLIMITED) for unit in units))


def bytes_needed(size: Size, capacity: Capacity, fp8: bool = False, choices: float = 0) -> float:
    """Estimate a rank's peak memory. `choices` is what sparse attention adds, in bytes."""
    denoising = size.tokens * capacity.bytes_per_token * (capacity.fp8_factor if fp8 else 1)
    return max(denoising + choices, size.pixels * capacity.bytes_per_pixel)


def choice_bytes(model: Architecture, recipe: Recipe, video_tokens: int) -> float:
    """Estimate the memory of sparse attention's choices on each rank.

    It keeps a byte for each layer, branch, key head, block and page. Its copies of one branch's
    queries and keys are not counted, since they are about as large as what the MLP needs later.
    """
    if "sparse" not in recipe.speedups:
        return 0
    # There are two branches. A control doubles their queries, and control guidance adds a third.
    calls = 4 * len(recipe.controls) + 1 if recipe.controls else 2
    # A saved state goes back two computed steps under the cache, so earlier choices are kept too.
    copies = 2 if "cache" in recipe.speedups else 1
    heads = model.transformer.num_hidden_layers * model.transformer.num_key_value_heads
    # FP8 attention has pages of its own size, and so its own choices.
    sizes = (PAGE, FP8_PAGE) if "fp8_attention" in recipe.speedups else (PAGE,)
    return copies * calls * heads * sum(video_tokens**2 / (BLOCK * page) for page in sizes)


def size_limit(own: Capacity | None, largest: Capacity | None) -> Size | None:
    """Return the largest job that a replica takes, if its pool has had a larger replica."""
    if own is None or largest is None:
        return None
    limits = [
        ours if theirs > ours * _LARGER_BY else _UNLIMITED
        for ours, theirs in zip(largest_size(own), largest_size(largest), strict=True)
    ]
    return None if limits == [_UNLIMITED, _UNLIMITED] else Size(*limits)


def fits(size: Size, limit: Size) -> bool:
    return size.tokens <= limit.tokens and size.pixels <= limit.pixels


def raised_above(size: Size, limit: Size) -> Size:
    """Return the size to record for a job that turned out not to fit under this limit."""
    pairs = zip(size, limit, strict=True)
    return Size(*(own if most == _UNLIMITED else max(own, most + 1) for own, most in pairs))


def admit(model: Architecture, capacity: Capacity, recipe: Recipe) -> list[str]:
    """Refuse a clip that clearly does not fit, and return a warning for one that may not."""
    if recipe.is_causal:
        return _admit_causal(model, capacity, recipe)
    if recipe.views:
        return _admit_cameras(model, capacity, recipe)

    def needed_for(shape: tuple[int, int, int]) -> float:
        size = size_of(model, *shape, len(recipe.controls))
        choices = choice_bytes(model, recipe, model.video_tokens(*shape))
        return bytes_needed(size, capacity, "fp8" in recipe.speedups, choices)

    needed = needed_for(recipe.chunk_shape)
    if needed <= _WARN_AT * capacity.free:
        return []
    arithmetic = _arithmetic(_describe(*recipe.chunk_shape), needed, capacity)
    fitting = (
        shape
        for shape in _smaller_shapes(*recipe.chunk_shape)
        if needed_for(shape) <= _WARN_AT * capacity.free
    )
    remedy = next(
        (f"Ask for {_describe(*shape)} or less" for shape in fitting), "No size fits there"
    )
    if recipe.actions:  # Its size is a tier, so it cannot ask for one in pixels.
        remedy = "Ask for a lower tier, or a smaller action_chunk_size"
    elif recipe.chunk_frames:
        remedy += ", or lower num_video_frames_per_chunk"
    if needed > _REFUSE_AT * capacity.free:
        raise InvalidRequest(f"size: {arithmetic}. {remedy}")
    return [f"This may run out of memory: {arithmetic}. {remedy}"]


def _admit_cameras(model: Architecture, capacity: Capacity, recipe: Recipe) -> list[str]:
    """Admit a job that denoises the whole clips of several cameras at once."""
    size = size_of_job(model, recipe)
    if "cache" in recipe.speedups:
        size = size._replace(tokens=round(size.tokens * _CACHE_FACTOR))
    prompts = 2 * recipe.cameras * text_tokens_of(recipe) * capacity.bytes_per_stored_token
    needed = bytes_needed(size, capacity, "fp8" in recipe.speedups) + prompts
    if needed <= _WARN_AT * capacity.free:
        return []
    job = f"{_describe(*recipe.chunk_shape)} for {recipe.cameras} camera(s)"
    problem = _arithmetic(job, needed, capacity)
    problem += ". Ask for fewer views or frames, or a smaller size, or use replicas of more GPUs"
    if needed > _REFUSE_AT * capacity.free:
        raise InvalidRequest(f"views: {problem}")
    return [f"This may run out of memory: {problem}"]


def _admit_causal(model: Architecture, capacity: Capacity, recipe: Recipe) -> list[str]:
    """Admit a causal job, which holds its history and the VAE's states at the same time."""
    window = Window.of(model, recipe)
    stored = window.tokens * capacity.bytes_per_stored_token
    if "fp8_attention" in recipe.speedups:
        stored += stored // 2
    if recipe.views:
        tokens = recipe.cameras * (window.tokens + text_tokens_of(recipe))
        states = (
            (recipe.cameras - 1) * recipe.width * recipe.height * capacity.bytes_per_camera_pixel
        )
        stored = tokens * capacity.bytes_per_stored_token + round(states)
    if "fp8" in recipe.speedups:
        stored += capacity.fp8_weights
    codecs = recipe.width * recipe.height * capacity.bytes_per_pixel * CAUSAL_CODECS
    if stored + codecs <= _WARN_AT * capacity.free:
        return []
    job = f"{recipe.width}x{recipe.height} with {window.kept} latent frames of history"
    field, remedy = "kv_cache_inference_size", "a kv_cache_inference_size that keeps fewer frames"
    if recipe.cameras > 1:
        job += f" for {recipe.cameras} cameras"
        field, remedy = "views", "fewer views, or use replicas of more GPUs"
    problem = f"{_arithmetic(job, stored + codecs, capacity)}. Ask for a smaller size, or {remedy}"
    # Only the VAE's share is a rough estimate.
    if stored + codecs / _REFUSE_AT > capacity.free:
        raise InvalidRequest(f"{field}: {problem}")
    return [f"This may run out of memory: {problem}"]


def _arithmetic(job: str, needed: float, capacity: Capacity) -> str:
    return (
        f"{job} needs about {gib(needed)} on each rank, and the pool's largest replica "
        f"({capacity.replica}) has {gib(capacity.free)} free: {gib(capacity.memory)} less "
        f"{gib(capacity.reserved)} for the model"
    )


def _smaller_shapes(width: int, height: int, num_frames: int) -> Iterator[tuple[int, int, int]]:
    """Yield ever smaller frames of the same proportions."""
    longer = max(width, height)
    for side in range(longer - GRID, 0, -GRID):
        smaller = [
            max(round(length * side / longer / GRID), 1) * GRID for length in (width, height)
        ]
        yield smaller[0], smaller[1], num_frames


def _describe(width: int, height: int, num_frames: int) -> str:
    size = f"{width}x{height}"
    return f"a {size} image" if num_frames == 1 else f"{size} with {num_frames} frames"
