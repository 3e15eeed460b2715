"""Generations that share their steps give the clips that they give alone, up to rounding."""

import numpy as np
import pytest

from reelq.engine.chain import Chain
from reelq.engine.checkpoint.source import describe
from reelq.spec.layout import Layout
from reelq.spec.plan import GroupPlan
from support import transfer
from support.checkpoints import checkpoint
from support.engines import begin, finish, load_engine, render, slow
from support.ranks import on_ranks, over_gloo_and_nccl
from support.resuming import cases, inputs_of


def run(engine, most):
    """Run every mode and approximation. One job joins at each step, until `most` are open."""
    one_control = transfer.recipe_with(engine.card, 13, controls=transfer.given(depth=1))
    waiting, running, made = [("control", one_control), *cases(engine.card).items()], {}, {}
    while waiting or running:
        if waiting and len(running) < most:
            name, recipe = waiting.pop(0)
            running[name], made[name] = Chain(engine, recipe), {}
            running[name].begin_chunk(inputs_of(recipe, 0))
        Chain.step(*running.values())
        for name, chain in list(running.items()):
            if chain.generation.done:
                for stream in chain.recipe.decoded_streams:
                    made[name].setdefault(stream, []).extend(chain.decode(stream))
                if chain.steps < chain.recipe.steps:
                    chain.begin_chunk(inputs_of(chain.recipe, chain.chunks_begun))
                else:
                    made[name] = made[name], running.pop(name).shared_steps
    return made


def assert_as_alone(together, alone):
    for name, (streams, shared_steps) in together.items():
        shares = "cache" not in name and name != "transfer"  # That one has two controls.
        assert (shared_steps > 0, alone[name][1]) == (shares, 0), name
        assert np.concatenate(streams["video"]).std() > 10, "flat frames would agree with anything"
        for stream, pieces in streams.items():
            ours, expected = (
                np.float32(np.concatenate(x)) for x in (pieces, alone[name][0][stream])
            )
            assert np.abs(ours - expected).max() <= (1 if stream == "video" else 1e-4), name


@pytest.fixture(scope="module")
def engine():
    return load_engine(checkpoint("nano"), max_batch=6)


@pytest.fixture(scope="module")
def alone():
    return run(load_engine(checkpoint("nano")), 1)


def test_jobs_of_every_mode_join_and_leave_between_steps(engine, alone):
    assert_as_alone(run(engine, 6), alone)


@pytest.mark.parametrize(
    "layout",
    [slow(Layout(tensor=2, ulysses=2)), slow(Layout(cfg=2, hsdp=2))],
    ids=lambda layout: layout.label,
)
@over_gloo_and_nccl
def test_several_ranks_share_steps_too(layout, alone, placed):
    plan = GroupPlan(describe(str(checkpoint("nano"))), layout, max_batch=6)
    for made in on_ranks(placed(plan), run, 6):
        if layout.cfg > 1:  # The guidance cache stays off there, so that clip is another.
            del made["reused guidance"]
        assert_as_alone(made, alone)


def test_a_shared_step_reads_the_weights_once(engine):
    rows = []
    generations = [begin(engine), begin(engine, size="32x32", guidance_scale=1)]
    block = engine.model.generation.blocks[0]
    with block.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        engine.step(*generations)
    assert rows == [2 * 6 + 3]


def test_new_short_prompts_are_read_in_one_pass_that_later_jobs_do_not_inherit(engine):
    prompts, passes = ["A red car", "A blue bus turns left", "A red car", "far " * 300], []
    engine.text.cache.clear()
    with engine.model.text.register_forward_pre_hook(lambda _, ids: passes.append(len(ids[0]))):
        generations = [begin(engine, prompt=prompt) for prompt in prompts]
        assert passes == [1]
        engine.step(*generations)
        assert passes == [1, 3]  # The third is the negative prompt.
    plain = load_engine(checkpoint("nano"))
    for prompt, generation in zip(prompts, generations, strict=True):
        expected = render(plain, prompt=prompt).latents
        np.testing.assert_allclose(finish(engine, generation).latents, expected, atol=1e-4)
        np.testing.assert_array_equal(render(engine, prompt=prompt).latents, expected)


def test_steps_in_fp8_are_not_shared_with_exact_ones(engine):
    pair = [begin(engine, speedup=speedup, num_inference_steps=8) for speedup in ("none", "fp8")]
    for _ in range(8):
        engine.step(*pair)
    assert [generation.shared_steps for generation in pair] == [6, 6]
