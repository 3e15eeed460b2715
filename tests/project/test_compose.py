"""No container runs here: Compose resolves the file, and its commands run as plain processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from reelq.jobs.settings import Settings
from support import programs
from support.api import bearer, refusal
from support.servers import free_port
from support.service import until

COMPOSE = Path(__file__).parents[2] / "docker-compose.yml"
KEY, SECRET = "a-long-random-text", "the-stores-own"


def config(**variables):
    command = [programs.find("docker-compose"), "--file", COMPOSE, "--env-file", os.devnull]
    command += ["--profile", "cpu", "config", "--format", "json"]
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    resolved = config(REELQ_ADMIN_KEY=KEY, REELQ_STORE_SECRET=SECRET, HF_TOKEN="hf_token")
    assert resolved.returncode == 0, resolved.stderr
    return json.loads(resolved.stdout)["services"]


@pytest.mark.parametrize(
    ("given", "missing"),
    [("REELQ_ADMIN_KEY", "REELQ_STORE_SECRET"), ("REELQ_STORE_SECRET", "REELQ_ADMIN_KEY")],
)
def test_it_does_not_start_without_both_secrets(given, missing):
    refused = config(**{given: KEY})
    assert refused.returncode != 0 and missing in refused.stderr


def test_only_the_api_holds_the_admin_key(services):
    assert [name for name, service in services.items() if KEY in json.dumps(service)] == ["api"]


def test_only_the_api_and_the_store_are_published_and_only_on_loopback(services):
    published = {
        name: f"http://{port['host_ip']}:{port['published']}"
        for name, service in services.items()
        for port in service.get("ports", ())
    }
    assert published == {"api": "http://127.0.0.1:8000", "store": "http://127.0.0.1:8333"}
    assert services["api"]["environment"]["REELQ_STORAGE_PUBLIC_URL"] == published["store"]


def test_every_setting_exists_and_the_stores_keys_match(services):
    known = {f"REELQ_{name.upper()}" for name in Settings.model_fields}
    for name in ("migrate", "api", "worker", "worker-cpu"):
        env = services[name]["environment"]
        assert {variable for variable in env if variable.startswith("REELQ_")} <= known
        assert env.items() >= services["store"]["environment"].items()


def test_the_store_takes_every_flag_that_it_is_given(services):
    usage = subprocess.run([programs.find("weed"), "server", "-h"], capture_output=True, text=True)
    known = set((usage.stdout + usage.stderr).split())
    assert {flag.partition("=")[0] for flag in services["store"]["command"][1:]} <= known


def test_its_commands_and_settings_make_a_clip_that_plays_from_the_host(
    services, new_site, seaweed
):
    site = new_site("cluster")
    database, redis = site.env.pop("REELQ_DATABASE_URL"), site.env.pop("REELQ_REDIS_URL")
    # Only addresses change. The store gets two names, as it has inside and outside the network.
    outside = f"http://localhost:{seaweed.port}"
    here = {
        "postgresql://reelq:reelq@postgres:5432/reelq": database,
        "redis://redis:6379/0": redis,
        "http://store:8333": seaweed.endpoint,
        "http://127.0.0.1:8333": outside,
        "s3://reelq/": f"s3://{seaweed.BUCKET}/compose-{free_port()}/",
        "0.0.0.0": "127.0.0.1",
        "8000": str(site.port),
        SECRET: seaweed.env["AWS_SECRET_ACCESS_KEY"],
    }
    site.env = {k: v for k, v in site.env.items() if not k.startswith(("REELQ_", "AWS_"))}

    def local(text):
        for theirs, ours in here.items():
            text = text.replace(theirs, ours)
        return text

    def run(name, *more):
        env = {variable: local(value) for variable, value in services[name]["environment"].items()}
        return site.run(*map(local, services[name]["command"]), *more, **env)

    assert run("migrate").exit_status() == 0
    run("api").ready()
    _, _, *check = services["api"]["healthcheck"]["test"]
    subprocess.run([sys.executable, *map(local, check)], check=True)
    gpu_worker = run("worker")
    run("worker-cpu").ready()
    assert "needs an NVIDIA GPU" in gpu_worker.refusal()
    until(lambda: site.http.get("/health").is_success)

    refusal(site.http.get("/jobs"), 401)
    site.http.headers.update(bearer(KEY))
    output = site.succeeded(site.submit())["output"]
    del site.http.headers["Authorization"]
    assert output["url"].startswith(outside)
    assert len(site.http.get(output["url"]).raise_for_status().content) == output["bytes"]
