"""Fetches and decodes a job's inputs in a thread, one chunk ahead of the GPUs."""

import secrets
import threading
from collections import defaultdict, deque
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext, suppress
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...jobs.db.database import Database
from ...jobs.settings import Settings
from ...jobs.storage import observations
from ...jobs.storage.store import Store
from ...media.gate import EarlyDecoder
from ...media.inputs import READ_SECONDS
from ...media.mp4 import Mp4Writer
from ...spec.recipe import ControlRecipe, Recipe
from ..faults import Overdue
from ..revocable import Revocable
from ..running_job import PreparedClip, RunningJob
from . import limits
from .uploads import Frames, UploadReader

Inputs = dict[str, NDArray[Any]]

_POLL_SECONDS = 0.05
CLOSE_SECONDS = 5
"""How long `close` waits for the thread, which may hang in a read."""


class Reader:
    """The thread that reads one job's inputs. It starts at once, even before the job's claim.

    It must be closed.
    """

    def __init__(
        self,
        settings: Settings,
        db: Database,
        store: Store,
        scratch: Path,
        job_id: str,
        recipe: Recipe,
    ) -> None:
        self.recipe, self.has_failed = recipe, False
        self._settings, self._store, self._scratch = settings, store, scratch
        self._work = Revocable(job_id)
        self._warnings: list[tuple[str, str]] = []
        self._parts_taken = 0
        self._uploads = UploadReader(
            settings, db, store, self._work, lambda *warning: self._warnings.append(warning)
        )
        self.references = [deque[NDArray[Any]]() for _ in range(recipe.cameras)]
        """Thumbnails of each of `recipe.references`, until that camera's frames catch up."""
        self._files: dict[str, PreparedClip] = {}
        self.chunks = SimpleQueue[Inputs | Exception]()
        """The next chunk's inputs once they are read, or the error that reading them met."""
        self._taken = threading.Semaphore(0)
        self._thread = threading.Thread(target=self._run, name=f"read {job_id}", daemon=True)
        self._thread.start()

    def next_chunk(self, job: RunningJob) -> Inputs:
        """Wait for the next chunk's inputs, or their next part. Raises any error in reading."""
        found = None
        has_inputs = self.recipe.input or self.recipe.transfer
        with job.timing("input") if has_inputs else nullcontext():
            while found is None:
                job.raise_if_revoked()
                if cause := self._work.overdue():
                    raise Overdue(cause)
                with suppress(Empty):
                    found = self.chunks.get(timeout=_POLL_SECONDS)
        if isinstance(found, Exception):
            raise found
        self._parts_taken += 1
        if self._parts_taken % self.recipe.input_parts == 0:
            job.warn(*self._worded_warnings())
        job.prepared_files |= self._files
        self._taken.release()
        return found

    def close(self) -> None:
        self._work.revoked.set()
        self._taken.release()
        self._thread.join(CLOSE_SECONDS)

    def _worded_warnings(self) -> list[str]:
        """Return the inputs' warnings so far. Cameras that have the same one share a sentence."""
        if not self.recipe.views:
            return [f"{name} {text}" for name, text in self._warnings]
        names = defaultdict(list)
        for name, text in self._warnings:
            names[text].append(name)
        return [
            f"Each of {', '.join(own)} {text}" if len(own) > 1 else f"{own[0]} {text}"
            for text, own in names.items()
        ]

    def _run(self) -> None:
        try:
            with closing(self._inputs()) as chunks:
                for inputs in chunks:
                    self.chunks.put(inputs)
                    self._taken.acquire()
                    self._work.raise_if_revoked()
        except Exception as error:
            self.has_failed = True
            self.chunks.put(error)

    def _inputs(self) -> Generator[Inputs, None, None]:
        """Yield the inputs of each chunk by name, in the recipe's `input_parts`."""
        recipe = self.recipe
        if recipe.observation:
            yield self._observation(recipe.observation)
            return
        if recipe.input_parts > 1:
            for name in recipe.inputs:
                yield {name: self._whole(name)}
            return
        with ExitStack() as stack:
            readers = {
                name: stack.enter_context(closing(self._chunks_of(name))) for name in recipe.inputs
            }
            for _ in range(recipe.num_chunks):
                inputs = {}
                for name, reader in readers.items():
                    frames = next(reader, None)
                    if frames is not None:
                        inputs[name] = frames
                yield inputs

    def _whole(self, name: str) -> NDArray[Any]:
        with closing(self._chunks_of(name)) as chunks:
            return next(chunks)

    def _observation(self, name: str) -> Inputs:
        def get() -> Inputs:
            seconds = limits.transfer_seconds(self._settings, self._store, 0)
            with self._work.deadline("input", seconds):
                picture, state = observations.get(self._store, name)
            return {"input": picture, "state": state}

        return self._work.retrying(get, limits.STORE_OUTAGE_SECONDS)

    def _chunks_of(self, name: str) -> Frames:
        """Yield one input's `[frames, height, width, 3]` for each chunk that gets any."""
        recipe = self.recipe
        source = recipe.inputs[name]
        total = recipe.num_frames if source.follows_clip else source.frames
        chunk_count = recipe.num_chunks if source.follows_clip else 1
        seconds = READ_SECONDS + limits.base_timeout(self._settings)
        stream = self._uploads.frames(name, source, total)
        if name in recipe.references:
            stream = self._noting_thumbnails(stream, recipe.references.index(name))
        for control in recipe.controls:
            if control.name == name and control.preset:
                stream = self._derived(control, stream)
        frames: list[NDArray[Any]] = []
        with closing(stream):
            for chunk in map(recipe.chunk, range(chunk_count)):
                wanted = chunk.length if source.follows_clip else source.frames
                frames = frames[len(frames) - chunk.overlap :]
                # The last chunk reads to the end, which completes the stream's work and frees it.
                count = wanted - len(frames) if chunk.start + wanted < total else None
                with self._work.deadline("input", seconds):
                    frames += islice(stream, count)
                # Only a job with actions is padded here. The engine mirrors a short control itself.
                if recipe.actions:
                    frames += frames[-1:] * (source.frames - len(frames))
                yield np.stack(frames)

    def _noting_thumbnails(self, frames: Frames, camera: int) -> Frames:
        from ...media.fidelity import thumbnail  # OpenCV is large, and only transfers need it.

        with closing(frames):
            for frame in frames:
                self.references[camera].append(thumbnail(frame))
                yield frame

    def _derived(
        self,
        control: ControlRecipe,
        scene: Frames,
    ) -> Frames:
        """Yield the control's frames, and write them to a lossless file for its artifact."""
        from ...media.controls import derive_all  # OpenCV is large, and only these jobs need it.

        frames = derive_all(control.hint, self.recipe.preset_of(control), scene)
        path = self._scratch / f"{secrets.token_hex(8)}.{control.name}.part"
        width, height, fps = self.recipe.width, self.recipe.height, self.recipe.fps
        decoded = EarlyDecoder(width, height)
        with (
            closing(scene),
            closing(frames),
            Mp4Writer(path, width, height, fps, lossless=True, on_packet=decoded.add) as writer,
        ):
            for derived in frames:
                yield derived  # The GPU need not wait while the encoder starts.
                writer.write(derived[None])
        decoded.flush()
        self._files[control.name] = PreparedClip(path.open("rb"), decoded)
        path.unlink()
