"""The first stage: resolve a job's recipe, and fetch and decode its inputs. It needs no GPU."""

import tempfile
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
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
from ...spec.admission import fits, raised_above, size_of
from ...spec.recipe import Input, Recipe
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
    def __init__(self, settings: Settings, db: Database, store: Store) -> None:
        self._settings, self._db, self._store, self._texts = settings, db, store, Texts(db)

    def prepare(self, attempt: Attempt) -> Prepared:
        lease, claim = attempt.lease, attempt.lease.claim
        recipe = lease.retrying(partial(recipe_of, self._db, self._texts, claim))
        attempt.warn(*(lease.job.intake_warnings or ()), *recipe.warnings)
        # A job that was accepted before its pool had a model is measured only now.
        size = size_of(claim.card.architecture, *recipe.chunk_shape)
        if claim.size_limit and not fits(size, claim.size_limit):
            raise NeedsLargerReplica("It needs a larger replica than this one")
        return Prepared(recipe, self._inputs(attempt, recipe))

    def reserve_for_larger(self, lease: Lease, recipe: Recipe) -> bool:
        """Keep replicas of this size from a job that ran out of memory, if there is a larger."""
        if limit := lease.claim.size_limit:
            need = raised_above(size_of(lease.claim.card.architecture, *recipe.chunk_shape), limit)
            columns = {"need_tokens": need.tokens, "need_pixels": need.pixels}
            lease.retrying(partial(transitions.record, self._db, lease.ticket, **columns))
        return limit is not None

    def _inputs(self, attempt: Attempt, recipe: Recipe) -> Generator[Inputs, None, None]:
        if recipe.observation:
            yield self._observation(attempt, recipe.observation)
            return
        with ExitStack() as stack:
            readers = {
                name: stack.enter_context(closing(self._frames(attempt, recipe, name)))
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

    def _frames(
        self, attempt: Attempt, recipe: Recipe, name: str
    ) -> Generator[NDArray[Any], None, None]:
        """One input's `[frames, height, width, 3]` for each chunk that gets any."""
        source, lease = recipe.inputs[name], attempt.lease
        total = recipe.num_frames if source.follows_clip else source.frames
        seconds = READ_SECONDS + limits.patience_seconds(self._settings)
        frames: list[NDArray[Any]] = []
        with (
            tempfile.TemporaryFile() as file,
            closing(stream_frames(file, *source.size, total, source.keep, source.fit)) as stream,
        ):
            with attempt.timing("input"):
                fetch = partial(self._fetch, lease, source, file)
                lease.retrying(fetch, limits.STORE_PATIENCE_SECONDS)
            for chunk in map(recipe.chunk, range(recipe.num_chunks if source.follows_clip else 1)):
                wanted = chunk.length if source.follows_clip else source.frames
                frames = frames[len(frames) - chunk.overlap :]
                with attempt.timing("input"), lease.deadline("input", seconds):
                    frames += islice(stream, wanted - len(frames))
                if len(frames) < wanted:
                    attempt.warn(
                        f"{name} has {chunk.start + len(frames)} of the {total} frames that "
                        "condition the clip, so its last one is repeated"
                    )
                frames += frames[-1:] * (source.frames - len(frames))
                if chunk.start + wanted >= total:
                    stream.close()  # The job may run for long, and needs the decoder no more.
                yield np.stack(frames)

    def _fetch(self, lease: Lease, source: Input, file: BinaryIO) -> None:
        key, size = uploads.locate(self._db, source.upload)
        file.seek(0)
        with lease.deadline("input", self._transfer_seconds(size)):
            uploads.fetch(self._store, source.upload, key, file)
            file.flush()

    def _transfer_seconds(self, size: int) -> float:
        return limits.transfer_seconds(self._settings, self._store, size)
