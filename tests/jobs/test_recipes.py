"""A stored recipe serves retries on its own model, and no other."""

import json

import pytest

from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from reelq.spec.architecture import DistilledConfig
from reelq.spec.errors import InvalidRequest
from reelq.spec.job import Tenant
from reelq.spec.request import JobRequest
from support.queues import TINY

pytestmark = pytest.mark.parametrize("database", ["sqlite"])


def tiny(name="other", **parts):
    architecture = TINY.architecture.model_copy(update=parts)
    return TINY.model_copy(update={"name": name, "architecture": architecture})


def next_recipe(queue, card):
    """The recipe of an attempt that is then handed back, as at a shutdown."""
    claim = queue.claim(queue.join(card=card, rebind=True))
    try:
        return recipe_of(queue.db, queue.service.texts, claim)
    finally:
        transitions.hand_back(queue.db, claim.ticket, 0)


def test_a_retry_keeps_its_recipe_unless_its_version_is_another(queue):
    queue.submit()
    stored = next_recipe(queue, TINY).model_dump() | {"fps": 7}
    queue.sql("UPDATE jobs SET recipe = :recipe", recipe=json.dumps(stored))
    assert next_recipe(queue, TINY).fps == 7
    queue.sql("UPDATE jobs SET recipe = :recipe", recipe=json.dumps(stored | {"version": 99}))
    assert next_recipe(queue, TINY).fps == 24


def test_a_distilled_model_gets_its_own_steps(queue):
    job = queue.submit(num_inference_steps=9)
    assert next_recipe(queue, TINY).num_inference_steps == 9
    distilled = tiny(scheduler=DistilledConfig(t_list=(1, 0.5)))
    assert next_recipe(queue, distilled).num_inference_steps == 2
    assert queue.get(job.id).progress.steps == 2


def test_a_job_that_asked_for_guardrails_never_runs_without(queue):
    request = JobRequest(prompt="A robot", guardrails=True)
    job = queue.service.submit(request, Tenant(), warnings=["foo was ignored"])
    assert next_recipe(queue, TINY.model_copy(update={"guardrails": True})).guardrails
    assert queue.get(job.id).warnings[0] == "foo was ignored"
    with pytest.raises(InvalidRequest, match="this pool has none"):
        next_recipe(queue, TINY)


def test_a_job_keeps_the_defaults_of_the_release_that_stored_it(queue):
    queue.submit(num_frames=17, num_video_frames_per_chunk=9)
    assert next_recipe(queue, TINY).chunk_overlap == 5
    queue.sql("UPDATE jobs SET release = 2, recipe = NULL")
    assert next_recipe(queue, TINY).chunk_overlap == 1


def test_sound_is_not_dropped_in_silence(queue):
    queue.submit(generate_sound=True)
    assert next_recipe(queue, TINY).sound_samples
    with pytest.raises(InvalidRequest, match="makes no sound"):
        next_recipe(queue, tiny(sound=None))
