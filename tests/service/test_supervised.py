"""Workers as a supervisor or a scheduler runs them, and what a later migration does to them."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.service import MODEL, PATIENCE, SLOW, until

pytestmark = pytest.mark.slow

SBATCH = Path(__file__).parents[2] / "deploy/slurm/worker.sbatch"
LONG = SLOW | {"size": "64x64", "num_frames": 9, "num_inference_steps": 100}


def test_a_requeued_slurm_job_takes_over_its_name_and_its_job_and_exits_when_idle(new_site):
    site = new_site("cluster", lease_seconds=3600)
    first = site.start("--name", "slurm-42")
    assert "under the name slurm-42" in site.worker("--name", "slurm-42").refusal()

    job = site.running(site.submit(LONG))
    first.freeze()
    path = f"{Path(sys.executable).parent}:{site.env['PATH']}"
    env = site.env | {"PATH": path, "SLURM_JOB_ID": "42"}
    with subprocess.Popen([SBATCH, MODEL, "--exit-when-idle", "0"], env=env) as second:
        try:
            site.when(job, lambda job: job["attempts"] == 2)
            first.thaw()
            assert first.exit_status() == 1 and "under the name slurm-42" in first.log
            assert second.wait(PATIENCE) == 0
        finally:
            second.kill()
    assert site.outcomes(job) == ["failed", "succeeded"]
    assert site.http.get("/admin/workers").json() == {"data": [], "lost": [], "unserved": []}


def test_processes_stop_when_a_later_version_migrates_and_the_running_job_is_kept(new_site):
    site = new_site("cluster", grace_seconds=600)
    api, worker = site.api(), site.worker()
    api.ready(), worker.ready()
    running, waiting = site.running(site.submit(LONG)), site.submit()
    worker.ranks[0].suspend()  # This holds the job until both have noticed.
    site.sql("ALTER TABLE jobs ADD COLUMN later text")
    site.sql("UPDATE alembic_version SET version_num = '9999'")
    until(lambda: "running jobs have" in worker.log)
    worker.ranks[0].resume()
    for process in (api, worker):
        assert process.exit_status() == 1 and "is at schema 9999" in process.log
        assert "Traceback" not in process.log
    assert (site.outcomes(running), site.outcomes(waiting)) == (["succeeded"], [])
    assert site.sql("SELECT * FROM replicas") == []
