"""The three action modes against diffusers in float32, and chains of chunks against their parts."""

import functools
import json

import numpy as np
import pytest
import torch
from diffusers import UniPCMultistepScheduler

from reelq.bench.reference import action_arguments, call_arguments, use_schedule
from reelq.engine import denoiser
from reelq.engine.checkpoint.source import describe
from reelq.spec.errors import InvalidRequest
from reelq.spec.layout import Layout
from reelq.spec.plan import GroupPlan
from reelq.spec.presets import DROID_POLICY
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import OBSERVATION
from support.actions import (
    Rollout,
    as_read,
    assert_same_rollout,
    pixels,
    recipe_on,
    request_for,
    roll_out,
    rows,
    run_chain,
)
from support.checkpoints import KARRAS, checkpoint, copy_of, edit_json, pipeline
from support.engines import IMAGE, load_engine, render, slow
from support.oracle import engine
from support.ranks import on_ranks, over_gloo_and_nccl

# Each has a mode, the input's width and height, and other fields.
CASES = {
    "forward, padded by reflection": ("forward_dynamics", 176, 144, {}),
    "inverse, padded with its edge": (
        "inverse_dynamics",
        48,
        32,
        dict(fps=10, domain_name="hand_pose", prompt=" "),
    ),
    "policy, guided, shrunk and off the grid": (
        "policy",
        410,
        150,
        dict(guidance_scale=3, negative_prompt="blur", action_view_point="wrist_view", fps=5),
    ),
    "forward, short of a chunk": (
        *("forward_dynamics", 48, 64),
        dict(domain_name="av", action=rows(6, "av"), action_chunk_size=8, use_system_prompt=True),
    ),
}


def from_diffusers(recipe, frames, fields):
    pipe, actions, seen = pipeline("nano"), recipe.actions, []
    use_schedule(pipe, KARRAS | {"use_native_flow_schedule": False}, recipe)
    view_point = fields.get("action_view_point", "ego_view")
    arguments = call_arguments(recipe) | action_arguments(
        recipe, fields["size"], frames, view_point
    )
    result = pipe(
        fields["prompt"],
        fields.get("negative_prompt"),
        use_system_prompt=fields.get("use_system_prompt", False),
        callback_on_step_end=lambda *given: seen.append(given[-1]["latents"][0]) or {},
        **arguments | {"output_type": "pil"},
    )
    predicted = np.array(actions.given or result.action[0].tolist())
    return Rollout(np.stack(result.video)[: recipe.num_frames], predicted), seen[-1]


@pytest.mark.parametrize("case", [*list(CASES)[:3], *map(slow, list(CASES)[3:])])
def test_mode_matches_diffusers(case, device="cpu"):
    mode, width, height, fields = CASES[case]
    ours = engine("nano") if device == "cpu" else load_engine(checkpoint("nano"), device)
    frames = pixels(5 if mode == "inverse_dynamics" else 1, width, height)
    recipe = recipe_on(ours.card, frames, mode, **fields)
    has_its_size = (width, height) == recipe.actions.picture
    inputs = {"input": frames if has_its_size else as_read(recipe, frames)}
    expected, latents = from_diffusers(recipe, frames, request_for(mode, **fields))
    assert_same_rollout(run_chain(ours, recipe, inputs), expected)

    generation = ours.begin(recipe, inputs)
    while not generation.done:
        ours.step(generation)
    torch.testing.assert_close(
        generation.streams["video"].latents.cpu(), latents, rtol=0, atol=1e-4
    )


@pytest.mark.gpu
@pytest.mark.parametrize("case", list(CASES)[:3])
def test_float32_on_the_gpu_matches_diffusers(case):
    test_mode_matches_diffusers(case, "cuda")


@pytest.mark.gpu
def test_graphs_give_a_rollout_the_same_bits(monkeypatch):
    on_gpu, start = load_engine("random:tiny", "cuda", dtype="bfloat16"), pixels(1, 48, 32)
    fields = dict(num_chunks=2, guidance_scale=3, num_inference_steps=8, speedup="fp8")
    replayed = roll_out(on_gpu, start, "policy", **fields)
    monkeypatch.setattr(denoiser, "GRAPH_TOKENS", 0)
    plain = roll_out(on_gpu, start, "policy", **fields)
    np.testing.assert_array_equal(replayed.actions, plain.actions)
    np.testing.assert_array_equal(replayed.frames, plain.frames)


def state_row_reference(recipe, picture, state):
    """Run the DROID policy as vLLM-Omni does, spelt out around diffusers' transformer and VAE.

    The state is a clean action at the first frame's time. Each action follows one frame later.
    """
    pipe, count = pipeline("nano"), recipe.num_frames
    padded = np.pad(picture, ((0, 0), (0, 544 - 540), (0, 736 - 640), (0, 0)), "reflect")
    clean = pipe._encode_video(torch.tensor(padded).permute(3, 0, 1, 2)[None] / 127.5 - 1)
    generator = torch.Generator().manual_seed(recipe.seed)
    video = torch.randn(1, 8, count // 4 + 1, 540 // 16, 640 // 16, generator=generator)
    action = torch.randn(1, count, 64, generator=generator)
    config = KARRAS | {"use_karras_sigmas": False, "flow_shift": recipe.flow_shift}
    solvers = [UniPCMultistepScheduler.from_config(config) for _ in range(2)]
    for solver in solvers:
        solver.set_timesteps(sigmas=np.linspace(0.999, 0, recipe.num_inference_steps + 1)[:-1])

    def velocities(ids, timestep):
        text = pipe._prepare_text_segment(list(ids), "cpu")
        start = text["vision_start_temporal_offset"]
        seen = pipe._prepare_vision_segment(video, True, start, recipe.fps, len(ids), "cpu")
        places = len(ids) + seen["num_vision_tokens"] + torch.arange(count)
        times = torch.zeros(3, count)
        times[0] = torch.arange(count) / recipe.fps * 6 + start
        vision, _, actions = pipe.transformer(
            **{name: text[name] for name in ("input_ids", "text_indexes", "und_len")},
            **{name: value for name, value in seen.items() if name.endswith(("indexes", "shapes"))},
            position_ids=torch.cat([text["text_mrope_ids"], seen["vision_mrope_ids"], times], 1),
            sequence_length=int(places[-1]) + 1,
            vision_tokens=[video],
            vision_timesteps=timestep.repeat(seen["num_noisy_vision_tokens"]),
            action_tokens=[action[0]],
            action_token_shapes=[(count, 1, 1)],
            action_sequence_indexes=places,
            action_mse_loss_indexes=places[1:],
            action_timesteps=timestep.repeat(count - 1),
            action_noisy_frame_indexes=[torch.arange(1, count)],
            action_domain_ids=[torch.tensor([8])],
            return_dict=False,
        )
        return vision[0].view_as(video), actions[0][None]

    for timestep in solvers[0].timesteps:
        video[:, :, 0] = clean[:, :, 0, : 540 // 16, : 640 // 16]
        action[0, 0, :8], action[..., 8:] = torch.tensor(state), 0
        wanted, unwanted = (
            velocities(ids, timestep) for ids in engine("nano").text.tokenize(recipe)[0]
        )
        video, action = (
            solver.step(no + recipe.guidance_scale * (yes - no), timestep, x).prev_sample
            for solver, yes, no, x in zip(solvers, wanted, unwanted, (video, action), strict=True)
        )
    return action[0, 1:, :8].numpy()


@torch.no_grad()
def test_state_row_matches_a_plain_reference():
    droid = dict(domain_name="droid_lerobot", raw_action_dim=8, action_view_point="concat_view")
    droid |= dict(input="observation_" + "0" * 32, size="480p", fps=15, guidance_scale=3)
    request = parse_request(request_for("policy", **droid, flow_shift=5, num_inference_steps=3))
    card = engine("nano").card.model_copy(update={"policy": DROID_POLICY})
    recipe = resolve(request, card, {"input": OBSERVATION})
    picture, state = pixels(1, 640, 540), np.linspace(-2, 1, 8, dtype=np.float32)
    ours = run_chain(engine("nano"), recipe, {"input": picture, "state": state})
    assert ours.frames is None and ours.actions.shape == (4, 8)
    expected = state_row_reference(recipe, picture, state)
    np.testing.assert_allclose(ours.actions, expected, rtol=0, atol=1e-4)
    assert json.loads(recipe.prompt)["cinematography"]["framing"].endswith("the robot visible.")

    over_http = request.model_copy(update={"input": IMAGE, "state": state.tolist()})
    recipe = resolve(over_http, card, {"input": OBSERVATION})
    ours = run_chain(engine("nano"), recipe, {"input": picture})
    np.testing.assert_allclose(ours.actions, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("mode", ["forward_dynamics", "policy"])
def test_rollout_equals_its_chunks_made_one_by_one(mode):
    given = rows(10) if mode == "forward_dynamics" else None
    start = pixels(1, 48, 32)
    whole = roll_out(engine("nano"), start, mode, action=given, num_frames=11)
    frames, actions = [start[0]], []
    for number, count in enumerate([4, 4, 2]):
        own = dict(action=given and given[4 * number :][:4], num_frames=count + 1, seed=7 + number)
        chunk = roll_out(engine("nano"), frames[-1][None], mode, **own)
        frames = [*frames, *chunk.frames[1:]] if number else [*chunk.frames]
        actions += [*chunk.actions]
    assert (len(whole.frames), len(whole.actions)) == (11, 10)
    np.testing.assert_array_equal(whole.frames, frames)
    np.testing.assert_array_equal(whole.actions, actions)


def test_statistics_turn_real_units_into_the_models():
    start, normalised = pixels(1, 48, 32), np.array(rows(4))
    low, high = np.linspace(-0.02, 0.5, 10), np.linspace(0.01, 3, 10)
    real = dict(
        action=((normalised + 1) / 2 * (high - low) + low).tolist(),
        action_stats={"q01": low.tolist(), "q99": high.tolist()},
    )
    expected = roll_out(engine("nano"), start, "forward_dynamics")
    assert_same_rollout(roll_out(engine("nano"), start, "forward_dynamics", **real), expected)
    np.testing.assert_allclose(expected.actions, normalised, rtol=1e-6)


def every_mode(engine):
    frames = pixels(5, 48, 32)
    return [
        roll_out(engine, frames[:1], "forward_dynamics", action=rows(7)),
        roll_out(engine, frames, "inverse_dynamics", speedup="cache"),
        roll_out(engine, frames[:1], "policy", guidance_scale=3, domain_name="pusht"),
    ]


@functools.cache
def on_one_rank(device):
    """Random weights are drawn on their device, so a GPU's are not the CPU's."""
    return every_mode(load_engine("random:tiny", device))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [Layout(ulysses=2), Layout(tensor=2, offload=True), Layout(cfg=2, hsdp=2)],
    ids=lambda layout: layout.label,
)
@over_gloo_and_nccl
def test_every_mode_in_a_layout_gives_one_ranks_result(layout, placed):
    plan = placed(GroupPlan(describe("random:tiny"), layout))
    for results in on_ranks(plan, every_mode):
        for ours, theirs in zip(results, on_one_rank(plan.device), strict=True):
            assert_same_rollout(ours, theirs)


def test_a_checkpoint_that_lacks_its_configs_action_weights_still_makes_video(tmp_path):
    folder = copy_of("super", tmp_path)
    edit_json(folder / "transformer/config.json", action_gen=True, action_dim=64)
    stripped = load_engine(folder)
    np.testing.assert_array_equal(render(stripped).frames, render(engine("super")).frames)
    with pytest.raises(InvalidRequest, match="no action weights"):
        roll_out(stripped, pixels(1, 48, 32), "policy")
