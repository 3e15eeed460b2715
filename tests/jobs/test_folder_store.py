import errno
import io
import sys
from pathlib import Path

import pytest

from reelq.jobs.storage.store import FolderStore


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has /dev/full")
def test_a_full_target_is_not_taken_for_an_outage_of_the_store(tmp_path):
    store = FolderStore(tmp_path)
    store.put("a.mp4", io.BytesIO(b"clip"), "video/mp4")
    with Path("/dev/full").open("wb", buffering=0) as target, pytest.raises(OSError) as raised:
        store.get("a.mp4", target)
    assert raised.value.errno == errno.ENOSPC
