import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from reelq.media.gate import check_clip

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NOT_SHIPPED = {"tests", "training"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist of a copy, so that no leftover in the checkout can fill a gap."""
    copy = tmp_path_factory.mktemp("wheel") / "source"
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "*.mp4")
    shutil.copytree(ROOT, copy, ignore=leftovers)
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", copy.parent, copy]
    subprocess.run(command, check=True, cwd=copy.parent)
    (built,) = copy.parent.glob("*.whl")
    return built


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    folders = [path.parent for path in ROOT.glob("*/__init__.py")]
    files = [*ROOT.glob("*.py"), ROOT / "py.typed"]
    files += [path for f in folders if f.name not in NOT_SHIPPED for path in f.rglob("*.*")]
    source = {f"reelq/{path.relative_to(ROOT)}" for path in files if path.suffix != ".pyc"}
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == source


def test_the_installed_wheel_makes_a_clip_without_psycopg_or_uvloop(wheel, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python, packages = tmp_path / "env/bin/python", next(tmp_path.glob("env/lib/*/site-packages"))
    install = ["--python", python, "install", "--no-deps", "--no-index", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    # Our dependencies are lent. A .pth line leaves their own .pth files unread, ours among them.
    (packages / "lent.pth").write_text(
        f"{sysconfig.get_path('purelib')}\n"
        "import sys; sys.modules.update(psycopg=None, uvloop=None)\n"
    )
    work = tmp_path / "work"
    work.mkdir()
    env = {k: v for k, v in os.environ.items() if not k.startswith(("REELQ_", "PYTHON"))}
    options = {"cwd": work, "env": env | {"TMPDIR": str(work)}, "check": True}

    where = [python, "-c", "import reelq; print(reelq.__file__)"]
    assert Path(
        subprocess.run(where, capture_output=True, text=True, **options).stdout
    ).is_relative_to(packages)
    flags = "--model random:tiny --device cpu --size 64x48 --num-frames 9 -o clip.mp4"
    subprocess.run([python.with_name("reelq"), "generate", "a ball", *flags.split()], **options)
    assert not check_clip(work / "clip.mp4", 64, 48, 9, 24)["blank"]
    assert list(work.glob("reelq*")) + list(work.glob(".reelq")) == []
