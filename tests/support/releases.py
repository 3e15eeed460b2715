"""The code of earlier releases, from the repository's history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest


def unpack_release(commit, folder):
    """Unpack a release into `folder`, and return the setting that makes a command run it."""
    root = Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", commit], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {commit}; fetch the whole history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "reelq", filter="data")
    return {"PYTHONPATH": folder}
