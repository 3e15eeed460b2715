"""`reelq plan`: what it offers, and how its estimates stand beside measured times."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from itertools import groupby

import pytest
import typer
from typer.testing import CliRunner

from reelq.bench.planning.estimate import DATA, LatencyEstimate
from reelq.bench.planning.hardware import GPUS
from reelq.bench.planning.planner import Planner, card_named
from reelq.bench.planning.published import compare
from reelq.bench.serving.record import read
from reelq.cli.flags.engine import with_engine_flags
from reelq.cli.main import app
from reelq.spec.causal import example_fields
from reelq.spec.layout import Layout
from reelq.spec.options import EngineOptions
from reelq.spec.request import JobRequest, parse_fields
from reelq.spec.resolve import resolve
from reelq.worker.hardware import Gpu, Machine
from reelq.worker.placement import Site

H100_RUN = DATA / "serve-nano-h100-256p.json"


def planner(model="nano", gpu="h100", gpus=8, guardrails=False, **request):
    card = card_named(model, guardrails=guardrails)
    return Planner(card, resolve(JobRequest(prompt="A clip", **request), card), GPUS[gpu], gpus)


def plan(*flags):
    return CliRunner().invoke(app, ["plan", *flags])


def test_the_best_is_the_highest_throughput_within_the_latency():
    assert (
        planner().rank()[0].launch == "reelq serve nvidia/Cosmos3-Nano --replicas 8 --no-guardrails"
    )
    answer = json.loads(plan("--max-latency", "60", "--node-price", "24", "--json").stdout)
    best, *others = answer["layouts"]
    assert answer["launch"] == best["launch"] and best["latency_seconds"]["value"] <= 60
    throughput = best["video_seconds_per_node_hour"]["value"]
    better = [o for o in others if o["video_seconds_per_node_hour"]["value"] > throughput]
    assert better and all(choice["latency_seconds"]["value"] > 60 for choice in better)
    assert best["cost_per_video_second"] == {"value": 24 / throughput, "source": "estimated"}


def test_a_latency_that_nothing_meets_gets_the_quickest_and_no_launch_line():
    result = plan("--max-latency", "1")
    assert "the quickest takes" in result.exception.message and "reelq serve" not in result.stdout


def test_only_what_fits_is_offered():
    assert min(choice.gpus_per_replica for choice in planner("super").rank()) == 2
    assert [choice.layout for choice in planner("super", gpus=1).rank()] == ["offload"]
    for gpu in ("h200", "b200"):
        assert planner("super", gpu, guardrails=True).rank()[0].layout == "single"
    assert "name its folder" in plan("--model", "someone/else").exception.message


@pytest.mark.parametrize(
    ("model", "gpu", "gpus"),
    [("super", "h100", 8), ("edge", "h200", 6), ("super", "h200", 2), ("super", "l40s", 4)],
)
def test_every_launch_line_starts_its_layout_on_that_node(model, gpu, gpus):
    parser, parsed = typer.Typer(), []

    @parser.command()
    @with_engine_flags
    def serve(engine: EngineOptions):
        parsed.append(engine)

    card = Gpu(gpu, GPUS[gpu].memory, (9, 0) if GPUS[gpu].hopper else (8, 9))
    node = Machine((card,) * gpus, memory=1 << 40, cores=96)
    planned = planner(model, gpu, gpus, guardrails=True)
    for choice in planned.rank():
        assert CliRunner().invoke(parser, shlex.split(choice.launch)[2:]).exit_code == 0
        options = parsed.pop()
        assert (options.replicas, options.layout.label) == (choice.replicas, choice.layout)
        Site(options, node, "cuda", "bfloat16").check(planned.card)


@pytest.mark.parametrize(
    ("gpu", "least", "most"), [("a100", 1, 1.5), ("l40s", 2, 4), ("rtx-pro-6000", 2, 4)]
)
def test_tensor_parallelism_costs_more_over_pcie(gpu, least, most):
    layouts = json.loads(plan("--gpu", gpu, "--json").stdout)["layouts"]
    seconds = {choice["layout"]: choice["latency_seconds"]["value"] for choice in layouts}
    assert least < 8 * seconds["tp8"] / seconds["single"] < most


def test_a_benchmark_counts_for_a_gpu_whose_name_has_spaces():
    record = read(H100_RUN)
    device = {"device": "NVIDIA RTX PRO 6000 Blackwell Server Edition"}
    run = record.runs[0]
    run = run.model_copy(update={"environment": run.environment.model_copy(update=device)})
    mine = record.model_copy(update={"runs": [run]})
    assert planner(gpu="rtx-pro-6000", size="256p").matching_runs(mine)
    assert not planner(gpu="h100", size="256p").matching_runs(mine)


def test_a_benchmark_replaces_the_estimates_of_what_it_measured_and_no_others():
    def sources(choices):
        figures = "latency_seconds", "video_seconds_per_node_hour", "memory_gib"
        return {c.layout: [getattr(c, name).source[0] for name in figures] for c in choices}

    assert sources(planner(gpus=1, size="256p").rank()) == {"single": list("mmm")}
    record = read(H100_RUN)
    run = record.runs[0].model_copy(update=dict(layout="tp2", replicas=1))
    mine = [record.model_copy(update={"runs": [run]})]
    found = sources(planner(gpus=2, size="256p").rank(mine))
    assert [found[label] for label in ("tp2", "single", "cfg2")] == [
        *map(list, ["mmm", "mem", "eee"])
    ]
    for other in (dict(gpu="h200"), dict(model="edge"), dict(num_inference_steps=20)):
        assert sources(planner(gpus=2, size="256p", **other).rank(mine))["tp2"] == list("eee")


def test_the_arithmetic_of_traffic_agrees_with_what_ranks_sent():
    for run in json.loads((DATA / "ranks-nano-h100.json").read_text())["runs"]:
        layout = Layout(**run["layout"])
        if layout.hsdp == 1 and layout.gpus > layout.cfg:
            planned = planner(size=run["size"])
            estimate = LatencyEstimate(planned.card, planned.recipe, layout, planned.gpu)
            assert estimate.activation_bytes == pytest.approx(run["step_bytes"], rel=0.01)


def test_the_estimate_for_one_gpu_is_near_the_run_that_it_never_saw():
    planned = planner(gpus=1, size="256p")
    estimate = LatencyEstimate(planned.card, planned.recipe, Layout(), planned.gpu)
    assert estimate.latency == pytest.approx(planned.rank()[0].latency_seconds.value, rel=0.1)
    assert replace(estimate, gpu=GPUS["b200"]).latency < estimate.latency


def test_layouts_come_in_the_published_order_from_480p():
    large = [comparison for comparison in compare() if comparison.size != "256p"]
    for _, case in groupby(large, key=lambda case: (case.source, case.model, case.gpu, case.size)):
        case = sorted(case, key=lambda case: case.published_seconds)
        assert case == sorted(case, key=lambda case: case.estimated_seconds)


def test_planning_needs_no_torch():
    script = "import sys; sys.modules['torch'] = None; from reelq.cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "plan"], capture_output=True, text=True)
    assert done.stdout.endswith("\nreelq serve nvidia/Cosmos3-Nano --replicas 8\n"), done.stderr


@pytest.mark.parametrize(
    ("flags", "measured"),
    [("--size 720p --control edge", 214.5), ("--size 480p --speedup fast", 22.4)],
)
def test_controls_and_approximations_are_priced_near_their_measured_times(flags, measured):
    answer = json.loads(plan("--gpus", "1", "--json", *flags.split()).stdout)
    assert answer["layouts"][0]["latency_seconds"]["value"] == pytest.approx(measured, rel=0.1)


def test_a_bill_counts_every_chunk_and_the_last_round_of_clips():
    def bill(*flags):
        common = ["--size", "480p", "--control", "depth", "--node-price", "24", "--json"]
        return json.loads(plan(*common, *flags).stdout)["bill"]

    one_round, two_rounds = bill("--clips", "8"), bill("--clips", "9")
    assert (
        two_rounds["cost"] == pytest.approx(2 * one_round["cost"]) == 48 * one_round["node_hours"]
    )
    two_chunks = bill("--clips", "8", "--num-frames", "185")
    assert two_chunks["gpu_hours"] == pytest.approx(two_rounds["gpu_hours"], rel=0.01)


def test_a_causal_model_is_planned_near_its_measured_time_with_a_replica_for_each_gpu():
    card = card_named("nano-sim-transfer", guardrails=False)
    for frames, measured in (121, 5.42), (601, 28.9):
        recipe = resolve(parse_fields(example_fields(card, frames)), card)
        best = Planner(card, recipe, GPUS["h100"], gpus=2).rank()[0]
        assert (best.replicas, best.layout) == (2, "single")
        assert best.latency_seconds.value == pytest.approx(measured, rel=0.1)
