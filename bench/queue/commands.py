"""Times each command on a batch and on one ten times as large, and notes its peak memory."""

import hashlib
import io
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...jobs.db.tables import batch_rows, batches, jobs
from ...jobs.fleet import pools
from ...jobs.settings import Settings
from ...spec.errors import CannotServe
from ...spec.request import JobRequest
from ...spec.resolve import resolve
from .figures import Figure
from .sandbox import CARD, PROMPT, REPLICA, Sandbox, peak_megabytes, sandbox

_JOBS_PER_TRANSACTION = 1000


class _Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(settings: Settings, rows: int) -> list[Figure]:
    small, large = (dict(_run_all(settings, count)) for count in (rows // 10, rows))
    figures = []
    for name, cost in large.items():
        times = f"{cost.seconds:.1f} s, and {small[name].seconds:.1f} s for {rows // 10:,} rows"
        figures += [
            Figure(f"{name}: time", cost.seconds / small[name].seconds, "x", times, at_most=12),
            Figure(f"{name}: peak memory", cost.megabytes, "MB", f"{rows:,} rows", at_most=200),
        ]
    return figures


def _run_all(settings: Settings, rows: int) -> Iterator[tuple[str, _Cost]]:
    """Take a batch from its submission to its deletion."""
    with tempfile.TemporaryDirectory(prefix="reelq-") as name, sandbox(settings) as box:
        pools.join(box.db, CARD, [REPLICA])
        folder, url = Path(name), box.serve("reelq", "api")
        prompts, scores = folder / "prompts.csv", folder / "scores.csv"
        lines = (f"{number},{PROMPT} {number},{number % 10}\n" for number in range(rows))
        prompts.write_text("id,prompt,scene\n" + "".join(lines))
        scores.write_text("id,score\n" + "".join(f"{n},{n % 100}\n" for n in range(rows)))

        def run(*arguments: object) -> _Cost:
            return _run(box, *map(str, arguments), "--url", url)

        submit, export = ("submit", prompts, "--name", "b"), ("export", "b", folder / "clips")
        yield "submit", run(*submit)
        _finish_all(box)
        yield "submit --dry-run", run(*submit, "--dry-run")
        yield "submit, unchanged", run(*submit)
        yield "batch status", run("batch", "status", "b")
        yield "batch score", run("batch", "score", "b", scores)
        yield "batch rows", run("batch", "rows", "b")
        yield "batch rows --json", run("batch", "rows", "b", "--json")
        yield "export", run(*export)
        yield "export --best --split", run(*export, "--best", 1, "--split", "val=0.1")
        yield "export, webdataset", run("export", "b", folder / "shards", "--format", "webdataset")
        yield "batch reject --below", run("batch", "reject", "b", "--below", 50)
        yield "export, half rejected", run(*export)
        yield "batch accept --where", run("batch", "accept", "b", "--where", "scene=1")
        yield "batch reseed --file", run("batch", "reseed", "b", "--file", scores, "--all")
        prompts.write_text(f"id,prompt\n0,{PROMPT}\n")
        yield "submit --prune", run(*submit, "--prune")
        yield "batch delete", run("batch", "delete", "b", "--yes")


def _run(box: Sandbox, *arguments: str) -> _Cost:
    started, megabytes = time.perf_counter(), 0.0
    process = box.start("reelq", *arguments)
    while process.poll() is None:
        megabytes = max(megabytes, peak_megabytes(process))
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.05)
    if process.returncode:
        raise CannotServe(
            f"reelq {arguments[0]} failed:\n{box.processes[process].read_text()[-2000:]}"
        )
    return _Cost(time.perf_counter() - started, megabytes)


def _finish_all(box: Sandbox) -> None:
    """Stand in for the workers: give every job a file of a few bytes, and a real job's record."""
    recipe = resolve(JobRequest(prompt=PROMPT), CARD)
    provenance: dict[str, Any] = {
        "model": CARD.name,
        "revision": None,
        "layout": "single",
        "gpus": 1,
        "device": "cuda",
        "dtype": "bfloat16",
        "checks": [],
        "versions": {},
    }
    shown = recipe.model_dump(include={"width", "height", "num_frames", "fps"})
    shown["checks"] = {}
    update = jobs.update().where(jobs.c.id == sa.bindparam("job"))
    update = update.values(status="succeeded", recipe=recipe.model_dump_json())
    update = update.values(provenance=provenance, finished_at=jobs.c.created_at)
    with box.db.transaction() as connection:
        job_ids = connection.scalars(sa.select(jobs.c.id)).all()
        connection.execute(batch_rows.update().values(outcome="succeeded"))
        connection.execute(batches.update().values(succeeded=len(job_ids)))
    for start in range(0, len(job_ids), _JOBS_PER_TRANSACTION):
        results = []
        for job_id in job_ids[start : start + _JOBS_PER_TRANSACTION]:
            key, clip = f"jobs/{job_id}.mp4", job_id.encode()
            box.service.store.put(key, io.BytesIO(clip), "video/mp4")
            output = shown | {"sha256": hashlib.sha256(clip).hexdigest(), "bytes": len(clip)}
            results.append({"job": job_id, "output_key": key, "output": output})
        with box.db.transaction() as connection:
            connection.execute(update, results)
