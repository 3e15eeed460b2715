"""Runs a chain on the engine directly, saving it after every step or resuming it from there."""

from unittest import mock

import numpy as np

from reelq.engine import modes, state
from reelq.engine.chain import Chain
from reelq.engine.sampling import step_cache
from support import actions, transfer
from support.engines import IMAGE, VIDEO, coarsely_encoded, recipe_for


def cases(card):
    """Return a recipe for each mode and approximation, by name."""
    frames, size = actions.pixels(9, 48, 32), dict(size="48x32", num_frames=5)
    controls = dict(controls=transfer.given(depth=1, seg=2), control_guidance=2)
    windows = dict(guidance_interval=[900, 990], num_inference_steps=9)
    return {
        "text": recipe_for(card, **size),
        "picture": recipe_for(card, size="48x32", num_frames=1, guidance_scale=1),
        "image with sound": recipe_for(card, **size, input=IMAGE, generate_sound=True),
        "video": recipe_for(card, size="48x32", input=VIDEO, num_frames=13, num_inference_steps=3),
        "long": recipe_for(
            card, size="48x32", num_frames=13, num_video_frames_per_chunk=5, num_inference_steps=2
        ),
        "transfer": transfer.recipe_with(card, 13, **controls),
        "forward dynamics": actions.recipe_on(card, frames[:1], "forward_dynamics"),
        "inverse dynamics": actions.recipe_on(card, frames, "inverse_dynamics"),
        "policy": actions.recipe_on(card, frames[:1], "policy", num_chunks=2),
        "fp8": recipe_for(card, **size, speedup="fp8", num_inference_steps=8),
        "cache": recipe_for(card, **size, **windows, speedup="cache", generate_sound=True),
        "reused guidance": recipe_for(card, **size, speedup="guidance_cache"),
        "cached transfer": transfer.recipe_with(
            card, 13, **controls, speedup="cache", num_inference_steps=5
        ),
    }


def take_step(chain):
    """Take a step, with the step cache's threshold so high that even random weights skip."""
    with mock.patch.object(step_cache, "THRESHOLD", 2.0):
        chain.step()


def run(engine, recipe, folder, resume_at=None):
    """Return the decoded streams. Without `resume_at`, leave each step's state in the folder.

    Those files are written only at the end, which shows that later steps do not change a state.
    """
    chain, saved = Chain(engine, recipe), {}
    decoded = {name: [] for name in recipe.decoded_streams}
    for number in range(recipe.num_chunks):
        chain.begin_chunk(inputs_of(recipe, number))
        end = (number + 1) * recipe.num_inference_steps
        if resume_at and chain.steps < resume_at:
            chain.load(state.read(folder / str(min(resume_at, end)), engine.device))
            assert chain.steps == min(resume_at, end)
        while chain.steps < end:
            take_step(chain)
            saved[chain.steps] = state.to_host(chain.state())
        for name, pieces in decoded.items():
            pieces += chain.decode(name)
    engine.synchronize()
    if not resume_at and engine.mesh.world.rank == 0:
        for step, on_host in saved.items():
            with (folder / str(step)).open("wb") as file:
                state.write(file, on_host)
    streams = {name: np.concatenate(pieces) for name, pieces in decoded.items()}
    reports = chain.reports.model_dump(exclude_unset=True)
    return streams | reports | {"computed_steps": np.array(chain.computed_steps)}


def denoised_chain(engine, recipe, folder=None, resume_at=None):
    """Denoise the first chunk, without the VAE. Rank 0 saves each step in the folder, if any."""
    chain = Chain(engine, recipe)
    with mock.patch.object(modes, "encode_frames", coarsely_encoded):
        chain.begin_chunk(inputs_of(recipe, 0))
    if resume_at:
        chain.load(state.read(folder / str(resume_at), engine.device))
    while not chain.generation.done:
        take_step(chain)
        if folder and not resume_at and engine.mesh.world.rank == 0:
            on_host = state.to_host(chain.state())
            engine.synchronize()
            with (folder / str(chain.steps)).open("wb") as file:
                state.write(file, on_host)
    return chain


def assert_resumes_exactly(engine, recipe, folder):
    unbroken = run(engine, recipe, folder)
    assert unbroken["video"].std() > 10, "flat frames would agree with anything"
    assert (unbroken["computed_steps"] < recipe.steps) == ("cache" in recipe.speedups)
    for step in range(1, recipe.steps + 1):
        np.testing.assert_equal(run(engine, recipe, folder, step), unbroken, f"from step {step}")
    return unbroken


def inputs_of(recipe, number):
    chunk = recipe.chunk(number)
    inputs = {}
    for name, source in recipe.inputs.items():
        if source.follows_clip:
            inputs[name] = actions.pixels(chunk.length, *source.size, number)
        elif number == 0:
            inputs[name] = actions.pixels(source.frames, *source.size, number)
    return inputs
