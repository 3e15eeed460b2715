"""Requests with controls, and the engine's whole chain of chunks run on one."""

import tempfile

import numpy as np

from reelq.engine.chain import Chain
from reelq.media.mp4 import Mp4Writer
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import Source
from support.engines import VIDEO, Clip

BASE = dict(
    prompt="A wet street at night.",
    size="48x32",
    num_inference_steps=3,
    num_video_frames_per_chunk=9,
    seed=7,
)


def given(**weights):
    return {hint: {"input": VIDEO, "weight": weight} for hint, weight in weights.items()}


def recipe_with(card, length, **fields):
    """Each of the request's videos has `length` frames."""
    request = parse_request(BASE | fields)
    return resolve(request, card, dict.fromkeys(request.inputs, Source(48, 32, length, 24)))


def run_chunks(engine, recipe, videos):
    """`videos` are the whole inputs by name. The clip's latents are those of all its chunks."""
    chain, latents, frames = Chain(engine, recipe), [], []
    for chunk in map(recipe.chunk, range(recipe.num_chunks)):
        inputs = {
            name: videos[name][chunk.start :][: chunk.length if each.follows_clip else each.frames]
            for name, each in recipe.inputs.items()
        }
        chain.begin_chunk(inputs)
        for _ in range(recipe.num_inference_steps):
            chain.step()
        timesteps = chain.generation.schedule.timesteps
        latents.append(chain.generation.streams["video"].latents.cpu().numpy())
        frames += chain.decode("video")
    return Clip(timesteps, np.stack(latents), np.concatenate(frames))


def lossless(frames, fps=24):
    with tempfile.NamedTemporaryFile() as file:
        with Mp4Writer(file.name, frames.shape[2], frames.shape[1], fps, lossless=True) as writer:
            writer.write(frames)
        return file.read()
