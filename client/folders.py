"""Packs a folder into one file, so that it can be uploaded."""

import itertools
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..spec.errors import InvalidRequest
from ..spec.frames import FRAME_SUFFIXES, frames_in_order

_UNIX = 3


def frames_in(folder: Path) -> list[str]:
    """Return the names of a folder's frames in order. Raise InvalidRequest if one is missing."""
    return frames_in_order(path.name for path in folder.iterdir() if not path.is_dir())


def has_frames(folder: Path) -> bool:
    """Whether a folder has several numbered pictures or arrays. They may yet have a gap."""
    numbered = (path for path in folder.glob("*[0-9]*") if path.suffix.lower() in FRAME_SUFFIXES)
    return len(list(itertools.islice(numbered, 2))) == 2


def files_in(folder: Path) -> list[str]:
    """Return the paths of all files in and below a folder, apart from hidden ones."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    names = [path.as_posix() for path in paths]
    shown = sorted(name for name in names if "/." not in f"/{name}")
    if not shown:
        raise InvalidRequest("The folder has no file")
    return shown


@contextmanager
def as_one_file(path: Path, members: Callable[[Path], list[str]] = frames_in) -> Iterator[Path]:
    """Yield a file's own path, or that of a temporary ZIP with the `members` of a folder."""
    if not path.is_dir():
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="reelq-folder-") as scratch:
        archive = Path(scratch, "folder.zip")
        zip_folder(path, members(path), archive)
        yield archive


def zip_folder(folder: Path, names: Iterable[str], target: Path) -> None:
    """Write an uncompressed ZIP of some of a folder's files.

    It has no dates or owners, so the same files get the same id on every machine.
    """
    with zipfile.ZipFile(target, "w") as archive:
        for name in names:
            entry = zipfile.ZipInfo(name)
            entry.create_system, entry.file_size = _UNIX, (folder / name).stat().st_size
            with (folder / name).open("rb") as content, archive.open(entry, "w") as member:
                shutil.copyfileobj(content, member)
