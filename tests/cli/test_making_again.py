"""`reelq generate --from`, on real workers."""

import json
import re

import pytest

from support.commands import runner
from support.samples import counting, image, video

pytestmark = pytest.mark.parametrize("deployment", ["embedded"])
SAME = "the same as the original"


@pytest.fixture
def reelq(live, monkeypatch, capsys, tmp_path):
    return runner(live.url, monkeypatch, capsys, tmp_path)


def test_a_record_makes_the_same_clip_again(reelq, tmp_path):
    (tmp_path / "a.png").write_bytes(image())
    (tmp_path / "a.mp4").write_bytes(video(counting(8)))
    templates = {"use_duration_template": True, "use_resolution_template": True}
    table = [
        {"prompt": "A ball", "negative_prompt": "blurry", "input": "a.png", **templates},
        {"prompt": {"b": "é", "a": 1}, "input": "a.mp4", "condition_video_keep": "last"},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(table))
    shape = "--size", "32x32", "--num-frames", 8, "--num-inference-steps", 2
    reelq("submit", "rows.json", "--name", "again", *shape)
    reelq("batch", "watch", "again")
    reelq("export", "again", "out", "--include-flagged")
    first, second = map(json.loads, (tmp_path / "out/metadata.jsonl").read_text().splitlines())

    def again(record, *flags, status=0):
        (tmp_path / "record.json").write_text(json.dumps(record))
        return reelq("generate", "--from", "record.json", *flags, status=status).err

    assert SAME in reelq("generate", "--from", f"out/{second['file_name']}", "-o", "b.mp4").err
    assert (tmp_path / "b.mp4").read_bytes() == (
        tmp_path / "out" / second["file_name"]
    ).read_bytes()
    assert SAME in reelq("generate", "--from", first["job_id"]).err
    assert SAME in again({name: second[name] for name in ("provenance", "sha256")})  # Release 1's.
    assert "original" not in again(first, "--seed", 1)

    # Another server would not know the upload.
    elsewhere = json.loads(re.sub(r"image_\w+", f"image_{'1' * 32}", json.dumps(first)))
    assert SAME in again(elsewhere)
    (tmp_path / "a.png").rename(tmp_path / "moved.png")
    assert "there is no file a.png" in again(elsewhere, status=1)
    assert SAME in again(elsewhere, "--input", "moved.png")
    changed = first | {"sha256": "0", "provenance": first["provenance"].replace("float32", "bf16")}
    assert "differs from the original: dtype was bf16" in again(changed)
    shared = json.dumps(json.loads(first["provenance"]) | {"shared_steps": 2})
    assert "shared its steps" in again(changed | {"provenance": shared})
    assert "not one record" in reelq("generate", "--from", "out/metadata.jsonl", status=1).err
    reelq("batch", "delete", "again", "--yes")


@pytest.mark.parametrize(
    "flags",
    [
        "--control edge --size 32x32 --num-video-frames-per-chunk 5",
        "--action-mode inverse_dynamics --domain-name pusht --action-chunk-size 4 --size 256p",
    ],
)
def test_a_clip_with_controls_or_actions_is_made_again(reelq, tmp_path, flags):
    (tmp_path / "a.mp4").write_bytes(video(counting(5)))
    first = "generate", "A ball", "--input", "a.mp4", "--num-inference-steps", 1, "--json"
    job = json.loads(reelq(*first, *flags.split()).out)
    assert SAME in reelq("generate", "--from", job["id"], "-o", "again.mp4").err
