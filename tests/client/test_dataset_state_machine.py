"""Random but seeded histories of a batch and its export, with interruptions anywhere."""

import contextlib
import hashlib
import itertools
import json
import random
import tarfile
from unittest import mock

import pytest

from reelq.client import Manifest, ReelqError, calls
from reelq.client.export.destination import Folder
from reelq.client.session import Session
from support.batches import clip_of
from support.readers import media_in

STEPS = 70
PROMPTS = [f"A robot in scene {number}" for number in range(5)]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def dying_after(count, owner, *methods):
    """From the `count`th call of these methods on, the process counts as dead."""
    made = itertools.count()

    def dying(method):
        def call(*arguments, **keywords):
            if next(made) >= count:
                raise Killed
            return method(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for name in methods:
            stack.enter_context(mock.patch.object(owner, name, dying(getattr(owner, name))))
        with contextlib.suppress(Killed):
            yield


def contents_of(folder):
    """The bytes of every clip anywhere in the folder, also inside shards."""
    found = {file.read_bytes() for file in folder.rglob("*.mp4")}
    for shard in folder.rglob("*.tar"):
        with tarfile.open(shard) as tar:
            found |= {tar.extractfile(one).read() for one in tar if one.name.endswith(".mp4")}
    return found


def samples_of(folder, format):
    """Each record of the dataset, with its split and the bytes of its clip."""
    if format != "webdataset":
        for line in (folder / "metadata.jsonl").read_text().splitlines():
            record = json.loads(line)
            yield record, record.get("split", "train"), (folder / record["file_name"]).read_bytes()
    for shard in folder.glob("*.tar"):
        with tarfile.open(shard) as tar:
            for name in (name for name in tar.getnames() if name.endswith(".json")):
                record = json.load(tar.extractfile(name))
                clip = tar.extractfile(record["file_name"]).read()
                yield record, shard.name.partition("-")[0], clip


class History:
    def __init__(self, bench, client, folder, format, seed):
        self.bench, self.client, self.folder, self.format = bench, client, folder, format
        self.random = random.Random(seed)
        # Rows with one prompt and one seed are twins, whose clips have the same bytes.
        self.file = {n: {"id": n, "prompt": PROMPTS[n // 2], "seed": 100, "n": n} for n in range(5)}
        self.reviews, self.seeds, self.clips = {}, {}, {}

    def submit(self):
        manifest = Manifest(self.file.values(), num_outputs=2, num_frames=61)
        self.client.batches.submit("b", manifest, prune=self.random.random() < 0.5)

    def killed_submit(self):
        with (
            mock.patch.object(calls, "MAX_ROWS_A_CALL", 3),
            dying_after(self.random.randrange(4, 16), Session, "call"),
        ):
            self.submit()

    def edit(self):
        number = self.random.randrange(6)
        row = self.file.setdefault(number, {"id": number, "prompt": PROMPTS[0], "seed": 100})
        row["n"] = number
        match self.random.randrange(4):
            case 0 if len(self.file) > 2:
                del self.file[number]
            case 1:
                row["take"] = self.random.randrange(3)
            case _:
                row["prompt"] = self.random.choice(PROMPTS)
        self.submit()

    def render(self):
        self.bench.run(*["ok"] * min(self.bench.do("get").unfinished, self.random.choice([2, 99])))

    def retention(self):
        self.bench.run(*["ok"] * self.bench.do("get").unfinished)
        self.bench.do("close")
        self.bench.expire()

    def reseed(self):
        for row in self.some_rows(2):
            self.client.batches.reseed("b", row)
            if row.job:
                del self.seeds[self.clips[row.first_job_id][:3]]

    def score(self):
        for row in self.some_rows(8):
            score = self.random.randrange(100)
            self.client.batches.score("b", [{"job_id": row.job_id, "score": score}])
            self.review_of(row)["score"] = score

    def decide(self):
        for row in self.some_rows(1):
            decision = self.random.choice(["reject", "reject", "accept"])
            getattr(self.client.batches, decision)("b", row)
            self.review_of(row)["decision"] = f"{decision}ed"

    def export(self):
        flags = {
            "best": self.random.choice([None, None, 1]),
            "split": self.random.choice([None, {"val": 0.3}, {"val": 0.5, "test": 0.2}]),
            "reset_flags": self.random.random() < 0.5,
        }
        if self.format == "webdataset":
            flags["shard_size"] = 4
        else:
            patterns = None, "{n}-{output_index}", "{output_index}-{n}", "{seed}/{row_number}"
            flags["name_pattern"] = self.random.choice(patterns)
        try:
            done = self.client.batches.export("b", self.folder, format=self.format, **flags)
        except ReelqError as error:
            assert "clips has a score" in error.message
        else:
            self.check_dataset(done)

    def killed_export(self):
        with dying_after(self.random.randrange(25), Folder, "move", "delete"):
            self.export()

    def some_rows(self, count):
        ended = [r for r in self.client.batches.rows("b") if r.status in ("succeeded", "deleted")]
        return self.random.sample(ended, min(count, len(ended)))

    def review_of(self, row):
        return self.reviews.setdefault(self.clips[row.first_job_id], {})

    def on_the_server(self):
        jobs = self.bench.queue.sql("SELECT request FROM jobs WHERE status = 'succeeded'")
        return {clip_of(json.loads(request)) for (request,) in jobs}

    def check_batch(self):
        """A clip is its row, its output and its request, and keeps its review and its seed."""
        for row in self.bench.rows():
            if row.job:
                request = row.job.request
                clip = row.id, row.output_index, request["prompt"], request["seed"]
                assert self.clips.setdefault(row.first_job_id, clip) == clip
            clip = self.clips[row.first_job_id]
            review = self.reviews.get(clip, {})
            assert row.decision == review.get("decision")
            assert (row.verdict and row.verdict.score) == review.get("score")
            earlier = (*clip[:3], self.seeds.get(clip[:3], clip[3]))
            assert earlier == clip or self.reviews[earlier]["decision"] == "rejected"
            self.seeds[clip[:3]] = clip[3]

    def check_dataset(self, done):
        samples, sides = [*samples_of(self.folder, self.format)], {}
        assert len({record["row_number"] for record, _, _ in samples}) == len(samples) == done.clips
        for record, split, clip in samples:
            assert clip == clip_of(record)
            assert sides.setdefault(record["prompt"], split) == split
            review = self.reviews.get(self.clips[record["first_job_id"]], {})
            assert review.get("decision") != "rejected"
        sums = (self.folder / "SHA256SUMS").read_text().splitlines()
        assert {line[66:]: line[:64] for line in sums} == {
            file.relative_to(self.folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
            for file in media_in(self.folder)
        }
        with_lists = {file.name.split(".")[0].split("-")[0] for file in self.folder.iterdir()}
        assert with_lists & {"val", "test"} <= {*sides.values()}


@pytest.mark.parametrize(
    ("database", "format", "seed"),
    [
        ("postgres", "videofolder", 0),
        ("sqlite", "webdataset", 1),
        *(
            pytest.param("sqlite", format, seed, marks=pytest.mark.slow)
            for seed in range(2, 5)
            for format in ("videofolder", "webdataset", "cosmos-sft")
        ),
    ],
)
def test_no_history_loses_an_only_copy_or_a_review_or_splits_a_scene(
    bench, client, tmp_path, format, seed
):
    history = History(bench, client, tmp_path / "out", format, seed)
    weights = {"submit": 2, "killed_submit": 1, "edit": 3, "render": 5, "retention": 2}
    weights |= {"reseed": 2, "score": 2, "decide": 2, "export": 4, "killed_export": 4}
    for step in ["submit", *history.random.choices([*weights], [*weights.values()], k=STEPS)]:
        before = contents_of(history.folder)
        getattr(history, step)()
        history.check_batch()
        if "export" in step:
            assert before - history.on_the_server() <= contents_of(history.folder)
    history.export()
