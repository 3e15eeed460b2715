"""The first stage: resolve a job's recipe, and fetch and decode its inputs. It needs no GPU."""

import tempfile
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ...jobs.db.database import Database
from ...jobs.db.texts import Texts
from ...jobs.queue import transitions
from ...jobs.queue.recipes import recipe_of
from ...jobs.settings import Settings
from ...jobs.storage import uploads
from ...jobs.storage.store import Store
from ...media.inputs import READ_SECONDS, read_frames
from ...spec.admission import fits, raised_above, size_of
from ...spec.recipe import Input, Recipe
from ..attempt import Attempt, Lease
from ..faults import NeedsLargerReplica
from . import limits

Frames = NDArray[np.uint8]


@dataclass(frozen=True)
class Prepared:
    recipe: Recipe
    inputs: dict[str, Frames]
    """By name, each `[frames, height, width, 3]`."""


class Preparer:
    def __init__(self, settings: Settings, db: Database, store: Store) -> None:
        self._settings, self._db, self._store, self._texts = settings, db, store, Texts(db)

    def prepare(self, attempt: Attempt) -> Prepared:
        lease, claim = attempt.lease, attempt.lease.claim
        recipe = lease.retrying(partial(recipe_of, self._db, self._texts, claim))
        attempt.warn(*(lease.job.intake_warnings or ()), *recipe.warnings)
        # A job that was accepted before its pool had a model is measured only now.
        size = size_of(claim.card.architecture, *recipe.shape)
        if claim.size_limit and not fits(size, claim.size_limit):
            raise NeedsLargerReplica("It needs a larger replica than this one")
        inputs = {name: self._frames(attempt, recipe, name) for name in recipe.inputs}
        return Prepared(recipe, inputs)

    def reserve_for_larger(self, lease: Lease, recipe: Recipe) -> bool:
        """Keep replicas of this size from a job that ran out of memory, if there is a larger."""
        if limit := lease.claim.size_limit:
            need = raised_above(size_of(lease.claim.card.architecture, *recipe.shape), limit)
            columns = {"need_tokens": need.tokens, "need_pixels": need.pixels}
            lease.retrying(partial(transitions.record, self._db, lease.ticket, **columns))
        return limit is not None

    def _frames(self, attempt: Attempt, recipe: Recipe, name: str) -> Frames:
        source = recipe.inputs[name]
        with attempt.timing("input"):
            read = partial(self._read, attempt.lease, recipe, source)
            frames = attempt.lease.retrying(read, limits.STORE_PATIENCE_SECONDS)
        if missing := source.frames - len(frames):
            attempt.warn(
                f"{name} has {len(frames)} of the {source.frames} frames that condition the "
                "clip, so its last one is repeated"
            )
        return np.concatenate([frames, frames[-1:].repeat(missing, axis=0)])

    def _read(self, lease: Lease, recipe: Recipe, source: Input) -> Frames:
        key, size = uploads.locate(self._db, source.upload)
        with tempfile.TemporaryFile() as file:
            with lease.deadline(
                "input", limits.transfer_seconds(self._settings, self._store, size)
            ):
                uploads.fetch(self._store, source.upload, key, file)
                file.flush()
            with lease.deadline("input", READ_SECONDS + limits.patience_seconds(self._settings)):
                return read_frames(file, recipe.width, recipe.height, source.frames, source.keep)
