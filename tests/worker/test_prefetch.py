import os
import threading

import pytest

from reelq.worker.ranks import prefetch
from reelq.worker.ranks.prefetch import prefetching


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(prefetch, "PIECE_BYTES", 10)
    for name, size in ("first", 25), ("second", 40):
        (tmp_path / name).write_bytes(bytes(size))
    return [tmp_path / name for name in ("first", "missing", "second")]


def wait_for_readers():
    for thread in threading.enumerate():
        if thread.name == "prefetch":
            thread.join()


def test_files_are_read_in_order_up_to_the_limit(files, monkeypatch):
    read = []

    def record(descriptor, buffers, start):
        read.append((os.fstat(descriptor).st_size, start))

    monkeypatch.setattr(os, "preadv", record)
    with prefetching(files, 55):
        wait_for_readers()
    assert sorted(read) == [(25, 0), (25, 10), (25, 20), (40, 0), (40, 10)]


def test_the_block_ends_without_waiting_for_the_disk_and_no_more_is_read(files, monkeypatch):
    read, reading, ended = [], threading.Event(), threading.Event()

    def hang(descriptor, buffers, start):
        reading.set()
        read.append(ended.wait(30))

    monkeypatch.setattr(prefetch, "READERS", 1)
    monkeypatch.setattr(os, "preadv", hang)
    with prefetching(files, 1000):
        assert reading.wait(30)
    ended.set()
    wait_for_readers()
    assert read == [True]
