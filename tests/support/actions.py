"""Requests with actions, and the engine's whole chain of chunks run on one."""

import tempfile
from dataclasses import dataclass

import numpy as np

from reelq.engine.chain import Chain
from reelq.spec.actions import DOMAINS
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import Source
from support.engines import IMAGE, VIDEO

BASE = dict(prompt="Pick up the cup", domain_name="umi", size="256p", action_chunk_size=4, seed=7)


@dataclass
class Rollout:
    frames: np.ndarray | None
    actions: np.ndarray


def rows(count, domain="umi", seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (count, DOMAINS[domain].width)).tolist()


def pixels(count, width, height, seed=0):
    """Coarse noise, which stays vivid when it is scaled down."""
    cells = np.random.default_rng(seed).integers(
        0, 256, (count, height // 4 + 1, width // 4 + 1, 3)
    )
    return cells.astype(np.uint8).repeat(4, axis=1).repeat(4, axis=2)[:, :height, :width]


def request_for(mode, **fields):
    """Four actions in four steps, unless `fields` say otherwise."""
    own = {"input": VIDEO if mode == "inverse_dynamics" else IMAGE, "num_inference_steps": 4}
    if mode == "forward_dynamics":
        own["action"] = rows(4)
    return BASE | own | {"action_mode": mode} | fields


def recipe_on(card, frames, mode, **fields):
    source = Source(frames.shape[2], frames.shape[1], len(frames), 24)
    return resolve(parse_request(request_for(mode, **fields)), card, {"input": source})


def as_read(recipe, frames):
    """The frames as a worker reads them from a lossless file."""
    from reelq.media.inputs import stream_frames
    from reelq.media.mp4 import Mp4Writer

    with tempfile.NamedTemporaryFile() as file:
        with Mp4Writer(file.name, frames.shape[2], frames.shape[1], 24, lossless=True) as writer:
            writer.write(frames)
        source = recipe.inputs["input"]
        return np.stack(list(stream_frames(file, *source.size, len(frames), fit=source.fit)))


def run_chain(engine, recipe, first_inputs):
    chain, decoded = Chain(engine, recipe), {name: [] for name in recipe.decoded_streams}
    for number in range(recipe.num_chunks):
        chain.begin_chunk({} if number else first_inputs)
        for _ in range(recipe.num_inference_steps):
            chain.step()
        for name, pieces in decoded.items():
            pieces += chain.decode(name)
    frames = np.concatenate(decoded["video"]) if "video" in decoded else None
    return Rollout(frames, np.concatenate(decoded["actions"]))


def roll_out(engine, frames, mode, **fields):
    """For frames that are on the grid and fit the canvas, and so need no decoder."""
    return run_chain(engine, recipe_on(engine.card, frames, mode, **fields), {"input": frames})


def assert_same_rollout(ours, expected):
    np.testing.assert_allclose(ours.actions, expected.actions, rtol=0, atol=1e-4, equal_nan=False)
    assert ours.frames.shape == expected.frames.shape
    assert np.abs(ours.frames.astype(int) - expected.frames).max() <= 1
    assert expected.frames.std() > 10 and expected.actions.std() > 0.1
