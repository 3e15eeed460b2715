"""What one camera's blank clip or failing encoder does to a job with `views`."""

import errno
import io

import pytest

from reelq.jobs.storage import uploads
from reelq.media.mp4 import Mp4Writer
from reelq.spec.plan import GroupPlan
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.upload import Source
from reelq.worker.ranks.group import RankGroup
from support.actions import pixels
from support.cameras import THREE, request_for
from support.replicas import Bench
from support.service import until
from support.transfer import lossless

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("database", ["sqlite"])]
CARD = RANDOM_MODELS["random:tiny-sim-auto"]


@pytest.fixture(scope="module")
def ranks():
    group = RankGroup(GroupPlan(CARD))
    group.start()
    yield group
    group.close()


@pytest.fixture
def bench(queue, ranks, tmp_path, monkeypatch):
    join = queue.join
    monkeypatch.setattr(queue, "join", lambda: join(card=CARD))
    yield Bench(queue, ranks, tmp_path)
    until(lambda: not any(tmp_path.iterdir()))


def submit(queue, frames, **fields):
    content = uploads.Content.of("default", io.BytesIO(lossless(pixels(frames, 48, 32))))
    control = uploads.add(queue.db, queue.store, content, "video", Source(48, 32, frames, 30)).id
    request = request_for(**fields)
    return queue.submit(**request | {"views": [v | {"control": control} for v in request["views"]]})


def test_one_blank_camera_flags_the_job(queue, bench, monkeypatch):
    def write(writer, frames, real=Mp4Writer.write):
        real(writer, 0 * frames if THREE[1] in writer._path.name else frames)

    monkeypatch.setattr(Mp4Writer, "write", write)
    job = bench.attempt(submit(queue, 6))
    assert [clip.flag for clip in job.views.values()] == [None, "blank", None]
    assert job.output.flag == "blank"


def test_cameras_that_are_cropped_alike_share_one_warning(queue, bench):
    warnings = bench.attempt(submit(queue, 2, size="16x32")).warnings
    (cropped,) = [warning for warning in warnings if "cropping" in warning]
    assert cropped.startswith("Each of views.0.control, views.1.control, views.2.control is 48x32")


def test_a_fault_in_one_cameras_encoder_ends_the_attempt_and_leaves_nothing(queue, bench):
    def write(writer, frames, real=Mp4Writer.write):
        if THREE[1] in writer._path.name and len(frames) > 1:
            raise OSError(errno.EIO, "Input/output error")
        real(writer, frames)

    job = submit(queue, 49)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Mp4Writer, "write", write)
        failed = bench.attempt(job)
    assert (failed.status, queue.stored()) == ("queued", set())
    assert bench.attempt(job).status == "succeeded"
