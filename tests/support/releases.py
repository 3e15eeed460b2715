"""Runs the commands of an earlier release, from the project's own history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

RELEASE_1, RELEASE_2 = "24ef206", "1f55ad1"


def checked_out(commit, tmp_path_factory):
    """The setting that makes a site's command run that commit."""
    root = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", commit], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit}; fetch the whole history")
    folder = tmp_path_factory.mktemp(commit)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "reelq", filter="data")
    return {"PYTHONPATH": folder}


def command(site, *arguments, status=0, **settings):
    running = site.run(*arguments, **settings)
    assert running.exit_status() == status, running.log
    return running.log


def start(site, **release):
    """The processes of the deployment, once they are ready."""
    if not site.servers:
        return [site.serve(**release).ready()]
    command(site, "migrate", **release)
    api = site.run("api", "--port", site.port, **release).ready()
    return [api, site.worker(**release).ready()]
