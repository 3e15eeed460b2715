"""A checkpoint says what it is for, in its own files, in its name or in `reelq.json`."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import pytest
import torch

from reelq.engine.checkpoint.source import describe
from reelq.spec import models
from reelq.spec.binding import binding_of
from reelq.spec.errors import CannotServe, InvalidRequest
from reelq.spec.layout import Layout
from reelq.spec.presets import DROID_POLICY
from reelq.spec.request import parse_request
from reelq.spec.resolve import check_without_card, resolve
from reelq.spec.upload import Source
from support.actions import pixels, roll_out
from support.checkpoints import checkpoint, copy_of, distilled, edit_json
from support.engines import IMAGE, load_engine, recipe_for, render
from support.oracle import engine
from support.weights import engine_of, export, served, transformer_tensors, with_tensors

STATE = [0.1, -0.6, 0, -2.4, 0, 1.9, 3.1, 1]
STATED = {"action_chunk_size": 16, "conditioning_fps": 10.0, "domain_name": "droid_lerobot"}


@pytest.fixture(params=["folder", "hub", "export"])
def card_of(request, tmp_path, monkeypatch):
    """Describes `nano` under a name and with further JSON files, in each form of checkpoint."""

    def describe_with(name="mine", **files):
        folder, model, base = tmp_path / name, str(tmp_path / name), None
        if request.param == "hub":
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
            refs = tmp_path / f"models--acme--{name}/refs"
            refs.mkdir(parents=True)
            (refs / "main").write_text("a" * 40)
            folder, model = refs.parent / "snapshots" / ("a" * 40), f"acme/{name}"
        if request.param == "export":
            export(folder, transformer_tensors(checkpoint("nano")))
            base = str(checkpoint("nano"))
        else:
            shutil.copytree(checkpoint("nano"), folder)
        for stem, content in files.items():
            (folder / f"{stem}.json").write_text(json.dumps(content))
        return describe(model, base=base)

    return describe_with


def policy_call(card, **fields):
    request = {"prompt": "Pick up the cup", "action_mode": "policy", "input": IMAGE} | fields
    return resolve(parse_request(request), card, {"input": Source(640, 540)})


def trained(**config):
    return {"model": {"config": config}}


def test_a_task_comes_from_the_name_or_from_reelq_json(card_of):
    assert card_of("Cosmos3-Super-Text2Image").task == "text2image"
    assert card_of("Text2Image-mine", reelq={"task": None}).task is None
    card = card_of(reelq={"task": "image2video"})
    with pytest.raises(InvalidRequest, match="only animates an image"):
        recipe_for(card)
    assert models.describe("pool", card, 1, 1).modes == ["image_to_video"]


def test_a_folder_above_the_checkpoint_says_nothing_of_its_task(tmp_path):
    assert describe(str(copy_of("nano", tmp_path / "text2image-runs"))).task is None


def test_a_droid_policy_brings_the_settings_that_it_was_trained_with(card_of):
    card = card_of("Cosmos3-Nano-Policy-DROID", checkpoint={})
    made = policy_call(card, state=STATE)
    assert (made.actions.width, made.num_frames, made.fps, made.actions.state) == (8, 33, 15, STATE)
    sampling = made.num_inference_steps, made.guidance_scale, made.guidance_interval
    assert (*sampling, made.flow_shift, made.warnings) == (4, 3, None, 5, ())
    assert json.loads(made.prompt)["cinematography"]["framing"].endswith("the robot visible.")
    for fields, words in [
        ({}, "state: .* give its 8 values"),
        ({"state": STATE[:7]}, "state: .* give its 8 values"),
        ({"state": STATE, "num_chunks": 2}, "one at a time"),
        ({"state": [30.0] * 8}, "metres and radians"),
        ({"state": STATE, "domain_name": "av"}, "takes none"),
    ]:
        with pytest.raises(InvalidRequest, match=words):
            policy_call(card, **fields)
    assert policy_call(card, domain_name="av").num_inference_steps == 30


def test_checkpoint_json_states_a_policy_and_reelq_json_corrects_it(card_of):
    card = card_of(checkpoint={"policy": STATED}, reelq={"policy": {"guidance_scale": 2}})
    own = {"action_chunk_size": 16, "fps": 10, "guidance_scale": 2}
    assert card.policy == DROID_POLICY.model_copy(update=own)


def test_edges_policy_is_guided_at_its_first_step_alone(tmp_path):
    folder = copy_of("edge", tmp_path)
    edit_json(folder / "transformer/config.json", action_gen=True, action_dim=64)
    (folder / "checkpoint.json").write_text(json.dumps({"policy": STATED}))
    made = policy_call(describe(str(folder)), state=STATE)
    assert [made.guides_at(timestep) for timestep in (999, 937, 833, 624)] == [True] + [False] * 3


def test_the_system_prompt_is_on_if_training_had_it(card_of):
    card = card_of(config=trained(vlm_config={"use_system_prompt": True}))
    assert "generate videos" in recipe_for(card).system_prompt


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"config": trained(video_temporal_causal=True)}, "video_temporal_causal is true"),
        ({"reelq": {"tasks": "text2image"}}, "and not: tasks"),
        ({"reelq": {"action_stats": {"my_arm": {"q01": [0], "q99": [1]}}}}, "my_arm is not a"),
        ({"reelq": {"domains": {"my_arm": {"id": 32, "width": 6}}}}, "has 32 domains"),
        ({"reelq": {"policy": {"domain_name": "av", "action_chunk_size": 5}}}, "multiple of 4"),
        ({"checkpoint": {"policy": STATED | {"history": 3}}}, "policy.history"),
    ],
)
def test_what_is_not_understood_stops_the_start(card_of, files, words):
    with pytest.raises(CannotServe, match=words):
        card_of(**files)


def test_a_declared_domain_runs_through_its_own_projections(tmp_path):
    folder, start = copy_of("nano", tmp_path), pixels(1, 48, 32)
    (folder / "reelq.json").write_text('{"domains": {"my_arm": {"id": 6, "width": 10}}}')
    ours = roll_out(load_engine(folder), start, "policy", domain_name="my_arm")
    np.testing.assert_array_equal(ours.actions, roll_out(engine("nano"), start, "policy").actions)
    assert "my_arm" in models.describe("pool", describe(str(folder)), 1, 1).domains


def test_a_client_lets_through_what_only_the_checkpoint_can_judge():
    base = {"prompt": "Go", "input": IMAGE, "action_mode": "policy"}
    in_degrees = {"action_mode": "forward_dynamics", "action": [[90.0] * 6] * 4}
    for fields in {}, {"state": STATE}, in_degrees | {"domain_name": "my_arm"}:
        check_without_card(parse_request(base | fields))
    with pytest.raises(InvalidRequest, match="umi takes 10"):
        check_without_card(parse_request(base | in_degrees | {"domain_name": "umi"}))


def test_an_exported_student_runs_its_own_steps_without_guidance(tmp_path):
    tensors, base = transformer_tensors(checkpoint("super")), str(checkpoint("super"))
    fixed = {"_type": "config", "t_list": [1, 0.9375, 5 / 6, 0.625, 0.0], "sample_type": "sde"}
    student = served(
        export(tmp_path / "a", tensors, fixed_step_sampler_config=fixed), base_model=base
    )
    made = recipe_for(student.card, num_inference_steps=None)
    assert (made.num_inference_steps, made.guided, made.warnings) == (4, False, ())
    expected = render(load_engine(distilled()), use_system_prompt=False)
    np.testing.assert_array_equal(render(engine_of(student)).latents, expected.latents)
    teacher = served(export(tmp_path / "b", tensors), base_model=base)
    assert binding_of(student.card) != binding_of(teacher.card)


def test_an_exports_timestep_range_scales_its_timesteps(tmp_path):
    tensors = transformer_tensors(checkpoint("nano"))
    folder = export(tmp_path / "export", tensors, diffusion_expert_config={"timestep_range": 10})
    ours = render(engine_of(served(folder, base_model=str(checkpoint("nano")))))
    expected = render(load_engine(with_tensors(tmp_path, tensors, timestep_scale=0.01)))
    np.testing.assert_array_equal(ours.latents, expected.latents)
    assert not np.array_equal(ours.latents, render(engine("nano")).latents)


def test_an_unknown_setting_or_tensor_stops_the_start_unless_it_is_ignored(tmp_path):
    tensors = transformer_tensors(checkpoint("nano"))
    extra = tensors | {"media_modality_embed": torch.ones(64)}
    for folder, words, base in [
        (export(tmp_path / "a", tensors, shift_rope=2, ema={}), "shift_rope", checkpoint("nano")),
        (export(tmp_path / "b", extra), "media_modality_embed", checkpoint("nano")),
        (with_tensors(tmp_path / "c", tensors, sliding_window=64), "sliding_window", None),
        (with_tensors(tmp_path / "d", extra), "media_modality_embed", None),
    ]:
        with pytest.raises(CannotServe, match=words):
            engine_of(served(folder, base_model=base and str(base)))
        (folder / "reelq.json").write_text(json.dumps({"ignore": [words]}))
        engine_of(served(folder, base_model=base and str(base)))


def test_a_distilled_model_is_never_split_by_guidance_branch():
    with pytest.raises(CannotServe, match=r"idle half .* would work: --ulysses-degree 2"):
        served(distilled(), Layout(cfg=2))
