"""Release 2 itself makes, reviews and exports batches, and today's code renders none again."""

import json

import pytest

from reelq.client import Client
from support.readers import read_splits
from support.releases import RELEASE_2, checked_out, command, start
from support.samples import counting, image, video
from support.service import PATIENCE

pytestmark = pytest.mark.slow

QUICK = "--size", "32x32", "--num-frames", 61, "--num-inference-steps", 1
EXPORTS = {
    "videofolder": ("sweep", "--best", 1, "--split", "val=0.5"),
    "webdataset": ("sweep", "--shard-size", 3),
    "cosmos-sft": ("sweep", "--name-pattern", "{color}-{row_number}"),
    "lerobot": ("robot",),
}


def clips_in(folder, format):
    if format == "webdataset":
        return sorted(clip for some in read_splits(folder, format).values() for _, clip in some)
    listed = folder / ("meta/clips.jsonl" if format == "lerobot" else "metadata.jsonl")
    records = map(json.loads, listed.read_text().splitlines())
    return sorted((folder / record["file_name"]).read_bytes() for record in records)


def test_its_batches_and_exports_go_on(new_site, deployment, tmp_path_factory):
    release, site = checked_out(RELEASE_2, tmp_path_factory), new_site(deployment, fresh=True)
    old, folder = start(site, **release), site.folder
    site.env["REELQ_URL"] = site.url
    (folder / "first.png").write_bytes(image())
    (folder / "scene.mp4").write_bytes(video(counting(9)))
    (folder / "sweep.csv").write_text("prompt,weather\nA {color} ball,wet\nA {color} cube,dry\n")
    (folder / "depth.csv").write_text("prompt,depth\nA yard,scene.mp4\n")
    (folder / "transfer.csv").write_text("prompt,input\nA yard,scene.mp4\n")
    actions = {"action_mode": "forward_dynamics", "domain_name": "pusht", "action": [[0.5, 0]] * 4}
    robot = {"prompt": "Push", "input": "first.png", "action_chunk_size": 4} | actions
    (folder / "robot.jsonl").write_text(json.dumps(robot))

    def submit(name, *flags, **settings):
        file = next(folder.glob(f"{name}.*"))
        return command(site, "submit", file, "--name", name, *flags, **settings)

    def export(format, **settings):
        name, *flags = EXPORTS[format]
        flags = [*flags, "--format", format, "--include-flagged"]
        return command(site, "export", name, folder / format, *flags, **settings)

    def reviews():
        rows = site.http.get("/batches/sweep/rows").json()["data"]
        return [(row["job_id"], row["decision"], row["verdict"]) for row in rows]

    def wait():
        with Client(site.url) as client:
            for batch in client.batches.list():
                assert not client.batches.wait(batch.name, timeout=PATIENCE).counts.failed

    def review(verb, clips):
        site.http.post(f"/batches/sweep/{verb}", json={"clips": clips}).raise_for_status()

    submit("sweep", *QUICK, "--vary", "color=red,blue", "--num-outputs", 2, **release)
    submit("depth", *QUICK, **release)
    submit("transfer", *QUICK, "--control", "blur", **release)
    submit("robot", "--num-inference-steps", 1, "--size", "256p", **release)
    wait()
    replaced = reviews()[0][0]
    review("reseed", [{"job_id": replaced}])
    wait()
    review("scores", [{"job_id": job, "score": n} for n, (job, *_) in enumerate(reviews())])
    review("reject", [{"job_id": reviews()[3][0]}])
    for format in EXPORTS:
        export(format, **release)
    before = {format: clips_in(folder / format, format) for format in EXPORTS}
    reviewed, jobs = reviews(), site.sql("SELECT count(*) FROM jobs")
    for process in old:
        process.kill()

    start(site)
    assert reviews() == reviewed
    assert "0 added, 0 changed, 8 unchanged" in submit("sweep", **release)
    for name in "sweep", "transfer", "robot":
        assert "0 added, 0 changed" in submit(name)
    assert "--metadata-column depth" in submit("depth", status=1)
    assert "0 added, 0 changed" in submit("depth", "--metadata-column", "depth")
    site.http.delete(f"/jobs/{reviewed[1][0]}").raise_for_status()
    for format in EXPORTS:
        assert "0 of them new" in export(format)
        assert clips_in(folder / format, format) == before[format]
        assert not (folder / format / ".reelq-removed").exists()
    review("accept", [{"job_id": replaced}])
    assert reviews()[0][0] == replaced
    assert site.sql("SELECT count(*) + 1 FROM jobs") == jobs
