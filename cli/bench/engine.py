"""The subcommands of `reelq bench` that run the engine in this process."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ...spec.errors import CannotServe
from ...spec.memory import gib
from ...spec.options import EngineOptions
from ...spec.plan import GroupPlan
from ...spec.presets import RANDOM_MODELS
from ..flags.engine import with_engine_flags
from ..flags.request import text_or_file
from ..output import AsJson, note, print_table, reporting, writable
from .files import Output, Sizes, deliver

if TYPE_CHECKING:
    from ...bench.results import EngineRun, OutputError, SpeedupFields
    from ...bench.transfer import CamerasRun

# These use words that the `demo` model knows, too.
_PROMPTS = (
    "A red ball moves left",
    "A blue square moves up on sand",
    "A yellow ball moves down on grass",
)
_COMPARED = (
    "fp8",
    "cache",
    "fp8_attention",
    "guidance_cache",
    "sparse",
    "fast",
    "fast,guidance_cache",
)

_StageKey = Literal["text_seconds", "step_seconds", "decode_seconds", "total_seconds"]
_STAGES: dict[str, _StageKey] = {
    "text, s": "text_seconds",
    "step, s": "step_seconds",
    "decode, s": "decode_seconds",
    "total, s": "total_seconds",
}

NumFrames = Annotated[int | None, typer.Option(help="Frames in a clip. Default: the model's.")]
Steps = Annotated[int | None, typer.Option(help="Denoising steps. Default: the model's.")]


@with_engine_flags
def bench_engine(
    engine: EngineOptions,
    sizes: Sizes = None,
    num_frames: NumFrames = None,
    num_inference_steps: Steps = None,
    speedup: Annotated[
        str,
        typer.Option(help="For reelq's engine, such as fast or sparse,fp8. diffusers stays exact."),
    ] = "none",
    prompt_file: Annotated[
        Path | None, typer.Option(help="Read the prompt from this file. Default: a short one.")
    ] = None,
    negative_prompt_file: Annotated[
        Path | None, typer.Option(help="Read the negative prompt from this file. Default: none.")
    ] = None,
    seconds: Annotated[
        float,
        typer.Option(min=0, help="Time denoising for this many seconds, and extrapolate the rest."),
    ] = 5,
    reference: Annotated[bool, typer.Option(help="Run diffusers too.")] = True,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Time reelq's engine and diffusers on the same weights, and compare their outputs."""
    with reporting(as_json):
        plan = _one_rank(engine, output)
        from ...bench.engine import compare
        from ...bench.timing import recipes

        prompt = text_or_file("prompt", None, prompt_file)
        fields: dict[str, Any] = {
            "negative_prompt": text_or_file("negative-prompt", None, negative_prompt_file) or "",
            "num_frames": num_frames,
            "num_inference_steps": num_inference_steps,
            "speedup": speedup,
        }
        if prompt is not None:
            fields["prompt"] = prompt
        cases = recipes(plan.card, sizes or [None], fields)
        results = compare(plan, cases, seconds, reference, note)
        if not deliver(results, output, as_json):
            for run in results["runs"]:
                _print_comparison(run)


@with_engine_flags
def bench_ranks(
    engine: EngineOptions,
    sizes: Sizes = None,
    num_frames: NumFrames = None,
    gpus: Annotated[
        list[int] | None,
        typer.Option(min=1, max=64, help="GPUs in a layout. May be repeated. Default: 2, 4 and 8."),
    ] = None,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """On one GPU, time that GPU's share of each multi-GPU layout, and count the bytes it sends."""
    with reporting(as_json):
        plan = _one_rank(engine, output)
        from ...bench.ranks import measure
        from ...bench.timing import recipes

        cases = recipes(plan.card, sizes or [None], {"num_frames": num_frames})
        results = measure(plan, cases, gpus or [2, 4, 8], note)
        if not deliver(results, output, as_json):
            rows = [
                (
                    run["label"],
                    run["size"],
                    f"{run['step_seconds']:.3f}",
                    f"{run['over_perfect_split']:+.1%}",
                    gib(run["step_bytes"]),
                    f"{run['decode_seconds']:.2f}",
                )
                for run in results["runs"]
            ]
            names = "LAYOUT", "SIZE", "STEP S", "OVER A PERFECT SPLIT", "SENT A STEP", "DECODE S"
            print_table([names, *rows])


@with_engine_flags
def bench_quality(
    engine: EngineOptions,
    prompts: Annotated[
        list[str] | None,
        typer.Option(
            "--prompt", help="A prompt to render. May be repeated. Default: three simple ones."
        ),
    ] = None,
    size: Annotated[str | None, typer.Option(help="The frame size. Default: the model's.")] = None,
    num_frames: NumFrames = None,
    num_inference_steps: Steps = None,
    guidance_scale: Annotated[
        float | None, typer.Option(help="The strength of guidance. Default: the model's.")
    ] = None,
    speedups: Annotated[
        list[str] | None,
        typer.Option(
            "--speedup",
            help="What to compare with the exact clip, such as fast,sparse. May be repeated. "
            "Default: each approximation, fast, and fast,guidance_cache.",
        ),
    ] = None,
    attention_tolerance: Annotated[
        float | None, typer.Option(help="What sparse attention may lose. Default: 0.05.")
    ] = None,
    picture: Annotated[
        Path, typer.Option(help="Write the frames side by side to this PNG file.")
    ] = Path("quality.png"),
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Render prompts exactly and with each approximation, and compare quality and time."""
    with reporting(as_json):
        plan = _one_rank(engine, output)
        from ...bench.quality import compare
        from ...bench.timing import recipes

        fields = {"num_frames": num_frames, "num_inference_steps": num_inference_steps}
        sparse = {"speedup": "sparse", "attention_tolerance": attention_tolerance}
        guidance = {"guidance_scale": guidance_scale}
        asked = [fields | guidance | sparse | {"prompt": prompt} for prompt in prompts or _PROMPTS]
        compared = {
            name: recipes(plan.card, [size], fields | {"speedup": name})[0].speedup
            for name in speedups or _COMPARED
        }
        cases = [recipes(plan.card, [size], request)[0] for request in asked]
        results = compare(plan, cases, compared, writable(picture), note)
        if not deliver(results, output, as_json):
            rows = [
                (
                    run["prompt"][:40],
                    run["speedup"],
                    f"{run['computed_steps']} of {run['num_inference_steps']}",
                    f"{run['seconds']:.2f}",
                    None if run["psnr"] is None else f"{run['psnr']:.1f}",
                    f"{run['ssim']:.4f}",
                    f"{run['flicker']:.2f}",
                    describe_checks(run),
                )
                for run in results["runs"]
            ]
            names = "PROMPT", "SPEEDUP", "STEPS", "SECONDS", "PSNR", "SSIM", "FLICKER", "CHECKS"
            print_table([names, *rows])
            note(f"The frames are in {picture}")


@with_engine_flags
def bench_actions(
    engine: EngineOptions,
    size: Annotated[str, typer.Option(help="The tier: 256p, 480p, 704p or 720p.")] = "480p",
    action_chunk_size: Annotated[int, typer.Option(help="The actions in the chunk.")] = 16,
    num_inference_steps: Annotated[int, typer.Option(help="The denoising steps.")] = 30,
    repeats: Annotated[int, typer.Option(min=1, help="Take the median of this many runs.")] = 3,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Time one chunk of each action mode beside diffusers, on the same weights."""
    with reporting(as_json):
        plan = _one_rank(engine, output)
        from ...bench.actions import compare

        fields = {
            "action_chunk_size": action_chunk_size,
            "num_inference_steps": num_inference_steps,
        }
        results = compare(plan, size, fields, repeats, note)
        if not deliver(results, output, as_json):
            rows = [
                (
                    run["mode"],
                    f"{run['seconds']:.2f}",
                    f"{run['diffusers_seconds']:.2f}",
                    f"{run['diffusers_seconds'] / run['seconds']:.2f}x",
                    f"{run['latents_error']:.2g}",
                )
                for run in results["runs"]
            ]
            print_table([("MODE", "REELQ, S", "DIFFUSERS, S", "SPEED", "LATENTS DIFFER BY"), *rows])


@with_engine_flags
def bench_weights(
    engine: EngineOptions,
    size: Annotated[str | None, typer.Option(help="The frame size. Default: the model's.")] = None,
    num_frames: NumFrames = None,
    num_inference_steps: Steps = None,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Time a random model with LoRA adapters, and as an FP8 checkpoint."""
    with reporting(as_json):
        if engine.model not in RANDOM_MODELS:
            raise CannotServe(f"This benchmark takes one of {', '.join(RANDOM_MODELS)}")
        plan = _one_rank(engine, output)
        from ...bench.weights import measure

        fields = {"num_frames": num_frames, "num_inference_steps": num_inference_steps}
        results = measure(plan, size, fields, note)
        if not deliver(results, output, as_json):
            rows = [
                (
                    run["variant"],
                    f"{run['begin_seconds']:.3f}",
                    f"{run['first_step_seconds']:.3f}",
                    f"{run['outer_step_seconds']:.3f}",
                    f"{run['inner_step_seconds']:.3f}",
                    f"{run['total_seconds']:.3f}",
                )
                for run in results["runs"]
            ]
            names = "", "BEGIN, S", "FIRST STEP, S", "OUTER STEP, S", "INNER STEP, S", "TOTAL, S"
            print_table([names, *rows])
            print(f"The FP8 checkpoint peaks at {gib(results['fp8_checkpoint_peak_memory_bytes'])}")


@with_engine_flags
def bench_transfer(
    engine: EngineOptions,
    size: Annotated[
        list[str] | None,
        typer.Option(help="A size; repeat it for more. diffusers runs the first. Default: 480p."),
    ] = None,
    num_frames: Annotated[
        int | None,
        typer.Option(help="The frames in the chunk. Default: 93, or a multi-camera model's own."),
    ] = None,
    cameras: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="For a multi-camera model, how many; repeat it for more. Default: 1 and 7."
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time steps for this long.")] = 5,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Time one chunk with an edge control beside diffusers, or a job with several cameras."""
    with reporting(as_json):
        plan = _one_rank(engine, output)
        from ...bench.transfer import compare, time_cameras

        if plan.card.architecture.rig:
            timed = time_cameras(
                plan, size or ["480p"], cameras or [1, 7], num_frames, seconds, note
            )
            if not deliver(timed, output, as_json):
                _print_cameras(timed["runs"])
            return
        if cameras:
            raise CannotServe(f"--cameras: {plan.card.name} makes one camera; leave it out")
        fields = {"num_video_frames_per_chunk": 93 if num_frames is None else num_frames}
        results = compare(plan, size or ["480p"], fields, seconds, note)
        if not deliver(results, output, as_json):
            rows = [
                (
                    f"{run['width']}x{run['height']}",
                    f"{run['begin_seconds']:.3f}",
                    f"{run['step_seconds']:.3f}",
                    f"{run['diffusers_step_seconds']:.3f}"
                    if "diffusers_step_seconds" in run
                    else "",
                    f"{run['decode_seconds']:.3f}",
                    f"{run['peak_memory_bytes'] / 2**30:.1f}",
                )
                for run in results["runs"]
            ]
            heads = "SIZE", "ENCODE, S", "STEP, S", "DIFFUSERS' STEP, S", "DECODE, S", "PEAK, GIB"
            print_table([heads, *rows])


def _print_cameras(runs: "list[CamerasRun]") -> None:
    rows = [
        (
            f"{run['width']}x{run['height']}",
            run["cameras"],
            f"{run['begin_seconds']:.2f}",
            f"{run['step_seconds']:.3f}",
            f"{run['decode_seconds']:.2f}",
            f"{run['total_seconds']:.1f}",
            f"{run['num_frames'] / run['total_seconds']:.2f}",
            f"{run['peak_memory_bytes'] / 2**30:.1f}",
        )
        for run in runs
    ]
    stages = "BEGIN, S", "STEP, S", "DECODE, S", "TOTAL, S"
    print_table([("SIZE", "CAMERAS", *stages, "FRAMES/S", "PEAK, GIB"), *rows])


def _one_rank(engine: EngineOptions, output: Path | None) -> GroupPlan:
    """Return the plan for a benchmark that runs the engine in this process, as a rank would."""
    from ...worker.placement import place
    from ...worker.ranks.processes import ALLOCATOR

    if engine.layout.gpus * engine.replicas > 1:
        raise CannotServe("This benchmark runs on one GPU; leave out --replicas and the degrees")
    if output is not None:
        writable(output)
    for name, value in ALLOCATOR.items():
        os.environ.setdefault(name, value)
    return place(engine).replicas[0]


def _print_comparison(run: "EngineRun") -> None:
    ours, theirs = run["ours"], run.get("diffusers")
    rows = [("", "reelq", "diffusers", "")]
    for stage, key in _STAGES.items():
        our_seconds = ours[key] or 0
        their_seconds = theirs[key] if theirs else None
        if their_seconds:
            ratio = their_seconds / our_seconds
            rows.append((stage, f"{our_seconds:.3f}", f"{their_seconds:.3f}", f"{ratio:.2f}x"))
        else:
            rows.append((stage, f"{our_seconds:.3f}", "-", ""))
    their_memory = gib(theirs["peak_memory_bytes"]) if theirs else "-"
    rows.append(("peak memory", gib(ours["peak_memory_bytes"]), their_memory, ""))
    if error := run.get("against_diffusers"):
        rows.append(("against diffusers", _describe_error(error), "", ""))
    if errors := run.get("against_float32"):
        our_error, their_error = (
            _describe_error(errors["ours"]),
            _describe_error(errors["diffusers"]),
        )
        rows.append(("against float32", our_error, their_error, ""))
    print(f"{run['size']}, {run['num_frames']} frames, {run['num_inference_steps']} steps")
    print_table(rows)
    sparse = run["sparse_attention"] or {}
    if dense := sparse.get("dense_step_seconds"):
        ratio = dense / ours["step_seconds"]
        print(f"The first, dense steps took {dense:.3f} s, {ratio:.2f}x the later ones.")
    if checks := describe_checks(run):
        print(f"All steps together: {checks}")
    print()


def describe_checks(reports: "SpeedupFields") -> str | None:
    """Say in one line what the approximations that check themselves did."""
    parts = []
    if sparse := reports.get("sparse_attention"):
        forced = sparse["forced_share"]
        ending = f"FORCED to {forced:.0%}" if forced else f"{sparse['fallbacks']} fallbacks"
        parts.append(f"{sparse['share']:.0%} of blocks, error {sparse['error']:.3f}, {ending}")
    if fp8 := reports.get("fp8_attention"):
        figures = f"error {fp8['error']:.3f}, {fp8['fallbacks']} fallbacks"
        used = f"{fp8['share']:.0%} of attention in FP8, {figures}"
        parts.append("attention not in FP8" if fp8["unused"] else used)
    if guidance := reports.get("guidance_cache"):
        ending = ", FORCED" if guidance["forced"] else ""
        parts.append(
            f"{guidance['saved_passes']} passes saved, drift {guidance['drift']:.3f}{ending}"
        )
    return "; ".join(parts) or None


def _describe_error(error: "OutputError") -> str:
    frames = "the same" if error["frames_psnr"] is None else f"{error['frames_psnr']:.1f} dB"
    return f"velocity {error['velocity']:.2g}, frames {frames}"
