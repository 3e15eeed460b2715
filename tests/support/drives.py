"""Jobs with `views` on a real database, with the test in the place of the worker."""

import functools
import hashlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np

from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from reelq.jobs.storage import uploads
from reelq.media.mp4 import Mp4Writer
from reelq.spec.driving import CAMERAS
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.upload import Source

from .batches import Bench
from .queues import OUTPUT, result_at
from .samples import counting, video

AUTO = RANDOM_MODELS["random:tiny-transfer-auto"]
FRONT, RIGHT, REAR = CAMERAS[:3]
FRAMES = 61


@functools.cache
def control(number):
    """Return a control video. Its frames are darker by 30 for each number."""
    return video([frame // 8 + 200 - 30 * number for frame in counting(FRAMES)], rate=30)


def store(queue, content):
    """Make an upload of a video like a `control`, which spares the API a decoder's start."""
    file = uploads.Content.of("default", io.BytesIO(content))
    return uploads.add(
        queue.db, queue.store, file, "video", Source(64, 48, FRAMES, 30, "grey_in_color")
    ).id


def camera_bench(queue):
    """Return the batch "b", in a pool with a camera model and the controls of `write_drives`."""
    for number in range(4):
        store(queue, control(number))
    replica = queue.join(card=AUTO)
    bench = Bench(queue, with_replica=False)
    bench.replica = replica
    return bench


def finish(queue, replica, frozen=()):
    """End the next job. Each camera's frames count up from a grey that goes by its place."""
    claim = queue.claim(replica)
    recipe = recipe_of(queue.db, queue.service.texts, claim)
    width, height = recipe.output_size
    frames = np.stack(counting(recipe.num_frames, width, height)) // 4
    clips, found = {}, {}
    for index, view in enumerate(recipe.views):
        clips[f"video_{view.camera}"] = _encoded(frames + 50 * index + recipe.seed % 7, recipe)
        score = dict(score=0.9 - index / 10, edges=1, motion=None, worst_frame=index)
        checks = {"frozen": view.camera in frozen}
        found[view.camera] = dict(width=width, height=height, checks=checks, fidelity=score)
    clips["video"] = f"all cameras of {claim.job.id}".encode()
    files = {}
    for name, clip in clips.items():
        key = f"{claim.ticket.prefix}{name}.mp4"
        queue.store.put(key, io.BytesIO(clip), "video/mp4")
        sha256 = hashlib.sha256(clip).hexdigest()
        files[name] = dict(key=key, sha256=sha256, bytes=len(clip), content_type="video/mp4")
    output = OUTPUT | {name: files["video"][name] for name in ("sha256", "bytes")}
    output |= dict(num_frames=recipe.num_frames, fps=recipe.fps, views=found)
    output["width"], output["height"] = recipe.video_size
    output["checks"] = {"frozen": bool(frozen)}
    result = result_at(files["video"]["key"], output)
    result.artifacts.update(files)
    assert transitions.complete(queue.db, claim.ticket, result, 1.0)
    return queue.get(claim.job.id)


def _encoded(frames, recipe):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "clip.mp4")
        with Mp4Writer(path, *recipe.output_size, recipe.fps) as writer:
            writer.write(frames)
        return path.read_bytes()


def write_drives(folder):
    """Write a manifest of two drives, one with two cameras and one with three, and return it."""
    for number in range(4):
        (folder / f"{number}.mp4").write_bytes(control(number))
    first = [
        dict(camera=FRONT, control="0.mp4"),
        dict(camera=REAR, control="1.mp4", prompt="A bus"),
    ]
    second = [dict(camera=name, control=f"{n + 1}.mp4") for n, name in enumerate(CAMERAS[:3])]
    rows = [dict(id="a", prompt="Rain", views=first), dict(id="b", prompt="Fog", views=second)]
    path = folder / "drives.jsonl"
    path.write_text("".join(json.dumps(row | {"size": "64x48"}) + "\n" for row in rows))
    return path
