import tempfile

from reelq.worker.scratch import scratch_folder


def test_only_the_scratch_folders_of_dead_processes_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    abandoned, unrelated = tmp_path / "reelq-dead.scratch", tmp_path / "reelq-data"
    abandoned.mkdir()
    unrelated.mkdir()
    with scratch_folder() as first, scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {unrelated, first, second}
    assert list(tmp_path.iterdir()) == [unrelated]
