"""How a long clip without actions is split into overlapping chunks."""

import math
from typing import NamedTuple

from .architecture import Architecture
from .errors import InvalidRequest
from .request import MAX_CHUNK_FRAMES, JobRequest

# This is 720p for 561 frames. The cost of attention grows with its square.
MAX_VIDEO_TOKENS = 130_000
# These are two latent frames, the fewest that show motion.
_MOVING_FRAMES = 5


class Chunking(NamedTuple):
    frames: int
    overlap: int


def rounded_up(model: Architecture, frames: int) -> int:
    """Round a length up to 4k+1 frames, which is what the VAE makes."""
    stride = model.vae.scale_factor_temporal
    return math.ceil((frames - 1) / stride) * stride + 1


def chunking(request: JobRequest, model: Architecture, default_frames: int) -> Chunking:
    """Resolve the length of a request's chunks, and their overlap."""
    frames = rounded_up(model, request.num_video_frames_per_chunk or default_frames)
    overlap = request.num_conditional_frames
    if overlap is None:
        # One frame says nothing of motion, so it is enough only where a control carries that.
        overlap = 1 if request.controls or frames <= _MOVING_FRAMES else _MOVING_FRAMES
    require_room("num_conditional_frames", overlap, frames)
    return Chunking(frames, overlap)


def require_room(field: str, given: int, chunk_frames: int) -> None:
    """Refuse a chunk whose `given` frames leave none to generate."""
    if given >= chunk_frames:
        raise InvalidRequest(
            f"{field}: {given} leaves nothing of a chunk of {chunk_frames} frames to generate; "
            "use fewer, or raise num_video_frames_per_chunk"
        )


def require_one_piece(
    model: Architecture,
    shape: tuple[int, int, int],
    chunked: bool,
    controlled: bool = False,
    chains: bool = True,
) -> None:
    """Refuse a generation that is too large. A control doubles the tokens that attention sees.

    `chains` says whether the job could be made in chunks instead.
    """
    width, height, frames = shape
    field = "num_video_frames_per_chunk" if chunked else "num_frames"
    remedy = "" if chunked or not chains else ", or chain chunks with num_video_frames_per_chunk"
    if frames > MAX_CHUNK_FRAMES:
        raise InvalidRequest(
            f"num_frames: {frames} is over the limit of {MAX_CHUNK_FRAMES} in one piece; ask for "
            f"fewer{remedy}"
        )
    tokens = model.video_tokens(*shape) * (2 if controlled else 1)
    if tokens > MAX_VIDEO_TOKENS:
        raise InvalidRequest(
            f"size {width}x{height} with {field} {frames} is {tokens:,} video tokens, over the "
            f"limit of {MAX_VIDEO_TOKENS:,}; ask for a smaller size or fewer frames{remedy}"
        )
