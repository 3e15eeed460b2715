"""Actions through the whole service, as the client, commands and NVIDIA's files ask for them."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.actions import BASE, pixels, rows
from support.samples import frames_of, image, video
from support.transfer import lossless

QUICK = BASE | dict(num_inference_steps=2, lossless=True)


@pytest.fixture
def url(live):
    return live.url


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["embedded"])
def test_inverse_dynamics_over_a_long_video_equals_its_parts(client, tmp_path):
    def infer(frames, **fields):
        (tmp_path / "in.mp4").write_bytes(lossless(frames))
        upload = client.upload(tmp_path / "in.mp4")
        job = client.submit(**QUICK | fields, action_mode="inverse_dynamics", input=upload)
        clip = client.download(job := client.wait(job), tmp_path / "out.mp4")
        return job, frames_of(clip.read_bytes()), client.actions(job)

    frames = pixels(7, 48, 32)
    stats = {"q01": [0] * 10, "q99": [0.5] * 10}
    job, clip, actions = infer(frames, action_stats=stats)
    assert (job.progress.step, job.progress.steps, job.output.num_frames) == (4, 4, 7)
    assert (actions.shape, actions.domain_name, actions.normalized) == ((6, 10), "umi", False)
    assert job.warnings[0].startswith("the input video is 2 short")

    (_, first, early), (_, second, late) = infer(frames[:5]), infer(frames[4:], seed=8)
    np.testing.assert_array_equal(clip, np.concatenate([first, second[1:]]))
    assert early.normalized
    np.testing.assert_allclose(actions.data, (np.array(early.data + late.data) + 1) / 4)


@pytest.mark.parametrize("deployment", ["embedded"])
def test_generate_reads_actions_from_a_file_and_writes_them_beside_the_clip(reelq):
    Path("start.png").write_bytes(image(pixels(1, 50, 34)[0]))
    np.save("moves.npy", given := np.float32(rows(8)))
    flags = "--domain-name umi --size 256p --action-chunk-size 4 --num-inference-steps 1"
    command = "generate", "Wipe", "--input", "start.png", "--action", "moves.npy", *flags.split()
    assert "this needs an action_mode" in reelq(*command, status=1).err
    printed = reelq(*command, "--action-mode", "forward_dynamics", "-o", "wipe.mp4").out
    assert printed.split() == ["wipe.mp4", "wipe.actions.json"]
    assert frames_of(Path("wipe.mp4").read_bytes()).shape == (9, 32, 48, 3)
    assert json.loads(Path("wipe.actions.json").read_text())["data"] == given.tolist()


# These are the combinations in the input files of NVIDIA's framework and cookbook. Most of
# them are at 480p there, which takes a CPU six times as long.
NVIDIA_ROWS = [
    ("forward_dynamics", "av", 60, 10, "in.mp4", {"extra": {"golden_psnr_min": 14.0}}),
    ("forward_dynamics", "camera_pose", 60, 30, "in.png", {"guidance": 1.0, "shift": 5.0}),
    ("forward_dynamics", "bridge_orig_lerobot", 16, 5, "in.mp4", {}),
    ("forward_dynamics", "droid_lerobot", 16, 15, "in.png", {"view_point": "concat_view"}),
    ("forward_dynamics", "umi", 16, 20, "in.png", {"image_size": 480}),
    ("inverse_dynamics", "av", 60, 10, "in.mp4", {}),
    ("inverse_dynamics", "bridge_orig_lerobot", 16, 5, "in.mp4", {}),
    ("wam", "av", 60, 10, "in.mp4", {}),
    ("wam", "bridge_orig_lerobot", 16, 5, "in.mp4", {}),
]


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["embedded"])
def test_every_shape_of_nvidias_rows_runs(reelq, client):
    with Path("rows.jsonl").open("w") as file:
        for number, (mode, domain, count, fps, source, more) in enumerate(NVIDIA_ROWS):
            frames, name = pixels(count + 1, 32, 16), f"{number}-{source}"
            Path(name).write_bytes(video(frames, rate=fps) if "mp4" in name else image(frames[0]))
            Path(f"{number}.json").write_text(json.dumps(rows(count, domain)))
            row = dict(model_mode=mode, domain_name=domain, action_chunk_size=count, fps=fps)
            row |= dict(image_size=256, view_point="ego_view", name=f"row {number}", seed=0)
            row |= dict(prompt="Go on.", vision_path=name, action_path=f"{number}.json")
            print(json.dumps(row | more), file=file)
    submit = "submit", "rows.jsonl", "--name", "nvidia", "--num-inference-steps", 1
    assert "9 added" in reelq(*submit).out
    client.batches.wait("nvidia")
    for row, (_, domain, count, *_) in zip(client.batches.rows("nvidia"), NVIDIA_ROWS, strict=True):
        assert (row.job.output.num_frames, row.job.warnings) == (count + 1, [])
        assert client.actions(row.job).shape == (count, len(rows(1, domain)[0]))
    assert "9 unchanged" in reelq(*submit).out


@pytest.mark.parametrize("deployment", ["embedded"])
@pytest.mark.parametrize("mode", ["forward_dynamics", "inverse_dynamics"])
def test_the_cookbooks_calls_to_vllm_omni_get_its_answer(live, mode):
    frames, given = pixels(5, 50, 32), rows(4, "av")
    extra = dict(action_mode=mode, domain_name="av", action_chunk_size=4, image_size=256)
    extra |= dict(view_point="ego_view", guardrails=False)
    form = dict(prompt=" ", num_frames=5, fps=10, num_inference_steps=1, guidance_scale=1.0, seed=0)
    if mode == "forward_dynamics":
        extra, form, file = extra | {"action": given}, form | {"size": "50x32"}, image(frames[0])
    else:
        extra, file = extra | {"raw_action_dim": 9}, video(frames, rate=10)
    form["extra_params"] = json.dumps(extra)
    queued = live.http.post("/v1/videos", data=form, files={"input_reference": file}).json()
    assert (queued["size"], queued["num_frames"], queued["action"]) == ("48x32", 5, None)
    live.succeeded(queued)
    done = live.http.get(f"/v1/videos/{queued['id']}").json()
    data = done["action"].pop("data")
    described = dict(shape=[4, 9], dtype="float32", raw_action_dim=9, action_mode=mode, domain_id=1)
    assert (done["action"], np.shape(data)) == (described, (4, 9))
    assert (data == given) == bool(done["warnings"]) == (mode == "forward_dynamics")
    assert frames_of(live.http.get(f"/v1/videos/{done['id']}/content").content).shape[0] == 5
