"""Images, inputs, sound and distilled checkpoints against diffusers, in float32."""

import json

import diffusers
import numpy as np
import pytest
import torch

from support.checkpoints import distilled, pipeline
from support.engines import (
    IMAGE,
    VIDEO,
    Clip,
    assert_same_clip,
    load_engine,
    recipe_for,
    render,
    sweep,
)
from support.oracle import engine, input_arguments, reference

TEMPLATES = dict(use_resolution_template=True, use_duration_template=True, use_system_prompt=True)
MODES = {
    "image": dict(num_frames=1, num_inference_steps=9),
    "image with templates": dict(num_frames=1, size="80x48", **TEMPLATES),
    "image to video": dict(input=IMAGE, size="80x48"),
    "video to video": dict(input=VIDEO, num_frames=13, use_system_prompt=True),
    "frames apart": dict(input=VIDEO, num_frames=17, condition_frame_indexes_vision=[3, 0])
    | dict(use_system_prompt=False, guidance_scale=1),
}
SOUNDS = {
    "text": dict(generate_sound=True),
    "image, other rate": dict(generate_sound=True, input=IMAGE, fps=10, size="80x48"),
    "unguided": dict(generate_sound=True, guidance_scale=1, schedule="checkpoint"),
}


@pytest.mark.parametrize(
    ("name", "mode"), sweep(["nano", "super", "edge"], MODES, quick="image to video")
)
def test_mode_matches_diffusers(name, mode):
    assert_same_clip(render(engine(name), **MODES[mode]), reference(name, MODES[mode]))


def test_images_are_guided_only_in_their_interval():
    recipe = recipe_for(engine("nano").card, **MODES["image"])
    guided = [recipe.guides_at(t) for t in render(engine("nano"), **MODES["image"]).timesteps]
    assert guided == [True] * 8 + [False]


@pytest.mark.parametrize(("name", "case"), sweep(["nano", "unusual"], SOUNDS, quick="text"))
def test_sound_matches_diffusers(name, case):
    ours = render(engine(name), **SOUNDS[case])
    assert_same_clip(ours, reference(name, SOUNDS[case]))
    assert ours.sound.shape == (2, round(9 / SOUNDS[case].get("fps", 24) * 48000))


def test_sound_duration_sets_the_samples():
    assert render(engine("nano"), generate_sound=True, sound_duration=0.1).sound.shape == (2, 4800)


def test_input_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"\(1, 32, 64, 3\)"):
        engine("nano").begin(recipe_for(engine("nano").card, input=IMAGE), {})


@pytest.mark.parametrize("fields", [dict(num_frames=1), dict(input=IMAGE), {}], ids=str)
def test_distilled_sampler_matches_diffusers(fields):
    folder, base = distilled(), pipeline("super")
    ours = load_engine(folder)
    recipe = recipe_for(ours.card, **fields)
    config = json.loads((folder / "scheduler/scheduler_config.json").read_text())
    theirs = diffusers.Cosmos3DistilledModularPipeline()
    theirs.update_components(
        transformer=base.transformer,
        vae=base.vae,
        text_tokenizer=base.text_tokenizer,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_config(config),
        distilled_sigmas=config["fixed_step_sampler_config"]["t_list"],
    )
    theirs.disable_safety_checker()
    made = theirs(
        prompt=recipe.prompt,
        width=recipe.width,
        height=recipe.height,
        num_frames=recipe.num_frames,
        add_resolution_template=False,
        add_duration_template=False,
        generator=torch.Generator().manual_seed(recipe.seed),
        output=["videos", "latents", "timesteps"],
        **input_arguments(recipe),
    )
    expected = Clip(
        made["timesteps"].tolist(), made["latents"][0].numpy(), np.stack(made["videos"])
    )
    assert_same_clip(render(ours, **fields), expected)
    assert "num_inference_steps is 4: a distilled model fixes it" in recipe.warnings
    assert recipe.system_prompt, "diffusers saved this checkpoint with its system prompt on"
