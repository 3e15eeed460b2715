"""`reelq bench jobs` and `openpi` time whole jobs on a running server, and `resume` on its own."""

from typing import Annotated, Any

import typer

from ...spec.errors import InvalidRequest
from ...spec.jsontext import load_json
from ...spec.options import EngineOptions
from ..flags.engine import with_engine_flags
from ..output import ApiKey, AsJson, Url, note, print_table, reporting, writable
from .engine import NumFrames, Steps, describe_checks
from .files import Output, Sizes, deliver


def bench_jobs(
    sizes: Sizes = None,
    speedups: Annotated[
        list[str] | None,
        typer.Option(
            "--speedup",
            help="What to time, such as fast or sparse,fp8. May be repeated. Default: none.",
        ),
    ] = None,
    backlog: Annotated[
        int,
        typer.Option(
            min=0,
            max=1000,
            help="Also queue this many jobs at once, and measure the seconds that each adds.",
        ),
    ] = 0,
    request: Annotated[
        str,
        typer.Option(
            metavar="JSON",
            help='More fields for every job, such as {"num_frames": 17, "input": "start.png"}.',
            show_default=False,
        ),
    ] = "{}",
    url: Url = None,
    api_key: ApiKey = None,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Time whole jobs, by stage, on a server that has one replica and nothing else to do."""
    from ...bench.jobs import measure
    from ...client import Client

    with reporting(as_json), Client(url, api_key) as client:
        if output is not None:
            writable(output)
        fields = _fields_in(request)
        results = measure(client, sizes or [None], speedups or ["none"], backlog, fields, note)
        if deliver(results, output, as_json):
            return
    names = "SIZE", "SPEEDUP", "PROMPT TO FRAMES, S", "POST TO MP4, S", "STEPS RUN", "CHECKS"
    rows = [
        (
            run["size"],
            run["speedup"],
            f"{run['prompt_to_frames_seconds']:.2f}",
            f"{run['post_to_mp4_seconds']:.2f}",
            run["provenance"]["computed_steps"],
            describe_checks(run["provenance"]),
        )
        for run in results["runs"]
    ]
    print_table([names, *rows])
    if queued := results["backlog"]:
        shared = queued["shared_steps"]
        ending = f"{shared} steps shared" if shared else f"{queued['idle_share']:.2%} idle"
        print(f"Under a backlog: {queued['seconds_a_job']:.3f} s a job, {ending}")


def _fields_in(request: str) -> dict[str, Any]:
    try:
        fields = load_json(request)
    except InvalidRequest as error:
        raise InvalidRequest(f"--request takes a JSON object. {error}") from None
    if not isinstance(fields, dict) or fields.keys() & {"size", "speedup"}:
        raise InvalidRequest("--request takes a JSON object; size and speedup have their own flags")
    return fields


def bench_openpi(
    calls: Annotated[int, typer.Option(min=1, max=10_000, help="How many calls to time.")] = 30,
    url: Url = None,
    api_key: ApiKey = None,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Time OpenPI calls on an idle server, and what the service adds to their time on the GPU."""
    from ...bench.openpi import measure
    from ...client.client import DEFAULT_URL

    with reporting(as_json):
        if output is not None:
            writable(output)
        results = measure(url or DEFAULT_URL, api_key, calls, note)
        if not deliver(results, output, as_json):
            call = results["median"]
            times = call["seconds"], call["gpu_seconds"], call["added_seconds"]
            medians = [f"{1000 * seconds:.0f}" for seconds in times]
            print_table([("MEDIAN CALL, MS", "ON THE GPU, MS", "ADDED, MS"), medians])


@with_engine_flags
def bench_resume(
    engine: EngineOptions,
    size: Annotated[str | None, typer.Option(help="The frame size. Default: the model's.")] = None,
    num_frames: NumFrames = None,
    num_inference_steps: Steps = None,
    repeats: Annotated[
        int, typer.Option(min=1, max=100, help="How often to time the job each way.")
    ] = 1,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Time a job with and without saving its state, and resume one after SIGTERM."""
    from ...bench.resume import measure
    from ...jobs.settings import load_settings

    with reporting(as_json):
        if output is not None:
            writable(output)
        fields = dict(size=size, num_frames=num_frames, num_inference_steps=num_inference_steps)
        results = measure(engine, load_settings(), fields, repeats, note)
        if deliver(results, output, as_json):
            return
    step = results["resumed_at_step"]
    fate = f"resumed after step {step}" if step else "finished in the grace period or started again"
    print(
        f"Saving cost {results['cost_of_saving']:+.2%} in GPU time.\n"
        f"SIGTERM came after step {results['steps_done_at_sigterm']}, and the server had exited "
        f"{results['exit_seconds']:.1f} s later.\n"
        f"The job {fate}, and has {'the same' if results['same_bytes'] else 'OTHER'} bytes."
    )
