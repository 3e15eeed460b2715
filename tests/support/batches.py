"""A batch on a real database, with the test in the place of the workers."""

import dataclasses
import hashlib
import io
import json

from reelq.jobs.batches.service import BatchService
from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from reelq.jobs.upkeep import retention
from reelq.spec.batch import NewBatch, NewRows, RowFilter
from reelq.spec.job import Failure, Tenant
from reelq.spec.review import Clips, Scores

from .api import listening
from .queues import OUTPUT, result_at

DAY = 86400
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000\n"


def rows(count, start=0, **fields):
    return [{"id": n, "prompt": f"A robot, take {n}", **fields} for n in range(start, count)]


class Bench:
    """The batch called "b", and a replica."""

    def __init__(self, queue, tenant=None, with_replica=True, **new):
        self.queue, self.service = queue, BatchService(queue.service)
        self.tenant = tenant or Tenant()
        self.replica = queue.join() if with_replica else None
        self.service.open(self.tenant.name, NewBatch(name="b", **new))

    def take(self, rows, dry_run=False, **defaults):
        """Send rows, and return those of the answer's figures that are not 0."""
        new = NewRows(rows=rows, defaults=defaults, dry_run=dry_run)
        return {
            name: value for name, value in self.service.add_rows(self.tenant, "b", new) if value
        }

    def add(self, rows, **defaults):
        """Send rows, and return how many were added, changed and unchanged."""
        taken = self.take(rows, **defaults)
        return tuple(taken.get(name, 0) for name in ("added", "changed", "unchanged"))

    def do(self, verb, *arguments):
        """Call a method of the batch service on this batch."""
        return getattr(self.service, verb)(self.tenant.name, "b", *arguments)

    def retry(self, reseed=False):
        return self.service.retry(self.tenant, "b", reseed)

    def review(self, verb, *clips):
        """Review clips, each an id or a dict, and return the answer's figures that are not 0."""
        named = Clips(clips=[clip if isinstance(clip, dict) else {"id": clip} for clip in clips])
        answer = self.service.review(self.tenant, "b", verb, named)
        return answer.model_dump(exclude_defaults=True)

    def score(self, *scores):
        """Give the first rows these scores. None leaves a row unscored."""
        pairs = zip(self.rows(), scores, strict=False)
        clips = [
            {"job_id": row.job_id, "score": score} for row, score in pairs if score is not None
        ]
        self.do("score", Scores(clips=clips, model="a-judge"))

    def rows(self, **only):
        return self.do("rows", RowFilter(**only), 10_000, None, "http://127.0.0.1").data

    def counts(self):
        """Return the counts that are not 0, after checking them against the rows themselves."""
        counts = {status: count for status, count in self.do("get").counts if count}
        statuses = [row.status for row in self.rows()]
        assert counts == {status: statuses.count(status) for status in statuses}
        return counts

    def age(self):
        """Make the batch's completion lie far back."""
        self.queue.sql("UPDATE batches SET completed_at = '2000-01-01 00:00:00'")

    def expire(self):
        """Let retention have the batch, and return how many jobs it deleted."""
        self.age()
        return retention.retire(self.queue.db, DAY)

    def run(self, *endings):
        """End the next jobs: each "ok", "blank", "frozen", or the code of a failure."""
        for ending in endings:
            self.end(self.queue.claim(self.replica), ending)

    def end(self, claim, ending="ok", fidelity=None, **more_files):
        """End a claimed job as `run` does, with `more_files` as further artifacts by name.

        The ending "no video" gives only those.
        """
        db, job = self.queue.db, claim.job
        if ending not in ("ok", "blank", "frozen", "no video"):
            failure = Failure(code=ending, message=f"It was {ending}")
            return transitions.fail(db, claim.ticket, failure, 1.0, None)
        recipe = recipe_of(db, self.queue.service.texts, claim)
        key, clip = f"{claim.ticket.prefix}mp4", clip_of(json.loads(job.request))
        self.queue.store.put(key, io.BytesIO(clip), "video/mp4")
        output = OUTPUT | {"sha256": hashlib.sha256(clip).hexdigest(), "bytes": len(clip)}
        output["num_frames"] = json.loads(job.request).get("num_frames", 9)
        output["fps"] = json.loads(job.request).get("fps", 24)
        output["checks"] = {"blank": ending == "blank", "frozen": ending != "ok"}
        if fidelity is not None:
            output["fidelity"] = dict(score=fidelity, edges=fidelity, motion=None, worst_frame=0)
        result = dataclasses.replace(result_at(key, output), warnings=list(recipe.warnings))
        if ending == "no video":
            result = dataclasses.replace(result, artifacts={}, output=None)
        for name, content in more_files.items():
            key, digest = f"{claim.ticket.prefix}{name}.mp4", hashlib.sha256(content).hexdigest()
            self.queue.store.put(key, io.BytesIO(content), "video/mp4")
            file = dict(key=key, sha256=digest, bytes=len(content), content_type="video/mp4")
            result.artifacts[name] = file
        return transitions.complete(db, claim.ticket, result, 1.0)


def outputs(count, per_row, **fields):
    """Return `count` rows with `per_row` outputs each."""
    return [row | {"output_index": n} for row in rows(count, **fields) for n in range(per_row)]


def clip_of(request):
    """Return bytes that tell which request they were made for."""
    return f"clip of {request['prompt']} with seed {request['seed']}".encode()


def serving(queue):
    """Serve the queue's API on loopback in this process, as a context that gives its URL."""
    return listening(queue.service)
