"""A batch that an earlier release stored keeps that release's defaults."""

import pytest

from reelq.jobs.queue.recipes import recipe_of
from reelq.spec.errors import InvalidRequest
from support.batches import Bench, rows
from support.queues import TINY

# These chunks overlapped by 1 frame in release 2, and now do by 5.
CHAINED = dict(num_frames=17, num_video_frames_per_chunk=9)


@pytest.fixture
def old(queue):
    """A batch of two rows, as the migration leaves it."""
    bench = Bench(queue)
    queue.sql("UPDATE batches SET release = 2")
    bench.add(rows(2), **CHAINED)
    return bench


def next_overlap(bench, ending="ok"):
    claim = bench.queue.claim(bench.replica)
    recipe = recipe_of(bench.queue.db, bench.queue.service.texts, claim)
    bench.end(claim, ending)
    return recipe.chunk_overlap


def test_retried_reseeded_changed_and_new_rows_keep_the_look(old):
    assert [next_overlap(old), next_overlap(old, "internal")] == [1, 1]
    old.retry()
    assert next_overlap(old, "internal") == 1
    old.retry(reseed=True)
    assert next_overlap(old) == 1
    old.review("reseed", "0")
    assert next_overlap(old) == 1
    assert old.add([{"id": 1, "prompt": "A cat"}, *rows(3, 2)], **CHAINED) == (1, 1, 0)
    assert [next_overlap(old), next_overlap(old)] == [1, 1]


@pytest.mark.parametrize("spelt_out", [{}, {"num_conditional_frames": 1}, {"as_release": 2}])
def test_unchanged_rows_are_not_rendered_again(old, spelt_out):
    old.run("ok", "ok")
    old.add(rows(2), **CHAINED, **spelt_out)
    assert old.counts() == {"succeeded": 2}


def test_as_release_moves_a_batch_to_todays_defaults(old):
    old.run("ok", "ok")
    assert old.add(rows(2), **CHAINED, as_release=3) == (0, 2, 0)
    assert next_overlap(old) == 5


def test_the_client_checks_an_old_batchs_rows_by_its_release(old, client):
    row = {"id": "quiet", "prompt": "A robot", "sound_duration": 1}
    with pytest.raises(InvalidRequest, match="sound_duration"):
        client.batches.submit("new", [row])
    assert client.batches.submit("b", [row]).added == 1


def test_a_new_batch_has_todays_defaults(queue):
    bench = Bench(queue)
    bench.add(rows(1), **CHAINED)
    assert next_overlap(bench) == 5


def test_a_batch_takes_a_name_that_its_model_is_served_under(queue):
    queue.join(card=TINY.model_copy(update={"served_names": ("cosmos",)}))
    bench = Bench(queue, with_replica=False, model="cosmos")
    assert bench.add(rows(1, model="cosmos")) == (1, 0, 0)
    with pytest.raises(InvalidRequest, match="is not the batch's"):
        bench.add(rows(2, 1, model="other"))
