"""Several cameras as an ordinary job: its inputs, its files, their checks, and resuming."""

import numpy as np
import pytest

from reelq.client import Client
from reelq.spec.recipe import Recipe
from support.actions import pixels
from support.cameras import THREE, request_for, run
from support.engines import load_engine
from support.samples import frames_of, image
from support.service import until
from support.transfer import lossless

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("kind", "frames", "step"), [("transfer", 11, 2), ("sim", 27, 6)])
def test_each_camera_gets_its_own_clip_after_a_lost_worker(new_site, kind, frames, step):
    site, model = new_site("embedded", checkpoint_seconds=0), f"random:tiny-{kind}-auto"
    server = site.start(model=model)
    request, inputs = request_for(lossless=True, fps=30), {}
    with Client(site.url) as client:
        for index, view in enumerate(request["views"]):
            control = inputs[f"views.{index}.control"] = pixels(frames, 48, 32, index)
            start = inputs[f"views.{index}.input"] = pixels(1, 48, 32, 10 + index)
            for file, content in (("control", lossless(control)), ("input", image(start[0]))):
                (site.folder / "upload").write_bytes(content)
                view[file] = client.upload(site.folder / "upload")

    site.allow_steps(step)
    job = site.running(site.submit(request), step=step)
    until(lambda: site.sql("SELECT 1 FROM states"))
    server.kill()
    site.allow_steps(None)
    site.start(model=model)
    job = site.succeeded(job)
    assert job["provenance"]["resumed_at_step"]

    def stored(name):
        return frames_of(site.http.get(job["artifacts"][name]["url"]).raise_for_status().content)

    clips = np.stack([stored(f"video_{camera}") for camera in THREE])
    expected, _ = run(load_engine(model), Recipe(**job["provenance"]["request"]), inputs)
    assert np.abs(clips.astype(int) - expected.frames).max() <= 1
    np.testing.assert_array_equal(stored("video"), np.concatenate(clips, axis=2))
    assert (job["output"]["width"], job["output"]["num_frames"]) == (3 * 48, frames)
    scores = [job["views"][camera]["fidelity"]["score"] for camera in THREE]
    assert len(set(scores)) == 3 and job["fidelity"]["score"] == min(scores)
    assert all(clip["checks"]["blank"] is False for clip in job["views"].values())
