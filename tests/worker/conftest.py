import pytest

from reelq.spec.plan import GroupPlan
from reelq.worker.ranks.group import RankGroup
from support.queues import TINY
from support.replicas import Bench


@pytest.fixture(scope="module")
def ranks():
    group = RankGroup(GroupPlan(TINY))
    yield group
    group.close()


@pytest.fixture
def queue(new_queue):
    return new_queue(retry_seconds=0, min_free_disk_mb=0)


@pytest.fixture
def bench(queue, ranks, tmp_path):
    if not ranks.alive:
        ranks.start()
    yield Bench(queue, ranks, tmp_path)
    assert list(tmp_path.iterdir()) == []
