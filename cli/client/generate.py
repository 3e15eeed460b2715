"""`reelq generate` makes one clip, on a running server or on a temporary one."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ...client import Client
from ...client.admin import AdminClient
from ...client.client import DEFAULT_URL
from ...client.folders import frames_in
from ...client.inputs import is_link
from ...client.installation import needing_the_server
from ...client.manifest.action_files import with_action_files
from ...client.manifest.files import is_upload, with_stand_ins
from ...client.remake import Original
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.job import Job
from ...spec.options import EngineOptions
from ...spec.request import parse_request
from ...spec.resolve import check_without_card
from ...spec.upload import inputs_of, with_inputs
from ..flags.engine import with_engine_flags
from ..flags.request import text_or_file, with_request_flags
from ..output import (
    ApiKey,
    AsJson,
    file_name,
    note,
    print_json,
    reporting,
    warn_once,
    writable,
    writing,
)
from .jobs import save_beside


class _Target(NamedTuple):
    """A server's URL, and the request's fields as that server should get them."""

    url: str
    fields: dict[str, Any]


@with_request_flags
@with_engine_flags
def generate(
    fields: dict[str, Any],
    engine: EngineOptions,
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt, as text or as a JSON object.")
    ] = None,
    prompt_file: Annotated[Path | None, typer.Option(help="Read the prompt from a file.")] = None,
    origin: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="JOB_OR_RECORD",
            help="Make a clip again: name its job, its file in an export, or a file with its "
            "record. Other flags change the request.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The file to write. Default: the job's id, with .mp4 or .png."
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            envvar="REELQ_URL", help="The server's URL. Default: start a temporary server."
        ),
    ] = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Make one clip, on the server at --url or on a temporary one.

    Actions and derived controls are written beside the clip, as NAME.actions.json or
    NAME.control_edge.mp4. With several cameras, the clip shows them side by side, and each is
    written as NAME.video_CAMERA.mp4.

    A temporary server loads the model that --model names, and takes the same engine flags as
    `reelq serve`, such as --dtype.
    """
    warn = warn_once()
    with reporting(as_json):
        # Check all that can be checked now, before minutes are spent on loading a model.
        original = None if origin is None else _find_original(origin, url, api_key)
        unchanged = not (prompt or prompt_file or fields.keys() - {"model", "pool", "priority"})
        if original:
            if not url and _is_job(str(origin)):
                url = DEFAULT_URL
            fields = {"model": original.provenance.model} | original.request() | fields
            engine = dataclasses.replace(engine, model=fields["model"])
        text = fields.pop("prompt", None)
        if text is None and "views" in fields:
            text = ""
        if prompt or prompt_file or text is None:
            text = _prompt(prompt, prompt_file)
        fields = with_action_files(fields)
        files = _files_to_upload(fields)
        check_without_card(parse_request({"prompt": text, **with_stand_ins(fields)}))
        _check_output(output, fields.get("num_frames") == 1)

        if url:
            server = _running_server(url, engine, fields)
        else:
            server = _temporary_server(engine, fields)
            api_key = ""
        with server as target, AdminClient(target.url, api_key) as client:
            uploads = {name: client.upload(file) for name, file in files.items()}
            request = with_inputs(target.fields, uploads)
            if original:
                request = original.with_inputs(client, request)
            job = _follow(client, client.submit(text, **request), warn)
            path = output or file_name(job)
            with writing(path):
                client.download(job, path)
            paths = {"path": path} | save_beside(client, job, path)

    for warning in _warnings(job):
        warn(warning)
    if original and job.output and job.output.sha256 == original.sha256:
        note("The clip is the same as the original, byte for byte.")
    elif original and unchanged:
        causes = original.differences(job) or ["it may have run on another kind of processor"]
        warn(f"the clip differs from the original: {'; '.join(causes)}")
    if as_json:
        return print_json(job.model_dump() | paths)
    print(*paths.values(), sep="\n")


def _find_original(origin: str, url: str | None, api_key: str | None) -> Original:
    if not _is_job(origin):
        return Original.of_file(Path(origin))
    with Client(url, api_key) as client:
        return Original.of_job(client.get(origin))


def _is_job(origin: str) -> bool:
    return bool(re.fullmatch(r"job_\w+", origin))


def _prompt(text: str | None, file: Path | None) -> str:
    if text and re.fullmatch(r"\S+\.(json|txt)", text):
        raise InvalidRequest(f"That prompt is a file's name; read it with --prompt-file {text}")
    prompt = text_or_file("prompt", text, file)
    if prompt is None:
        raise InvalidRequest('Describe the clip, as in: reelq generate "a robot stacks boxes"')
    return prompt


def _files_to_upload(fields: dict[str, Any]) -> dict[str, str]:
    """Return the paths and URLs among the request's inputs, by the name of each input."""
    files = {name: given for name, given in inputs_of(fields).items() if not is_upload(given)}
    for name, given in files.items():
        flag = {"input": "--input", "keep_mask": "--keep-mask"}.get(name, "--control")
        if name.startswith("views."):
            flag = "--view"
        if not (os.access(given, os.R_OK) or is_link(given)):
            raise InvalidRequest(f"{flag}: {given} is neither a readable file nor an upload's id")
        if os.path.isdir(given):  # noqa: PTH112 (never raises)
            try:
                frames_in(Path(given))
            except InvalidRequest as error:
                raise InvalidRequest(f"{flag}: {given}: {error}") from None
    return files


def _check_output(output: Path | None, is_image: bool) -> None:
    writable(output or Path("clip"))
    suffix = output.suffix.lower() if output else ""
    if is_image and suffix in (".mp4", ".jpg", ".jpeg"):
        raise InvalidRequest(f"--num-frames 1 makes a PNG image, so {output} should end in .png")
    if not is_image and suffix in (".png", ".jpg", ".jpeg"):
        raise InvalidRequest(f"{output} would hold a video; for a PNG image, add --num-frames 1")


@contextlib.contextmanager
def _running_server(url: str, engine: EngineOptions, fields: dict[str, Any]) -> Iterator[_Target]:
    if engine != EngineOptions(model=engine.model, guardrails=engine.guardrails):
        raise InvalidRequest(
            "Engine flags have no effect on a running server. Leave them out, or leave out --url "
            "and REELQ_URL to start a temporary server"
        )
    if not engine.guardrails:
        fields = fields | {"guardrails": False}
    yield _Target(url, fields)


@contextlib.contextmanager
def _temporary_server(engine: EngineOptions, fields: dict[str, Any]) -> Iterator[_Target]:
    with needing_the_server(", or name a running server with --url or REELQ_URL"):
        from ...deployment import temporary

    upsampling = bool(fields.get("upsample_prompt"))
    if upsampling and not os.environ.get("REELQ_LLM_URL"):
        raise InvalidRequest("--upsample-prompt needs a language model; set REELQ_LLM_URL")
    note(f"Starting a temporary server with {engine.model}")
    with temporary(engine, upsampling=upsampling) as url:
        yield _Target(url, {name: value for name, value in fields.items() if name != "model"})


def _follow(client: Client, job: Job, warn: Callable[[str], None]) -> Job:
    """Wait for the job to end. Ctrl-C cancels it, since nobody would fetch its clip."""
    try:
        with _progress_bar() as show:

            def on_update(job: Job) -> None:
                show(job)
                for warning in job.warnings:  # One may say why the job does not start.
                    warn(warning)

            return client.wait(job, on_update=on_update)
    except KeyboardInterrupt:
        with contextlib.suppress(ReelqError):
            note(f"Job {job.id} is {client.cancel(job).status}")
        raise


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[Job], None]]:
    """Yield a function that shows a job: as a bar on a terminal, or as a line for each change."""
    if not sys.stderr.isatty():
        seen = set()

        def log(job: Job) -> None:
            stage = _stage(job)
            if stage not in seen:
                seen.add(stage)
                note(f"{job.id}: {stage}")

        yield log
        return
    text = TextColumn("{task.description}", markup=False)
    with Progress(BarColumn(), TimeElapsedColumn(), text, console=Console(stderr=True)) as bar:
        task = bar.add_task("queued", total=None)

        def draw(job: Job) -> None:
            left = f", about {job.eta_seconds:.0f} s to go" if job.eta_seconds else ""
            # One more unit stands for decoding, so that a full bar means a finished clip.
            done = job.progress.step
            if job.status == "succeeded":
                done += 1
            total = job.progress.steps + 1 if job.started_at and job.progress.steps else None
            bar.update(task, description=_stage(job) + left, completed=done, total=total)

        yield draw


def _stage(job: Job) -> str:
    if job.status == "queued":
        return f"queued at position {job.queue_position}" if job.queue_position else "upsampling"
    if job.status != "running":
        return job.status
    if job.progress.step == job.progress.steps:
        return "decoding"
    return f"step {job.progress.step} of {job.progress.steps or '?'}"


def _warnings(job: Job) -> list[str]:
    flags = {f"the clip of {camera}": clip.flag for camera, clip in job.views.items()}
    if job.output and not job.views:
        flags["the clip"] = job.output.flag
    flagged = [f"{name} is {flag}; try another --seed" for name, flag in flags.items() if flag]
    return job.warnings + flagged
