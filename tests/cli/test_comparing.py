"""`reelq batch compare`, and the cost that `reelq batch status` shows."""

import json
import math

import numpy as np
import pytest

from reelq.spec.batch import NewBatch, NewRows
from support import batches
from support.batches import rows
from support.samples import video

pytestmark = pytest.mark.parametrize("database", ["sqlite"])


def grey_clip(request):
    """A clip that is 10 levels brighter for each step."""
    return video(np.full((9, 64, 64, 3), 60 + 10 * request["num_inference_steps"], np.uint8))


def test_two_batches_are_paired_by_row(reelq, bench, monkeypatch):
    monkeypatch.setattr(batches, "clip_of", grey_clip)
    bench.add(rows(4, num_inference_steps=4))
    for _ in range(4):
        bench.end(bench.queue.claim(bench.replica), fidelity=0.75)
    bench.service.open("default", NewBatch(name="c"))
    assert "No row has a clip in both" in reelq("batch", "compare", "b", "c", status=1).err
    changes = {2: {"seed": 1}, 1: {"num_inference_steps": 6}, 0: {}, 9: {}}
    others = [rows(n + 1, n, num_inference_steps=4)[0] | more for n, more in changes.items()]
    bench.service.add_rows(bench.tenant, "c", NewRows(rows=others))
    for fidelity in 0.75, 0.0, 0.75, 0.75:
        bench.end(bench.queue.claim(bench.replica), fidelity=fidelity)

    found = json.loads(reelq("batch", "compare", "b", "c", "--json").out)
    assert (found["pairs"], found["differences"]) == (3, {"num_inference_steps": 1, "seed": 1})
    assert found["scores"] == {"fidelity": dict(a=0.75, b=0.5, pairs=3, lower=1, higher=0)}
    pixels = found["pixels"]
    assert (pixels["pairs"], pixels["identical"]) == (2, 1)
    assert [pair["id"] for pair in pixels["worst"]] == ["1"]
    # Coding a level as YUV may move it by one.
    assert pixels["psnr"] == pytest.approx(10 * math.log10(255**2 / (20**2 / 2)), abs=0.5)
    assert "1 pair(s) have no pixel error" in reelq("batch", "compare", "b", "c").out

    bench.do("close")
    bench.expire()
    after = reelq("batch", "compare", "b", "c", "--no-pixels").out
    assert "score fidelity" in after and "GPU seconds" not in after


def test_the_cost_to_go_follows_the_work_that_is_left(reelq, bench):
    def left():
        return json.loads(reelq("batch", "status", "b", "--json").out)["gpu_seconds_left"]

    bench.add(rows(1, num_inference_steps=10) + rows(3, 1, num_inference_steps=100))
    assert left() is None
    bench.run("ok")
    bench.do("set_paused", True)
    short, long = sorted({work for (work,) in bench.queue.sql("SELECT work FROM jobs")})
    assert left() == pytest.approx(2 * long / short)
    assert "1 s so far, about" in reelq("batch", "status", "b").out
    bench.do("cancel")
    assert left() == 0
