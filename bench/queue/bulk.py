"""Times `reelq submit` of a large file, and how much it slows other clients meanwhile."""

import itertools
import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from statistics import median, quantiles

import sqlalchemy as sa

from ...client import Client
from ...jobs.db.tables import jobs
from ...jobs.fleet import pools
from ...jobs.queue import scheduling, transitions
from ...jobs.settings import Settings
from ...spec.batch import MAX_ROWS_A_CALL
from ...spec.errors import CannotServe
from ...spec.job import DEFAULT_POOL, Tenant
from ...spec.request import JobRequest
from .figures import Figure
from .sandbox import CARD, PROMPT, REPLICA, Sandbox, peak_megabytes, sandbox

_SHORT_ROWS_PER_LONG_ROW = 20
_CLAIMS = 100
_MAX_MEGABYTES = 300
_COLUMNS = "id status lane_id place pool priority tenant request work steps created_at"


def measure(settings: Settings, rows: int) -> list[Figure]:
    with (
        tempfile.TemporaryDirectory(prefix="reelq-") as folder,
        sandbox(settings) as box,
        sandbox(settings) as baseline,
    ):
        for deployment in box, baseline:
            pools.join(deployment.db, CARD, [REPLICA])
        url = box.serve("reelq", "api")
        [api] = box.processes
        with Client(url, api_key="") as client:
            short = _Submission(box, url, client, _write_short(Path(folder), rows))
            with sandbox(settings) as empty:
                bare = _bare_rate(box, empty)
            queued = client.batches.get("short").rows
            figures = [_single_jobs(short), *_memory(short, api, f"{queued:,} short rows")]
            for verb, call in ("pause", client.batches.pause), ("cancel", client.batches.cancel):
                figures += _pause_or_cancel(verb, call, box, baseline, queued)
            figures = _rate(short, queued, bare) + figures

            file = _write_long(Path(folder), rows // _SHORT_ROWS_PER_LONG_ROW)
            long = _Submission(box, url, client, file)
            what = f"a JSON array of {file.stat().st_size / 1e6:,.0f} MB, in {long.seconds:.0f} s"
            return figures + _memory(long, api, what)


class _Submission:
    """Runs one `reelq submit` to its end, and times single submissions while it runs."""

    def __init__(self, box: Sandbox, url: str, client: Client, file: Path) -> None:
        started = time.perf_counter()
        process = box.start("reelq", "submit", str(file), "--name", file.stem, "--url", url)
        self.megabytes = 0.0
        self.latencies: list[float] = []
        sending = False
        while process.poll() is None:
            self.megabytes = max(self.megabytes, peak_megabytes(process))
            # Start timing once rows arrive, since the server is idle while the file is read.
            sending = sending or any(batch.name == file.stem for batch in client.batches.list())
            if sending:
                self.latencies.append(_timed(lambda: client.submit(PROMPT)))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
        self.seconds = time.perf_counter() - started
        if process.returncode:
            raise CannotServe(f"reelq submit failed:\n{box.processes[process].read_text()[-2000:]}")


def _rate(run: _Submission, rows: int, bare: float) -> list[Figure]:
    rate = rows / run.seconds
    detail = f"{rows:,} rows in {run.seconds:.0f} s, reading and checking the file included"
    return [
        Figure("bulk submission", rate, "rows/s", detail, at_least=5000),
        Figure(
            "bulk rate over executemany",
            rate / bare,
            "x",
            f"bare {bare:,.0f} rows/s",
            at_least=0.25,
        ),
    ]


def _bare_rate(source: Sandbox, target: Sandbox) -> float:
    """Return the baseline: rows a second for plain inserts of the jobs into an empty table."""
    names = _COLUMNS.split()
    lane = scheduling.open_lane(target.db, DEFAULT_POOL, "bulk", "default", "short")
    columns = [sa.literal(lane) if name == "lane_id" else jobs.c[name] for name in names]
    page = sa.select(*columns).where(jobs.c.priority == "bulk").order_by(jobs.c.id)
    insert = f"INSERT INTO jobs ({', '.join(names)}) VALUES ({', '.join(['%s'] * len(names))})"
    count, seconds, after = 0, 0.0, ""
    while True:
        with source.db.connect() as connection:
            found = connection.execute(page.where(jobs.c.id > after).limit(MAX_ROWS_A_CALL))
            rows = [tuple(row) for row in found]
        if not rows:
            return count / seconds
        started = time.perf_counter()
        with target.db.transaction() as connection:
            connection.exec_driver_sql(insert, rows)
        seconds += time.perf_counter() - started
        count += len(rows)
        after = rows[-1][0]


def _single_jobs(run: _Submission) -> Figure:
    times = [1000 * seconds for seconds in run.latencies or [0]]
    p95 = quantiles(times, n=20, method="inclusive")[-1] if len(times) > 1 else times[0]
    detail = f"{len(run.latencies):,} jobs; median {median(times):.0f} ms, longest {max(times):.0f}"
    return Figure("single submission meanwhile, p95", p95, "ms", detail, at_most=250)


def _memory(run: _Submission, api: "subprocess.Popen[bytes]", what: str) -> list[Figure]:
    return [
        Figure("peak memory of submit", run.megabytes, "MB", what, at_most=_MAX_MEGABYTES),
        Figure("peak memory of the API", peak_megabytes(api), "MB", what, at_most=_MAX_MEGABYTES),
    ]


def _pause_or_cancel(
    verb: str, call: Callable[[str], object], box: Sandbox, baseline: Sandbox, rows: int
) -> list[Figure]:
    """Time the call that pauses or cancels the batch, and the claims that follow it."""
    answer = 1000 * _timed(lambda: call("short"))
    pairs = [(_claim_seconds(box), _claim_seconds(baseline)) for _ in range(_CLAIMS)]
    behind, alone = (1000 * median(times) for times in zip(*pairs, strict=True))
    detail = f"{behind:.2f} ms, and {alone:.2f} ms with no batch"
    return [
        Figure(f"{verb} of the batch", answer, "ms", f"{rows:,} rows queued", at_most=1000),
        Figure(f"claim after the {verb}", behind / alone, "x", detail, at_most=2),
    ]


def _claim_seconds(box: Sandbox) -> float:
    box.service.submit(JobRequest(prompt=PROMPT), Tenant())
    started = time.perf_counter()
    claim = scheduling.claim(box.db, REPLICA, {"layout": ""}, bulk_share=0.1)
    seconds = time.perf_counter() - started
    assert claim and claim.job.priority != "bulk"
    transitions.cancel(box.db, claim.job.id)
    return seconds


def _write_short(folder: Path, rows: int) -> Path:
    """Write rows without ids. That is the slower case, since derived ids arrive unsorted."""
    lines = (json.dumps({"prompt": f"{PROMPT}, take {number}"}) for number in range(rows))
    return _write(folder / "short.jsonl", (f"{line}\n" for line in lines))


def _write_long(folder: Path, rows: int) -> Path:
    """Write structured prompts of 10 kB, which is the size of NVIDIA's."""

    def item(number: int) -> str:
        subject = {f"detail_{part}": f"{PROMPT}, take {number}, part {part}." for part in range(19)}
        prompt = {"subjects": [subject] * 7, "background_setting": PROMPT}
        separator = "[" if number == 0 else ","
        return f"{separator}\n{json.dumps({'id': number, 'prompt': prompt})}"

    return _write(folder / "long.json", itertools.chain(map(item, range(rows)), ["]"]))


def _write(path: Path, pieces: Iterable[str]) -> Path:
    with path.open("w") as file:
        file.writelines(pieces)
    return path


def _timed(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
