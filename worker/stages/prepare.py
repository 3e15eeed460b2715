"""The first stage: resolve a job's recipe, and fetch and decode its inputs. It needs no GPU."""

import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from ...jobs.db.database import Database
from ...jobs.db.texts import Texts
from ...jobs.queue import transitions
from ...jobs.queue.recipes import recipe_of
from ...jobs.settings import Settings
from ...jobs.storage import observations, uploads
from ...jobs.storage.store import Store
from ...media.inputs import READ_SECONDS, stream_frames
from ...media.mp4 import Mp4Writer
from ...spec.admission import fits, raised_above, size_of_job
from ...spec.recipe import ControlRecipe, Input, Recipe
from ..attempt import Attempt, Lease
from ..faults import NeedsLargerReplica
from . import limits

Inputs = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe
    inputs: Generator[Inputs, None, None]
    """Each chunk's inputs by name, read when they are asked for. Close it to release the files."""


class Preparer:
    def __init__(self, settings: Settings, db: Database, store: Store, scratch: Path) -> None:
        self._settings, self._db, self._store, self._texts = settings, db, store, Texts(db)
        self._scratch = scratch

    def prepare(self, attempt: Attempt) -> Prepared:
        lease, claim = attempt.lease, attempt.lease.claim
        recipe = lease.retrying(partial(recipe_of, self._db, self._texts, claim))
        attempt.warn(*(lease.job.intake_warnings or ()), *recipe.warnings)
        # A job that was accepted before its pool had a model is measured only now.
        size = size_of_job(claim.card.architecture, recipe)
        if claim.size_limit and not fits(size, claim.size_limit):
            raise NeedsLargerReplica("It needs a larger replica than this one")
        return Prepared(recipe, self._inputs(attempt, recipe))

    def reserve_for_larger(self, lease: Lease, recipe: Recipe) -> bool:
        """Keep replicas of this size from a job that ran out of memory, if there is a larger."""
        if limit := lease.claim.size_limit:
            need = raised_above(size_of_job(lease.claim.card.architecture, recipe), limit)
            columns = {"need_tokens": need.tokens, "need_pixels": need.pixels}
            lease.retrying(partial(transitions.record, self._db, lease.ticket, **columns))
        return limit is not None

    def _inputs(self, attempt: Attempt, recipe: Recipe) -> Generator[Inputs, None, None]:
        if recipe.observation:
            yield self._observation(attempt, recipe.observation)
            return
        with ExitStack() as stack:
            readers = {
                name: stack.enter_context(closing(self._chunks_of(attempt, recipe, name)))
                for name in recipe.inputs
            }
            for _ in range(recipe.num_chunks):
                found = ((name, next(reader, None)) for name, reader in readers.items())
                yield {name: frames for name, frames in found if frames is not None}

    def _observation(self, attempt: Attempt, name: str) -> Inputs:
        def get() -> Inputs:
            with attempt.lease.deadline("input", self._transfer_seconds(0)):
                picture, state = observations.get(self._store, name)
            return {"input": picture, "state": state}

        with attempt.timing("input"):
            return attempt.lease.retrying(get, limits.STORE_PATIENCE_SECONDS)

    def _chunks_of(
        self, attempt: Attempt, recipe: Recipe, name: str
    ) -> Generator[NDArray[Any], None, None]:
        """One input's `[frames, height, width, 3]` for each chunk that gets any."""
        source, lease = recipe.inputs[name], attempt.lease
        total = recipe.num_frames if source.follows_clip else source.frames
        seconds = READ_SECONDS + limits.patience_seconds(self._settings)
        stream = self._frames(attempt, name, source, total)
        for control in recipe.controls:
            if control.name == name and control.preset:
                stream = self._derived(attempt, recipe, control, stream)
        frames: list[NDArray[Any]] = []
        with closing(stream):
            for chunk in map(recipe.chunk, range(recipe.num_chunks if source.follows_clip else 1)):
                wanted = chunk.length if source.follows_clip else source.frames
                frames = frames[len(frames) - chunk.overlap :]
                # The last chunk reads to the end, which completes the stream's work and frees it.
                count = wanted - len(frames) if chunk.start + wanted < total else None
                with attempt.timing("input"), lease.deadline("input", seconds):
                    frames += islice(stream, count)
                if recipe.actions:  # The engine fills a short chunk of a control in its own way.
                    frames += frames[-1:] * (source.frames - len(frames))
                yield np.stack(frames)

    def _frames(
        self, attempt: Attempt, name: str, source: Input, total: int
    ) -> Generator[NDArray[Any], None, None]:
        """Exactly `total` frames of an input."""

        def warn(warning: str) -> None:
            attempt.warn(f"{name} {warning}")

        with tempfile.TemporaryFile() as file:
            fetch = partial(self._fetch, attempt.lease, source, file)
            attempt.lease.retrying(fetch, limits.STORE_PATIENCE_SECONDS)
            count, arguments = 0, (*source.size, total, source.keep, source.fit, warn)
            with closing(stream_frames(file, *arguments)) as stream:
                for frame in stream:
                    attempt.lease.require_held()
                    count += 1
                    yield frame
        if count < total:
            warn(
                f"has {count} of the {total} frames that condition the clip, so its last one is "
                "repeated"
            )
            yield from repeat(frame, total - count)

    def _derived(
        self,
        attempt: Attempt,
        recipe: Recipe,
        control: ControlRecipe,
        scene: Generator[NDArray[Any], None, None],
    ) -> Generator[NDArray[Any], None, None]:
        """The control's frames, which also go into a lossless file that becomes its artifact."""
        from ...media.controls import derive  # Only these jobs need OpenCV, which is slow to load.

        assert control.preset
        path = self._scratch / f"{attempt.key}.{control.name}.part"
        picture = recipe.width, recipe.height, recipe.fps
        with closing(scene), Mp4Writer(path, *picture, lossless=True) as writer:
            for frame in scene:
                derived = derive(control.hint, control.preset, frame)
                writer.write(derived[None])
                yield derived
        attempt.prepared_files[control.name] = path.open("rb")
        path.unlink()

    def _fetch(self, lease: Lease, source: Input, file: BinaryIO) -> None:
        key, size = uploads.locate(self._db, source.upload)
        file.seek(0)
        with lease.deadline("input", self._transfer_seconds(size)):
            uploads.fetch(self._store, source.upload, key, file)
            file.flush()

    def _transfer_seconds(self, size: int) -> float:
        return limits.transfer_seconds(self._settings, self._store, size)
