"""Asking for sparse attention, and what a job and the benchmarks say of it."""

import pytest
import typer
from typer.testing import CliRunner

from reelq.cli.flags.request import as_flags, with_request_flags
from reelq.client import Manifest
from reelq.spec.admission import choice_bytes
from reelq.spec.card import Capacity
from reelq.spec.errors import CannotServe, InvalidRequest
from reelq.spec.forcing import GUIDANCE_REUSE, SPARSE_SHARE, Forced
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.recipe import Recipe
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve

NANO = RANDOM_MODELS["random:nano"]


def recipe(card=NANO, **fields):
    return resolve(parse_request({"prompt": "A robot"} | fields), card)


@pytest.mark.parametrize(
    ("asked", "stored", "tolerance"),
    [
        ("fp8", "fp8", None),
        (["cache"], "cache", None),
        ("sparse", "sparse", 0.05),
        (["sparse", "fp8"], ["fp8", "sparse"], 0.05),
        ("sparse, cache", ["cache", "sparse"], 0.05),
        ('["fp8", "sparse"]', ["fp8", "sparse"], 0.05),
        ("fast", ["cache", "fp8", "fp8_attention"], None),
        ("guidance_cache,fp8,fast", ["cache", "fp8", "fp8_attention", "guidance_cache"], None),
    ],
)
def test_one_speedup_stays_a_string_and_several_have_one_order(asked, stored, tolerance):
    made = recipe(speedup=asked)
    fields = made.model_dump(mode="json")
    assert (fields["speedup"], fields["attention_tolerance"]) == (stored, tolerance)
    assert Recipe.model_validate_json(made.model_dump_json()) == made


@pytest.mark.parametrize(
    "speedup",
    [
        [],
        "",
        None,
        3,
        [{}],
        ["sparse", "none"],
        ["sparse"] * 2,
        ["fast", "none"],
        "spars",
    ],
    ids=str,
)
def test_other_speedups_are_refused_with_the_choices(speedup):
    with pytest.raises(InvalidRequest, match=r"^speedup: .* one or more of 'fast'"):
        recipe(speedup=speedup)


def test_a_quantized_checkpoint_takes_every_approximation():
    made = recipe(NANO.in_fp8(), speedup="fast,guidance_cache,sparse")
    assert made.speedups == {"cache", "fp8", "fp8_attention", "guidance_cache", "sparse"}


def test_a_tolerance_is_a_share_and_needs_sparse_attention():
    assert recipe(speedup="sparse", attention_tolerance=0.2).attention_tolerance == 0.2
    stray = recipe(attention_tolerance=0.2)
    assert stray.attention_tolerance is None and "has no effect" in stray.warnings[0]
    for tolerance in 0, 1, 5, True:
        with pytest.raises(InvalidRequest, match=r"^attention_tolerance: "):
            recipe(speedup="sparse", attention_tolerance=tolerance)


@pytest.mark.parametrize(
    ("flags", "speedup"),
    [
        ("--speedup sparse,fp8", ("fp8", "sparse")),
        (as_flags({"speedup": ["sparse", "cache"]}), ("cache", "sparse")),
        ("--speedup fp8 --speedup none", "none"),
        ("--speedup sparse --speedup none --speedup fp8", "fp8"),
        ("--speedup fp8 --speedup cache,fp8", ("cache", "fp8")),
    ],
)
def test_repeated_flags_combine_until_one_says_none(flags, speedup):
    app, seen = typer.Typer(), []
    app.command()(with_request_flags(lambda fields: seen.append(fields)))
    CliRunner().invoke(app, flags.split(), catch_exceptions=False)
    assert recipe(**seen[0]).speedup == speedup


def test_a_table_gives_the_speedups_and_the_tolerance_as_people_write_them(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("prompt;speedup;attention tolerance\nA robot;Sparse, FP8;0,1\n")
    [request] = Manifest(path).requests()
    assert (request["speedup"], request["attention_tolerance"]) == (["sparse", "fp8"], 0.1)


def test_the_choices_count_towards_a_jobs_memory():
    needed = choice_bytes(NANO.architecture, recipe(speedup="sparse"), 44_160)
    assert needed == pytest.approx(36 * 2 * 8 * 345 * 250, rel=0.01)
    small = Capacity(replica="a", memory=10**6, reserved=0, bytes_per_token=1, bytes_per_pixel=0.1)
    card = NANO.model_copy(update={"capacity": small})
    assert not recipe(card).warnings
    with pytest.raises(InvalidRequest, match="Ask for"):
        recipe(card, speedup="sparse")


def test_only_random_weights_can_be_forced():
    real = NANO.model_copy(update={"name": "nvidia/Cosmos3-Nano"})
    both = {SPARSE_SHARE: "0.25", GUIDANCE_REUSE: "1"}
    assert (Forced.of(NANO, both), Forced.of(real, {})) == ((0.25, True), (None, False))
    for name, value in both.items():
        with pytest.raises(CannotServe, match=f"{name} is only for timing random weights"):
            Forced.of(real, {name: value})
    for text in "25", "25%", "0", "nan":
        with pytest.raises(CannotServe, match="is not a share"):
            Forced.of(NANO, {SPARSE_SHARE: text})
    with pytest.raises(CannotServe, match="is not 1"):
        Forced.of(NANO, {GUIDANCE_REUSE: "0"})
