"""What reelq-client says where it lacks a library. tests/project installs it for real."""

import sys

import pytest

from reelq.client import Client, Manifest, ReelqError, installation


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    return path


def a_lerobot_dataset(folder):
    (folder / "data").mkdir()
    return written(folder / "meta" / "info.json", b"{}").parents[1]


@pytest.mark.parametrize(
    ("extra", "use"),
    [
        ("judge", lambda client, folder: client.batches.judge("a", "Is it sharp?")),
        ("s3", lambda client, folder: client.batches.export("a", "s3://bucket/a")),
        (
            "xlsx",
            lambda client, folder: Manifest(written(folder / "a.xlsx", b"PK\x03\x04")).check(),
        ),
        ("lerobot", lambda client, folder: Manifest(a_lerobot_dataset(folder)).check()),
        (
            "npy",
            lambda client, at: client.submit("a", action=written(at / "a", b"\x93NUMPY")),
        ),
    ],
)
def test_a_missing_extra_is_named_before_any_call(receiver, monkeypatch, tmp_path, extra, use):
    monkeypatch.setattr(installation, "IS_CLIENT_ONLY", True)
    monkeypatch.setitem(sys.modules, installation.EXTRAS[extra][0], None)
    with Client(receiver.url) as client, pytest.raises(ReelqError) as refused:
        use(client, tmp_path)
    assert refused.value.message.endswith(f"pip install 'reelq-client[{extra}]'")
    assert receiver.received == []
