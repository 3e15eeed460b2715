"""Previews of a job's inputs and controls. Each is made when it is first asked for, and stored.

A preview's key starts with the key of its file, so whatever deletes that file deletes it too.
"""

import asyncio
import hashlib
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from fastapi import APIRouter, Request

from ..jobs.db.tables import JobRecord
from ..jobs.errors import Conflict, NotFound
from ..jobs.queue import views
from ..jobs.service import JobService
from ..jobs.storage import uploads
from ..media.previews import write_preview
from ..spec.job import VIDEO, camera_artifact
from ..spec.jsontext import brief
from ..spec.recipe import Input, Recipe
from ..spec.upload import PreviewLink
from .capacity import in_tenant_thread
from .dependencies import Caller, Service
from .errors import documented
from .uploads import in_decoder_thread

router = APIRouter(prefix="/jobs", tags=["Jobs"])

_LOCKS = WeakValueDictionary[str, asyncio.Lock]()
"""The lock of each preview that is being asked for, by its key."""


@dataclass(frozen=True)
class _Preview:
    """All that decides a preview. Jobs that read a file alike share one."""

    file_key: str
    source: Input
    size: tuple[int, int]
    fps: float

    @property
    def is_image(self) -> bool:
        return self.source.frames == 1

    @property
    def key(self) -> str:
        digest = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        return f"{self.file_key}.preview-{digest}.{'png' if self.is_image else 'mp4'}"


@router.get("/{job_id}/previews/{name}", responses=documented(NotFound, Conflict))
async def get_preview(
    job_id: str, name: str, http: Request, caller: Caller, service: Service
) -> PreviewLink:
    """Get a link to an input as the model got it, frame for frame with the clip, for a browser.

    `name` is `input`, `keep_mask`, a control such as `control_depth`, or a view's file such as
    `views.0.control`. `video` and `video_CAMERA` give the clip itself, which is of use if that is
    lossless. The first call makes the preview, and may be slow.
    """
    preview = await in_tenant_thread(http, _find, service, job_id, caller.scope, name)
    async with _LOCKS.setdefault(preview.key, asyncio.Lock()):
        if not await in_tenant_thread(http, service.store.exists, preview.key):
            await in_decoder_thread(http, partial(_make, service, preview))
    link = await in_tenant_thread(http, service.links.sign, preview.key, str(http.base_url))
    return PreviewLink(url=link.url, is_image=preview.is_image)


def _find(service: JobService, job_id: str, tenant: str | None, name: str) -> _Preview:
    job = views.find(service.db, job_id, tenant)
    if job.recipe is None:
        raise Conflict(f"Job {job_id} has not started, so it has read no input")
    recipe = Recipe.model_validate(service.texts.unpack(job.recipe, None))
    size = _size_of_clip(job, name) or (recipe.width, recipe.height)
    is_derived = any(control.name == name and control.preset for control in recipe.controls)
    if name.startswith(VIDEO) or is_derived:
        file_key = service.find_artifact(job_id, tenant, name)["key"]
        source = Input(name, size, "crop", recipe.num_frames, "first")
    else:
        source = _source_of(recipe, name)
        file_key, _ = uploads.locate(service.db, source.upload)
    return _Preview(file_key, source, size, recipe.fps)


def _size_of_clip(job: JobRecord, name: str) -> tuple[int, int] | None:
    """Return the size of the job's clip of that name, or of a camera's, if it has made one."""
    output = job.output or {}
    clips = {camera_artifact(camera): clip for camera, clip in output.get("views", {}).items()}
    clip = output if name == VIDEO else clips.get(name)
    return (clip["width"], clip["height"]) if clip else None


def _source_of(recipe: Recipe, name: str) -> Input:
    """Return how an uploaded input is read, with the frames of all chunks together."""
    sources = recipe.inputs
    if recipe.input and recipe.controls:
        # A transfer's scene is shown whole, even if the model got only its edges or its start.
        sources["input"] = sources[recipe.controls[0].name]._replace(
            upload=recipe.input,
            fit="crop",
            fps=None if recipe.match_input else recipe.input_fps,
            conversion=None,
            depth_range=None,
        )
    if name not in sources:
        raise NotFound(f"The job has read no input {brief(name)}")
    source = sources[name]
    if source.upload.startswith("image_"):
        return source._replace(frames=1)
    return source._replace(frames=recipe.num_frames) if source.follows_clip else source


def _make(service: JobService, preview: _Preview) -> None:
    with tempfile.TemporaryFile() as file, tempfile.TemporaryDirectory() as folder:
        if not service.store.get(preview.file_key, file):
            raise NotFound("The file is no longer in the storage")
        file.flush()
        path = Path(folder, "preview")
        write_preview(path, file, preview.source, preview.size, preview.fps)
        with path.open("rb") as made:
            service.store.put(preview.key, made, "image/png" if preview.is_image else "video/mp4")
