"""Which layouts a machine takes, and what a refusal says. Nothing here loads weights."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from reelq.cli.main import app
from reelq.engine.checkpoint import source
from reelq.spec.errors import CannotServe
from reelq.spec.layout import Layout, parse_layouts
from reelq.spec.memory import GIB, Footprint, Residency
from reelq.spec.options import EngineOptions
from reelq.spec.presets import RANDOM_MODELS
from reelq.worker.hardware import Driver, Gpu, Machine
from reelq.worker.placement import place


def node(count, gib=79.6, host=1000):
    return Machine((Gpu("H100", int(gib * GIB)),) * count, host * GIB, cores=64)


def options(model="random:nano", replicas=1, **flags):
    return EngineOptions(model=model, replicas=replicas, layout=Layout.from_flags(**flags))


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(source, "download", lambda *_: pytest.fail("It tried to download"))


def test_replicas_get_disjoint_gpus():
    plans = place(options(replicas=2, cfg=2, ulysses=2), node(8)).replicas
    assert [plan.gpus for plan in plans] == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert {(plan.device, plan.dtype) for plan in plans} == {("cuda", "bfloat16")}


def test_hsdp_shards_across_the_ranks_or_else_makes_them():
    assert Layout.from_flags(cfg=2, ulysses=4, use_hsdp=True).label == "cfg2-ulysses4-hsdp8"
    assert Layout.from_flags(use_hsdp=True, hsdp_shard_size=4).label == "ulysses4-hsdp4"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (dict(cfg=3), "use 1 or 2"),
        (dict(use_hsdp=True), "--hsdp-shard-size N"),
        (dict(use_hsdp=True, tensor=2), "HSDP and --tensor-parallel-size"),
        (dict(hsdp_shard_size=2, offload=True), "HSDP and --enable-layerwise-offload"),
        (dict(hsdp_shard_size=8, ulysses=4), "use --hsdp-shard-size 4"),
    ],
)
def test_flags_that_contradict_are_refused(flags, words):
    with pytest.raises(CannotServe, match=words):
        Layout.from_flags(**flags)


def suggested(message, asked):
    """Return the options that a refusal says would work."""
    model, flags = re.search(r"This would work: (?:the model (\S+) with )?(.*)", message).groups()
    words = shlex.split(flags)

    def number(flag):
        return int(words[words.index(flag) + 1]) if flag in words else None

    return options(
        f"random:{(model or asked).lower().replace(':', '-').rpartition('-')[2]}",
        number("--replicas"),
        tensor=number("--tensor-parallel-size") or 1,
        cfg=number("--cfg-parallel-size") or 1,
        ulysses=number("--ulysses-degree") or 1,
        hsdp_shard_size=number("--hsdp-shard-size"),
        offload="--enable-layerwise-offload" in words,
    )


@pytest.mark.parametrize(
    ("asked", "machine", "arithmetic"),
    [
        (options(replicas=2, tensor=4), node(4), "= 8 GPUs, and this machine shows 4"),
        (options(tensor=3), node(8), "tensor 3 does not divide the model's 32 attention heads"),
        (options(tensor=2, ulysses=3), node(8), "tensor 2 x Ulysses 3 = 6 does not divide"),
        (options("nvidia/Cosmos3-Super"), node(8), "would hold 121 GiB of bfloat16 weights"),
        (options("nvidia/Cosmos3-Super"), node(1), "has 78.6 GiB of the H100's memory"),
        (options("nvidia/Cosmos3-Nano"), node(1, gib=24), "has 23 GiB"),
        (options("random:super", offload=True), node(1, host=32), "offload would pin"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_gives_the_arithmetic_and_a_layout_that_works(asked, machine, arithmetic, caplog):
    with pytest.raises(CannotServe) as refusal:
        place(asked, machine)
    assert arithmetic in refusal.value.message
    assert place(suggested(refusal.value.message, asked.model), machine).replicas
    assert "only smaller ones may fit" not in caplog.text


@pytest.mark.parametrize("model", ["nvidia/Cosmos3-Nano", "someone/finetune", "random:nano"])
def test_without_a_gpu_a_large_model_is_refused_and_one_that_runs_is_named(model):
    with pytest.raises(CannotServe, match=r"needs an NVIDIA GPU.*The model demo runs"):
        place(options(model), node(0))
    assert place(options("demo"), node(0)).replicas[0].device == "cpu"


@pytest.mark.parametrize(
    ("driver", "words"),
    [
        (None, "No NVIDIA driver is installed"),
        (Driver((12, 4), "13.0"), "only CUDA 12.4.*driver to version 580, or .* build for CUDA 12"),
        (Driver((13, 0), None), "is a CPU build"),
        (Driver((12, 2), "12.8"), "CUDA_VISIBLE_DEVICES is '9'"),
    ],
)
def test_a_refusal_says_why_pytorch_sees_no_gpu(driver, words, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "9")
    with pytest.raises(CannotServe, match=words):
        place(options(), Machine((), 100 * GIB, 8, driver))


def test_memory_that_other_processes_hold_is_not_counted_on():
    machine = Machine((Gpu("H100", 80 * GIB), Gpu("H100", 80 * GIB, used=70 * GIB)), 1 << 40, 64)
    assert place(options(), machine).replicas[0].capacity.memory == 79 * GIB
    with pytest.raises(CannotServe, match=r"has 9 GiB .* other processes hold 70 GiB"):
        place(options(replicas=2), machine)


def test_offload_leaves_room_for_nccl_and_for_fp8():
    (plan,) = place(options("random:super", tensor=4, offload=True), node(4, gib=24)).replicas
    capacity, tokens = plan.capacity, plan.card.architecture.video_tokens(1280, 720, 189)
    assert capacity.memory == 21 * GIB and 0 < plan.resident.generation < 64
    assert tokens * capacity.bytes_per_token * capacity.fp8_factor < capacity.free


def test_super_starts_on_one_h200_without_a_warning(caplog):
    place(EngineOptions("random:super", require_guardrails=True), node(1, gib=139.8))
    assert not caplog.text


def test_offload_gives_up_the_text_tower_first():
    footprint = Footprint(RANDOM_MODELS["random:nano"], Layout(offload=True), "bfloat16")
    kept = [footprint.residency(gib * GIB) for gib in range(10, 50)]
    assert kept[0] == Residency(0, 0) and kept[-1] == Residency(36, 36)
    assert all(residency.generation == 36 for residency in kept if residency.text)
    assert footprint.host(kept[-1]) == 0


@pytest.mark.parametrize(("name", "billions"), [("nano", 6.95), ("super", 31.21), ("edge", 1.41)])
def test_generation_layers_have_the_published_parameter_counts(name, billions):
    config = RANDOM_MODELS[f"random:{name}"].architecture.transformer
    assert round(config.num_hidden_layers * config.block_parameters() / 1e9, 2) == billions


def mixed(text, model="random:nano"):
    return EngineOptions(model=model, mix=tuple(parse_layouts(text, "--mix")))


def test_a_mix_gives_each_replica_its_own_layout_gpus_and_capacity():
    wide, *narrow = place(mixed("1xtp2-cfg2,4x1"), node(8)).replicas
    assert (wide.layout.label, wide.gpus) == ("tp2-cfg2", (0, 1, 2, 3))
    assert [(plan.layout.label, plan.gpus) for plan in narrow] == [
        ("single", (gpu,)) for gpu in range(4, 8)
    ]
    assert wide.capacity.free > narrow[0].capacity.free


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (mixed("1xcfg2-ulysses2,5x1"), "--mix 1xcfg2-ulysses2,5x1 = 9 GPUs, and this machine"),
        (mixed("1x4,1x3"), "tensor 3 does not divide"),
        (mixed("1x4,4x1", "random:super"), "each rank would hold 120 GiB"),
    ],
)
def test_a_mix_is_refused_if_any_part_of_it_cannot_run(asked, words):
    with pytest.raises(CannotServe, match=f"{words}.*This would work"):
        place(asked, node(8))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--mix 1x2,2x1 --replicas 2", "leave out --replicas"),
        ("--mix 1x2,2x1 --enable-layerwise-offload", "4xoffload"),
        ("--mix 1x2+2x1", "--mix: .* is neither"),
    ],
)
def test_a_mix_that_is_mistyped_or_contradicted_is_refused(flags, words):
    result = CliRunner().invoke(app, ["serve", "random:tiny", *flags.split()])
    assert re.search(words, result.exception.message)


def test_an_elastic_node_needs_the_whole_model_and_its_communicators_on_each_gpu():
    fixed = place(EngineOptions("random:nano", replicas=8), node(8)).replicas[0]
    plans = place(EngineOptions("random:nano", replicas=8, elastic=True), node(8)).replicas
    assert [(plan.gpus, plan.ranks) for plan in plans] == [(tuple(range(8)), 8)] * 8
    assert plans[0].capacity.free < fixed.capacity.free
    with pytest.raises(CannotServe, match=r"--elastic: each rank would hold all.*would work: --"):
        place(EngineOptions("random:super", replicas=8, elastic=True), node(8))


@pytest.mark.parametrize("flags", ["", "--mix 2x1", "--replicas 2 --ulysses-degree 2"])
def test_elastic_takes_only_a_number_of_replicas(flags):
    result = CliRunner().invoke(app, ["doctor", "random:tiny", "--elastic", *flags.split()])
    assert "Give it --replicas" in str(result.exception)
