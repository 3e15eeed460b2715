import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from reelq import __version__
from reelq.media.gate import check_clip

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
NOT_SHIPPED = {"tests", "training"}
ENV = {k: v for k, v in os.environ.items() if not k.startswith(("REELQ_", "PYTHON"))}


def copy_of_the_checkout(folder):
    """Builds start from a copy, so that no leftover in the checkout can fill a gap."""
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "*.mp4")
    return shutil.copytree(ROOT, folder / "source", ignore=leftovers)


def build(project, folder, *flags):
    """The wheel, which is made from the sdist."""
    command = [sys.executable, "-m", "build", *flags, "--outdir", folder, project]
    subprocess.run(command, check=True, cwd=folder, env=ENV)
    (built,) = folder.glob("*.whl")
    return built


class Venv:
    """An empty environment, and a folder outside the checkout in which its commands run."""

    def __init__(self, folder):
        venv.create(folder / "env", symlinks=True)
        self.bin, self.packages = folder / "env/bin", next(folder.glob("env/lib/*/site-packages"))
        self.work = folder / "work"
        self.work.mkdir()
        self.env = ENV | {"TMPDIR": str(self.work)}

    def pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--python", self.bin / "python", *arguments]
        subprocess.run(command, check=True, cwd=self.work, env=ENV)

    def lend_our_dependencies(self, more=""):
        """A .pth line leaves their own .pth files unread, ours among them."""
        (self.packages / "lent.pth").write_text(f"{sysconfig.get_path('purelib')}\n{more}")

    def run(self, program, *arguments, status=0):
        command = [self.bin / program, *arguments]
        done = subprocess.run(command, cwd=self.work, env=self.env, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    def origin(self):
        """The folder that `import reelq` loads."""
        return Path(self.run("python", "-c", "import reelq; print(*reelq.__path__)").stdout.strip())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return build(copy_of_the_checkout(folder), folder, "--no-isolation")


@pytest.fixture(scope="module")
def client_wheel(tmp_path_factory):
    """Of another version than `wheel`."""
    folder = tmp_path_factory.mktemp("client-wheel")
    copy = copy_of_the_checkout(folder)
    (copy / "__init__.py").write_text('__version__ = "99.0"\n')
    return build(copy / "reelq-client", folder)


def test_the_wheel_holds_every_source_file_and_nothing_else(wheel):
    folders = [path.parent for path in ROOT.glob("*/__init__.py")]
    files = [*ROOT.glob("*.py"), ROOT / "py.typed"]
    files += [path for f in folders if f.name not in NOT_SHIPPED for path in f.rglob("*.*")]
    source = {f"reelq/{path.relative_to(ROOT)}" for path in files if path.suffix != ".pyc"}
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == source


def test_the_installed_wheel_makes_a_clip_without_psycopg_or_uvloop(wheel, tmp_path):
    env = Venv(tmp_path)
    env.pip("install", "--no-deps", "--no-index", wheel)
    env.lend_our_dependencies("import sys; sys.modules.update(psycopg=None, uvloop=None)\n")
    assert env.origin() == env.packages / "reelq"
    flags = "--model random:tiny --device cpu --size 64x48 --num-frames 9 -o clip.mp4"
    env.run("reelq", "generate", "a ball", *flags.split())
    assert not check_clip(env.work / "clip.mp4", 64, 48, 9, 24)["blank"]
    assert list(env.work.glob("reelq*")) + list(env.work.glob(".reelq")) == []


@pytest.mark.parametrize("deployment", ["embedded"])
def test_the_client_alone_is_small_makes_a_dataset_and_says_what_it_lacks(live, tmp_path):
    copy, env = copy_of_the_checkout(tmp_path), Venv(tmp_path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in "init", "add --force .", "commit --quiet --no-gpg-sign --message=test":
        subprocess.run([*git, *command.split()], check=True, cwd=copy)
    url = f"git+{copy.as_uri()}#subdirectory=reelq-client"
    env.pip("install", "--constraint", ROOT / "constraints.txt", url)
    assert sum(path.stat().st_size for path in env.packages.rglob("*")) < 60e6
    installed = {path.name.lower() for path in env.packages.iterdir()}
    assert "httpx" in installed and not installed & {"torch", "celery", "sqlalchemy", "psycopg"}

    env.env["REELQ_URL"] = live.url
    (env.work / "rows.csv").write_bytes("prompt\nun carré bleu\na red ball\n".encode("cp1252"))
    flags = "--name light --size 32x32 --num-frames 5 --num-inference-steps 2"
    env.run("reelq", "submit", "rows.csv", *flags.split())
    env.run("reelq", "batch", "watch", "light")
    env.run("reelq", "export", "light", "clips", "--include-flagged")
    assert len(list(env.work.glob("clips/**/*.mp4"))) == 2

    assert "`pip install .`" in env.run("reelq", "serve", "demo", status=1).stderr
    assert "has no keys" in env.run("reelq", "keys", "list", status=1).stderr
    with_splits = env.run("reelq", "export", "light", "split", "--split", "val=0.5", status=1)
    assert "pip install 'reelq-client[parquet]'" in with_splits.stderr
    env.run("reelq", "batch", "delete", "light", "--yes")


def test_the_two_distributions_leave_each_other_whole(wheel, client_wheel, tmp_path):
    names = [set(zipfile.ZipFile(each).namelist()) for each in (wheel, client_wheel)]
    assert not names[0] & names[1], "so the order of installing and uninstalling cannot matter"
    env = Venv(tmp_path)
    env.pip("install", "--no-deps", "--no-index", "--no-compile", wheel, client_wheel)
    env.lend_our_dependencies()
    both = env.run("reelq", "--version")
    assert both.stdout == f"reelq {__version__}\n"
    assert "reelq-client 99.0 is installed but unused" in both.stderr

    (env.packages / "lent.pth").unlink()  # pip must not see our own reelq.
    env.pip("uninstall", "--yes", "reelq")
    env.lend_our_dependencies()
    alone = env.run("python", "-m", "reelq", "--version")
    assert (alone.stdout, alone.stderr) == ("reelq 99.0\n", "")

    # The finder of an editable install is asked only after site-packages.
    finder = next(Path(sysconfig.get_path("purelib")).glob("__editable__.reelq-*.pth"))
    env.lend_our_dependencies(finder.read_text())
    assert (env.origin() / "api").is_dir()
