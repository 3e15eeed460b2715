"""Runs a request through diffusers in float32, as the reference for our engine."""

import functools

import numpy as np
from PIL import Image

from reelq.bench.reference import call_arguments, use_schedule
from support.checkpoints import KARRAS, checkpoint, pipeline
from support.engines import SMALL, Clip, input_frames, load_engine, recipe_for


@functools.cache
def engine(name):
    return load_engine(checkpoint(name))


def reference(name, fields, pipe=None, **overrides):
    """diffusers applies its own templates and system prompt, and gets our prepared input."""
    pipe, request = pipe or pipeline(name), SMALL | fields
    recipe = recipe_for(engine(name).card, **fields)
    use_schedule(pipe, KARRAS | {"use_native_flow_schedule": False}, recipe)
    seen = []

    def keep(_, index, timestep, tensors):
        seen.append((int(timestep), tensors["latents"][0].numpy()))
        if index + 1 < recipe.num_inference_steps:  # diffusers has no guidance interval.
            guided = recipe.guides_at(pipe.scheduler.timesteps[index + 1])
            pipe._guidance_scale = recipe.guidance_scale if guided else 1.0
        return {}

    arguments = call_arguments(recipe) | dict(
        prompt=request["prompt"],
        negative_prompt=request.get("negative_prompt"),
        use_system_prompt=request.get("use_system_prompt", False),
        add_resolution_template=request.get("use_resolution_template", False),
        add_duration_template=request.get("use_duration_template", False),
        enable_sound=request.get("generate_sound", False),
        output_type="pil",
        callback_on_step_end=keep,
    )
    result = pipe(**arguments | input_arguments(recipe) | overrides)
    sound = None if result.sound is None else result.sound[:, : recipe.sound_samples].numpy()
    return Clip([timestep for timestep, _ in seen], seen[-1][1], np.stack(result.video), sound)


def input_arguments(recipe):
    if recipe.input is None:
        return {}
    frames = [Image.fromarray(frame) for frame in input_frames(recipe)]
    if recipe.input.startswith("image_"):
        return dict(image=frames[0])
    return dict(video=frames, condition_frame_indexes_vision=recipe.condition_frame_indexes_vision)
