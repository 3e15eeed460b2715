"""`reelq plan` estimates how best to split a node's GPUs."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ...spec.causal import example_fields
from ...spec.errors import CannotServe, InvalidRequest
from ...spec.presets import DEFAULT_MODEL
from ...spec.request import parse_fields
from ...spec.resolve import resolve
from ...spec.upload import NOT_UPLOADED
from ...spec.views import MAX_VIEWS
from ..output import AsJson, note, print_json, print_table, reporting
from .engine import NumFrames, Steps
from .serve import NodePrice, finite

if TYPE_CHECKING:
    from ...bench.planning.planner import Bill, LayoutChoice, SourcedValue


def plan(
    model: Annotated[
        str, typer.Option(help="A Cosmos 3 model id, nano, super, edge, or a model's folder.")
    ] = DEFAULT_MODEL,
    gpu: Annotated[
        Literal["a100", "h100", "h200", "b200", "l40s", "rtx-pro-6000"],
        typer.Option(case_sensitive=False, help="The kind of GPU."),
    ] = "h100",
    gpus: Annotated[int, typer.Option(min=1, max=72, help="How many GPUs the node has.")] = 8,
    size: Annotated[str | None, typer.Option(help="The frame size. Default: the model's.")] = None,
    num_frames: NumFrames = None,
    num_inference_steps: Steps = None,
    controls: Annotated[
        list[str] | None,
        typer.Option("--control", help="Plan a transfer with this kind of control. It repeats."),
    ] = None,
    cameras: Annotated[
        int | None,
        typer.Option(min=1, max=MAX_VIEWS, help="For a multi-camera model, how many. Default: 7."),
    ] = None,
    speedup: Annotated[
        list[str] | None, typer.Option(help="Plan with these approximations, such as fast.")
    ] = None,
    clips: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Also price this many clips.")
    ] = None,
    max_latency: Annotated[
        float | None,
        typer.Option(min=0, callback=finite, help="The most seconds that a request may take."),
    ] = None,
    interactive_per_hour: Annotated[
        float | None,
        typer.Option(
            min=0.01,
            max=1e6,
            callback=finite,
            help="Simulate this many interactive jobs an hour beside a bulk backlog, and rank "
            "mixed and elastic nodes too. --max-latency then limits their p95.",
        ),
    ] = None,
    node_price: NodePrice = None,
    no_guardrails: Annotated[
        bool,
        typer.Option("--no-guardrails", help="Reserve no GPU memory for the guardrail models."),
    ] = False,
    benchmarks: Annotated[
        list[Path] | None,
        typer.Option(
            "--benchmark", help="Use the measurements in this file from `reelq bench serve`."
        ),
    ] = None,
    published: Annotated[
        bool,
        typer.Option("--published", help="Compare the estimates with published times instead."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Rank the ways to split a node's GPUs into replicas. Needs no GPU and no download."""
    from ...bench.planning.hardware import GPUS
    from ...bench.planning.mixes import rank_with_mixes
    from ...bench.planning.planner import Planner, card_named
    from ...bench.serving.record import read

    if published:
        return _show_published(as_json)
    with reporting(as_json):
        card = card_named(model, guardrails=not no_guardrails)
        clip: dict[str, Any] = {
            "size": size,
            "num_frames": num_frames,
            "num_inference_steps": num_inference_steps,
        }
        if cameras and not card.architecture.rig:
            raise InvalidRequest(f"--cameras: {card.name} makes one camera; leave it out")
        clip |= example_fields(card, num_frames or card.defaults.num_frames, cameras or 7)
        recipe = resolve(parse_fields(clip | _mode(controls or [], speedup or [])), card)
        if recipe.is_image:
            raise InvalidRequest("num_frames: 1 is an image; this plans for clips of 5 or more")
        limit = math.inf if max_latency is None else max_latency
        planner = Planner(card, recipe, GPUS[gpu], gpus, limit, node_price)
        records = {path: read(path) for path in benchmarks or ()}
        for path, record in records.items():
            if not planner.matching_runs(record):
                note(f"warning: {path} has no run of reelq with this model, GPU and clip")
        choices = planner.rank(list(records.values()))
    if interactive_per_hour:
        choices = rank_with_mixes(planner, choices, interactive_per_hour)
    best = choices[0]
    bill = planner.bill_for(clips, best) if clips else None
    if as_json:
        launch = best.launch if best.meets_latency else None
        answer = {"launch": launch, "layouts": [asdict(choice) for choice in choices]}
        print_json(answer | {"bill": asdict(bill)} if bill else answer)
    else:
        shape = f"{recipe.width}x{recipe.height}, {recipe.num_frames} frames"
        if recipe.views:
            shape += ", one camera" if recipe.cameras == 1 else f", {recipe.cameras} cameras"
        print(
            f"{card.name} on {gpus} x {GPUS[gpu].name}: {shape}, {recipe.num_inference_steps} steps"
        )
        _show(choices, bill, simulated=bool(interactive_per_hour))
    if interactive_per_hour and not best.interactive_p95_seconds:
        raise CannotServe(
            f"No layout keeps up with {interactive_per_hour:g} interactive jobs an hour. Plan a "
            "smaller clip or more GPUs"
        )
    if not best.meets_latency:
        quickest = best.interactive_p95_seconds or best.latency_seconds
        raise CannotServe(
            f"No layout answers within {limit:g} s; the quickest takes "
            f"{quickest.value:.1f} s. Allow that, or plan a smaller clip or more GPUs"
        )


def _mode(controls: list[str], speedups: list[str]) -> dict[str, Any]:
    """Return the request fields for these flags. Only the kind of a control decides its cost."""
    fields: dict[str, Any] = {"speedup": ",".join(speedups) or "none"}
    if controls:
        stand_in = {"input": f"video_{NOT_UPLOADED}"}
        fields["controls"] = {flag.partition("=")[0]: stand_in for flag in controls}
    return fields


def _show(choices: "list[LayoutChoice]", bill: "Bill | None", *, simulated: bool) -> None:
    def cell(figure: "SourcedValue | None", form: str) -> str | None:
        if figure is None:
            return None
        mark = "" if figure.source == "measured" else "~"
        return mark + format(figure.value, form)

    names = ["REPLICAS", "LAYOUT", "LATENCY, S"]
    if simulated:
        names.append("INTERACTIVE P95, S")
    names += ["VIDEO-S/NODE-HOUR", "COST/VIDEO-S", "GiB/GPU", ""]
    rows = []
    for choice in choices:
        row = [choice.replicas, choice.layout, cell(choice.latency_seconds, ".1f")]
        if simulated:
            row.append(cell(choice.interactive_p95_seconds, ".1f") or "piles up")
        row.append(cell(choice.video_seconds_per_node_hour, ",.0f"))
        row.append(cell(choice.cost_per_video_second, ".3g"))
        row.append(cell(choice.memory_gib, ".0f"))
        if not choice.meets_latency:
            row.append("too slow")
        else:
            row.append("best" if choice is choices[0] else "")
        rows.append(row)
    print()
    print_table([names, *rows])
    print("\nFigures with ~ are estimated, and the others measured.")
    if simulated:
        print("The p95 and the throughput come from a simulation with a bulk backlog.")
    if bill:
        price = "" if bill.cost is None else f", and cost about {bill.cost:,.2f}"
        print(
            f"In the first layout, {bill.clips:,} clips take about {bill.node_hours:,.2f} hours "
            f"({bill.gpu_hours:,.1f} GPU hours){price}."
        )
    if choices[0].meets_latency:
        print(f"\n{choices[0].launch}")


def _show_published(as_json: bool) -> None:
    from ...bench.planning.published import compare

    def with_difference(seconds: float, published: float) -> str:
        return f"{seconds:.1f} ({seconds / published - 1:+.0%})"

    if as_json:
        return print_json([asdict(case) for case in compare()])
    names = "SOURCE", "MODEL", "GPU", "SIZE", "LAYOUT", "PUBLISHED, S", "REELQ", "LIKE FOR LIKE"
    rows = [
        (
            case.source,
            case.model,
            case.gpu.upper(),
            case.size,
            case.layout,
            case.published_seconds,
            with_difference(case.estimated_seconds, case.published_seconds),
            with_difference(case.like_for_like_seconds, case.published_seconds),
        )
        for case in compare()
    ]
    print_table([names, *rows])
