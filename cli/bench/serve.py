"""`reelq bench serve` and `reelq bench report`."""

import math
import os
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ...spec.errors import InvalidRequest, ReelqError
from ...spec.layout import parse_layouts
from ...spec.options import EngineOptions
from ..flags.engine import with_engine_flags
from ..flags.request import text_or_file, with_request_flags
from ..output import ApiKey, AsJson, note, print_json, print_table, reporting, writable, writing
from .files import Output, deliver

if TYPE_CHECKING:
    from ...bench.serving.figures import Figures
    from ...bench.serving.run import Target


def finite(value: float | None) -> float | None:
    """Refuse NaN and infinity as the value of a flag."""
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter(f"{value} is not a number")
    return value


NodePrice = Annotated[
    float | None,
    typer.Option(min=0, callback=finite, help="What the node costs per hour, in any currency."),
]


@with_request_flags
@with_engine_flags
def bench_serve(
    fields: dict[str, Any],
    engine: EngineOptions,
    urls: Annotated[
        list[str] | None,
        typer.Option(
            "--url",
            help="A running reelq or vLLM-Omni server. Repeat it if each replica has a URL.",
        ),
    ] = None,
    layouts: Annotated[
        str | None,
        typer.Option(help="Start and measure these layouts in turn, such as 1x8,2x4,4xcfg2,8x1."),
    ] = None,
    concurrency: Annotated[
        list[str] | None,
        typer.Option(help="Simultaneous requests per replica. 1,2,4 makes three runs. Default: 1."),
    ] = None,
    requests: Annotated[
        int, typer.Option(min=1, max=10_000, help="How many requests to measure in each run.")
    ] = 24,
    prompt: Annotated[str | None, typer.Option(help="The prompt. Default: a built-in one.")] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from a file.")] = None,
    guardrails: Annotated[
        bool, typer.Option("--guardrails", help="Measure with the guardrails on.")
    ] = False,
    label: Annotated[
        str | None, typer.Option(help="The name that reports give to the server at --url.")
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            min=0.001, callback=finite, help="Seconds after which a request counts as failed."
        ),
    ] = 5400,
    node_price: NodePrice = None,
    api_key: ApiKey = None,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Measure request latency and node throughput, on --url or on servers started here.

    A request is 720p, 189 frames at 24 fps and 35 steps, unless its flags say otherwise.
    """
    from ...bench.serving.figures import derive
    from ...bench.serving.record import ServeRecord
    from ...bench.serving.request import Request
    from ...bench.serving.run import Benchmark

    with reporting(as_json):
        if not urls and not layouts and os.environ.get("REELQ_URL"):
            urls = [os.environ["REELQ_URL"]]
        prompt = text_or_file("prompt", prompt, prompt_file)
        if prompt is not None:
            fields["prompt"] = prompt
        if urls:
            targets = _running_targets(urls, layouts, engine, api_key, label)
        else:
            fields.pop("model", None)
            guardrails |= engine.require_guardrails
            targets = _started_targets(layouts, replace(engine, guardrails=guardrails))
        request = Request.of(fields | {"guardrails": guardrails})
        levels = _concurrency_levels(concurrency)
        if output is not None:
            writable(output)
        benchmark = Benchmark(request, requests, timeout, note)
        runs = []
        with closing(targets):
            for target in targets:
                for level in levels:
                    runs.append(benchmark.run(target, level))
                    record = ServeRecord(benchmark="serve", workload=request.workload, runs=runs)
                    # Save after every run, so that a layout that fails loses no earlier result.
                    deliver(record.model_dump(mode="json"), output, as_json=False)
    figures = derive(record, node_price)
    _show(figures, as_json)
    if not any(run.valid for run in figures):
        first = runs[0].attempts[0]
        raise ReelqError(f"No clip was valid. The first: {first.detail or first.verdict}")


def bench_report(
    files: Annotated[list[Path], typer.Argument(help="Files that `reelq bench serve` wrote.")],
    node_price: NodePrice = None,
    chart: Annotated[
        Path | None, typer.Option(help="Draw latency against throughput into this SVG file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the results in benchmark files, computed again from each request's record."""
    from ...bench.serving.figures import derive
    from ...bench.serving.record import read

    with reporting(as_json):
        figures = [run for file in files for run in derive(read(file), node_price)]
        if chart is not None:
            from ...bench.serving.chart import draw

            if chart.suffix.lower() != ".svg":
                raise InvalidRequest(f"--chart writes SVG; name it {chart.stem}.svg")
            with writing(chart):
                draw(figures, chart)
    _show(figures, as_json)


def _running_targets(
    urls: list[str],
    layouts: str | None,
    engine: EngineOptions,
    api_key: str | None,
    label: str | None,
) -> "Generator[Target, None, None]":
    """Yield the one target of `--url`. It is a generator to match `_started_targets`."""
    from ...bench.serving.run import Target

    plain = EngineOptions(engine.model, replicas=engine.replicas, guardrails=engine.guardrails)
    if layouts or engine != plain:
        raise InvalidRequest(
            "--layouts and the engine flags start servers here, and have no effect on one that "
            "runs. Leave them out, or leave out --url and REELQ_URL"
        )
    yield Target(urls, api_key, engine.replicas if engine.replicas > 1 else None, label)


def _started_targets(layouts: str | None, engine: EngineOptions) -> "Generator[Target, None, None]":
    """Start a server for each layout. Each one runs until the next is asked for."""
    from ...bench.serving.launch import launched
    from ...bench.serving.run import Target
    from ...worker.placement import place

    if layouts and (engine.replicas, engine.layout.label) != (1, "single"):
        raise InvalidRequest("--layouts names replicas and degrees itself; write 2xcfg2-ulysses2")
    splits = parse_layouts(layouts, "--layouts") if layouts else [(engine.replicas, engine.layout)]
    sweep = [replace(engine, replicas=replicas, layout=layout) for replicas, layout in splits]
    for options in sweep:
        place(options)  # Refuse a layout now, and not hours into the sweep.
    # A sweep ends with its first layout again, to show how much the results drift.
    reruns = sweep[:1] if layouts else []
    for index, options in enumerate(sweep + reruns):
        note(f"Starting {options.replicas} x {options.layout.label} of {options.model}")
        with launched(options) as url:
            yield Target([url], replicas=options.replicas, rerun=index == len(sweep))


def _concurrency_levels(concurrency: list[str] | None) -> list[int]:
    parts = [part.strip() for value in concurrency or ["1"] for part in value.split(",")]
    if not all(part.isdecimal() and len(part) <= 3 and int(part) for part in parts):
        raise InvalidRequest("--concurrency takes whole numbers from 1 to 999, such as 1,2,4")
    return list(dict.fromkeys(map(int, parts)))


def _show(figures: "list[Figures]", as_json: bool) -> None:
    if as_json:
        return print_json([asdict(run) for run in figures])
    names = "RUN", "SIZE", "VALID", "MEAN, S", "P50, S", "P95, S", "VIDEO-S/NODE-HOUR"
    rows = [tuple(_row(run)) for run in figures]
    print_table([(*names, "COST/VIDEO-S", "PEAK, GiB", ""), *rows])


def _row(run: "Figures") -> Iterator[str | None]:
    yield from (run.name, run.size, f"{run.valid}/{run.attempts}")
    for seconds in (run.mean_latency_seconds, run.p50_latency_seconds, run.p95_latency_seconds):
        yield None if seconds is None else f"{seconds:.2f}"
    yield f"{run.video_seconds_per_node_hour:,.1f}"
    yield None if run.cost_per_video_second is None else f"{run.cost_per_video_second:.3g}"
    yield None if run.peak_memory_mb is None else f"{run.peak_memory_mb / 1024:.1f}"
    remarks = [f"{count} {verdict}" for verdict, count in run.failures.items()]
    if run.drift is not None:
        remarks.insert(0, f"drift {run.drift:+.1%}")
    yield ", ".join(remarks)
