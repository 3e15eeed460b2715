"""A job's time on the ranks: text, steps and decode, and what each fault costs the job."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

from ...jobs.db.database import Database
from ...jobs.db.texts import Texts
from ...jobs.queue.recipes import recipe_of
from ...jobs.settings import Settings
from ...jobs.storage.store import Store
from ...media.mp4 import Sound
from ...spec.cost import flops
from ...spec.errors import GuardrailBlocked, InvalidRequest
from ...spec.recipe import Recipe
from ..attempt import Attempt, Revoked
from ..health import Health, failure_of
from ..leases import Leases, persist
from ..ranks.group import OutOfMemory, RankGroup, RanksLost
from .clips import Frames, read_input
from .finish import STORE_PATIENCE_SECONDS, Finisher, no_fault_of_the_job

log = logging.getLogger(__name__)


class _HandBack(Exception):
    """The job cannot go on here, through no fault of its own."""


class Generator:
    def __init__(
        self,
        settings: Settings,
        db: Database,
        store: Store,
        group: RankGroup,
        leases: Leases,
        finisher: Finisher,
        health: Health,
    ) -> None:
        self.provenance: dict[str, Any] = {}
        """What each job records of this replica."""
        self.deadline = math.inf
        """When the worker stops, on the monotonic clock."""
        self._db, self._store, self._group, self._leases = db, store, group, leases
        self._finisher, self._health = finisher, health
        self._texts = Texts(db)
        self._bulk_rate = settings.bulk_share / (1 - settings.bulk_share)

    @property
    def stopping(self) -> bool:
        return self.deadline < math.inf

    def run(self, attempt: Attempt) -> None:
        """Pass the attempt's frames to the finishing stage, or else end it."""
        job, leases = attempt.job, self._leases
        log.info("%s: attempt %d on replica %s", job.id, job.attempts, leases.replica.id)
        try:
            self._generate(attempt)
        except Revoked:
            log.info("%s: stopped after step %d, being no longer ours", job.id, attempt.step)
        except _HandBack as reason:
            leases.hand_back(attempt, str(reason))
        except (InvalidRequest, GuardrailBlocked) as error:
            leases.fail(attempt, failure_of(error, job.id), retry=False)
        except Exception as error:
            if self.stopping and isinstance(error, RanksLost):
                leases.hand_back(attempt, "This worker is stopping")
            elif cause := no_fault_of_the_job(error):
                self._health.doubt(cause)
                leases.hand_back(attempt, cause)
            else:
                self._health.failed(job.id)
                leases.fail(
                    attempt, failure_of(error, job.id), retry=not isinstance(error, OutOfMemory)
                )
        finally:
            with suppress(RanksLost, OutOfMemory):  # The loop restarts them.
                self._group.drop(attempt.key)
            leases.settle(attempt)

    def _generate(self, attempt: Attempt) -> None:
        card = self._group.plan.card
        recipe = persist(attempt, lambda: recipe_of(self._db, self._texts, attempt.claim, card))
        attempt.warn(*(attempt.job.warnings or ()), *recipe.warnings)
        frames = self._input(attempt, recipe, recipe.input) if recipe.input else None
        with attempt.timing("text"), self._screening(attempt, recipe, "prompt_guardrail"):
            attempt.warn(*self._group.begin(attempt.key, recipe, frames).warnings)
        self._denoise(attempt, recipe)
        attempt.require_held()
        sound = self._sound(attempt, recipe)
        with (
            self._finisher.receiving(attempt, recipe, flops(recipe, card), sound) as send,
            attempt.timing("decode"),
            self._screening(attempt, recipe, "frames_guardrail"),
            closing(self._group.decode(attempt.key)) as chunks,
        ):
            for chunk in chunks:
                attempt.require_held()
                send(chunk)
            attempt.provenance["peak_memory_mb"] = round(self._group.peak_memory_bytes / 2**20, 3)

    @contextmanager
    def _screening(self, attempt: Attempt, recipe: Recipe, check: str) -> Iterator[None]:
        """Records a guardrail that runs inside the block, once it has given its verdict."""
        try:
            yield
        except GuardrailBlocked:
            attempt.checked(check)
            raise
        if self._group.screens(recipe):
            attempt.checked(check)

    def _input(self, attempt: Attempt, recipe: Recipe, upload_id: str) -> Frames:
        read = partial(read_input, self._db, self._store, upload_id, recipe)
        with attempt.timing("input"):
            frames = persist(attempt, read, STORE_PATIENCE_SECONDS)
        if missing := recipe.input_frames - len(frames):
            attempt.warn(
                f"input has {len(frames)} of the {recipe.input_frames} frames that condition the "
                "clip, so its last one is repeated"
            )
        return np.concatenate([frames, frames[-1:].repeat(missing, axis=0)])

    def _sound(self, attempt: Attempt, recipe: Recipe) -> Sound | None:
        config = self._group.plan.card.architecture.sound
        if not (config and recipe.sound_samples):
            return None
        with attempt.timing("decode"):
            return Sound(self._group.decode_sound(attempt.key), config.sampling_rate)

    def _denoise(self, attempt: Attempt, recipe: Recipe) -> None:
        steps = recipe.num_inference_steps
        # Seconds earned by being paused, so that endless interactive jobs cannot starve this one.
        owed = 0.0
        while attempt.step < steps:
            attempt.require_held()
            if time.monotonic() + (steps - attempt.step) * attempt.step_seconds > self.deadline:
                raise _HandBack("It would not finish before this worker stops")
            if owed <= attempt.step_seconds and (urgent := self._claim_interactive(attempt)):
                self._pause(attempt, urgent)
                owed += urgent.busy_seconds * self._bulk_rate
                continue
            with attempt.timing("denoise"):
                stepped = self._group.step(attempt.key)
            attempt.step, attempt.step_seconds, steps = stepped.step, stepped.seconds, stepped.steps
            attempt.provenance["computed_steps"] = stepped.computed
            owed = max(owed - stepped.seconds, 0)

    def _claim_interactive(self, running: Attempt) -> Attempt | None:
        """A job to pause this one for. A pool that only borrows idle time cannot pause it."""
        if running.job.priority != "bulk" or not self._leases.unserved or self.stopping:
            return None
        ours = self._leases.replica.pools
        pools = [p for p in ours[: ours.index(running.job.pool) + 1] if p in self._leases.unserved]
        if not pools or not self._finisher.has_room() or self._health.trouble():
            return None
        return self._leases.claim(self.provenance, interactive_in=pools)

    def _pause(self, attempt: Attempt, urgent: Attempt) -> None:
        log.info("%s: paused after step %d for %s", attempt.job.id, attempt.step, urgent.job.id)
        with attempt.timing("paused"):
            self.run(urgent)
        if not self._group.alive:
            raise _HandBack("Its ranks were lost while it was paused")
