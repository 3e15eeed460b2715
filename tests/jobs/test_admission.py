"""Requests are measured against the memory of the replicas that their pool has had."""

import re

import pytest

from reelq.jobs.fleet import replicas
from reelq.jobs.queue import scheduling
from reelq.spec.admission import bytes_needed, size_of
from reelq.spec.errors import InvalidRequest
from reelq.spec.layout import Layout
from reelq.spec.memory import GIB, Footprint, outside_torch
from reelq.spec.presets import RANDOM_MODELS

NANO, SUPER = RANDOM_MODELS["random:nano"], RANDOM_MODELS["random:super"]
HUGE_IMAGE = dict(size="4096x4096", num_frames=1)


def join(queue, name, gib, card=NANO, layout=None, **options):
    footprint = Footprint(card, layout or Layout(), "bfloat16", hopper=True)
    capacity = footprint.capacity(name, int(gib * GIB) - outside_torch(footprint.layout))
    return queue.join(name, card=card, capacity=capacity, **options)


def test_a_request_far_too_large_is_refused_with_the_arithmetic_and_a_size_that_fits(queue):
    join(queue, "H100", 79.2)
    with pytest.raises(
        InvalidRequest, match=r"needs about .* GiB.*\(H100\) has .* free"
    ) as refusal:
        queue.submit(**HUGE_IMAGE)
    [size] = re.findall(r"Ask for a (\d+x\d+) image", refusal.value.message)
    assert queue.submit(size=size, num_frames=1).warnings == []
    assert queue.submit().warnings == []


def test_super_at_720p_fits_an_h200_and_only_fp8_gets_a_warning(queue):
    join(queue, "H200", 139.8, SUPER.model_copy(update={"guardrails": True}))
    assert queue.submit().warnings == []
    [warning] = queue.submit(speedup="fp8").warnings
    assert warning.startswith("This may run out of memory: 1280x720 with 189 frames")


@pytest.mark.parametrize(
    ("stage", "shape", "measured_gib"),
    [
        ("tokens", (832, 480, 189), 2.89),
        ("tokens", (1280, 720, 189), 6.1),
        ("pixels", (1280, 720, 189), 6.99),
        ("pixels", (1920, 1088, 189), 17.5),
        ("pixels", (2560, 1440, 189), 34.1),
        ("pixels", (1024, 1024, 1), 4.45),
        ("pixels", (3072, 3072, 1), 38.4),
    ],
)
def test_estimates_are_near_the_peaks_measured_on_an_h100(stage, shape, measured_gib):
    capacity = Footprint(NANO, Layout(), "bfloat16", hopper=True).capacity("H100", 78 * GIB)
    other_stage = {"pixels" if stage == "tokens" else "tokens": 0}
    size = size_of(NANO.architecture, *shape)._replace(**other_stage)
    assert measured_gib == pytest.approx(bytes_needed(size, capacity) / GIB, rel=0.11)


def test_a_pool_remembers_its_largest_replica_until_it_is_rebound(queue):
    join(queue, "wide", 79.2, layout=Layout(ulysses=4))
    replicas.remove(queue.db, "wide")
    join(queue, "narrow", 79.2)
    assert queue.submit(**HUGE_IMAGE).status == "queued"
    join(queue, "narrow", 79.2, rebind=True)
    queue.service.router.cards()
    with pytest.raises(InvalidRequest, match="narrow"):
        queue.submit(**HUGE_IMAGE)


def test_a_replica_leaves_what_does_not_fit_it_to_a_larger_one(queue):
    narrow, wide = join(queue, "narrow", 79.2), join(queue, "wide", 79.2, layout=Layout(ulysses=4))
    huge, usual = queue.submit(**HUGE_IMAGE), queue.submit()
    assert queue.claim(narrow).job.id == usual.id
    assert queue.claim(narrow) is None
    assert queue.claim(wide).job.id == huge.id


def test_a_slightly_larger_card_keeps_no_job_from_the_others(queue):
    first, _ = join(queue, "first", 139.8, SUPER), join(queue, "second", 140.4, SUPER)
    job = queue.submit()
    assert queue.claim(first).job.id == job.id


def test_an_idle_small_replica_does_not_keep_a_large_one_from_pausing(queue):
    join(queue, "narrow", 79.2, state="idle")
    wide = join(queue, "wide", 79.2, layout=Layout(ulysses=4))
    queue.submit(priority="interactive", **HUGE_IMAGE)
    queue.sql("UPDATE jobs SET created_at = '2020-01-01 00:00:00.000000'")
    assert scheduling.pools_to_preempt(queue.db, wide) == {"default"}
