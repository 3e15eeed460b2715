"""The bytes that a destination holds, found by their SHA-256, and the only code that removes any.

A file is a clip's because of its content, whatever its name. So clips may share their bytes or
trade their names, and an export that was killed halfway through moving them loses none.
"""

import shutil
import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import NamedTuple

from .destination import REMOVED, STAGING, Destination
from .samples import File
from .scratch import Scratch

# `files` has the loose files, and `members` those inside shards.
_SCHEMA = """
    CREATE TABLE files (path PRIMARY KEY, sha);
    CREATE INDEX files_by_content ON files (sha);
    CREATE TABLE members (sha, shard, name);
    CREATE INDEX members_by_content ON members (sha);
    CREATE INDEX members_by_shard ON members (shard);
"""
_MAX_NAME_CHARACTERS = 50


class KnownFile(NamedTuple):
    """A path that belongs to the export, and perhaps its content."""

    path: str
    sha256: str | None
    """None for a file that is about to be overwritten, or that a format's writer makes itself."""


class Holdings:
    """An index of the export's own files. Its methods may be called from several threads."""

    def __init__(self, destination: Destination, scratch: Scratch) -> None:
        self._destination, self._db = destination, scratch
        self._db.create(_SCHEMA)
        self.set_aside_paths: set[str] = set()
        """The files that this run has put into the folder for removed files."""

    def add(self, *files: File) -> None:
        """Record that these files exist, and are the export's own."""
        for file in files:
            self._db.run("REPLACE INTO files VALUES (?, ?)", file.path, file.sha256)

    def add_if_present(self, path: str) -> None:
        """Hash and add the file of that name, if there is one."""
        if sha := self.sha_at(path) or self._destination.digest(path):
            self.add(File(path, sha))

    def add_member(self, shard: str, member: File) -> None:
        self._db.run("INSERT INTO members VALUES (?, ?, ?)", member.sha256, shard, member.path)

    def sha_at(self, path: str) -> str | None:
        return self._db.text("SELECT sha FROM files WHERE path = ?", path)

    def owns(self, path: str) -> bool:
        return self._db.exists("SELECT 1 FROM files WHERE path = ?", path)

    def has(self, sha: str) -> bool:
        """Whether a file or a shard holds this content."""
        return bool(self.file_with(sha) or self.shard_with(sha))

    def file_with(self, sha: str) -> str | None:
        return self._db.text("SELECT path FROM files WHERE sha = ?", sha)

    def shard_with(self, sha: str) -> str | None:
        return self._db.text("SELECT shard FROM members WHERE sha = ?", sha)

    def files(self) -> Iterator[KnownFile]:
        """Yield each file that has not been set aside. The caller may remove them meanwhile."""
        for path, sha in self._db.pages("files", "path", "sha"):
            if not path.startswith(f"{REMOVED}/"):
                yield KnownFile(path, sha)

    def stage(self, path: str, *, keep: bool) -> None:
        """Give a file a second name in the staging folder, so that its first may be overwritten.

        With `keep`, readers of the dataset still find it under that name until then.
        """
        sha = self.sha_at(path)
        assert sha
        staged = _staged_path(sha, path)
        self._destination.copy(path, staged)
        self.add(File(staged, sha))
        if keep:
            self._db.run("UPDATE files SET sha = NULL WHERE path = ?", path)
        else:
            self.delete(path)

    def copy_to(self, file: File) -> None:
        """Make a file from another that has the same content, unless it is there already."""
        if self.sha_at(file.path) != file.sha256:
            source = self.file_with(file.sha256)
            assert source
            self._destination.copy(source, file.path)
            self.add(file)

    def unpack(self, shard: str, shas: Collection[str], *, durable: bool) -> None:
        """Copy these members of a shard into the staging folder.

        In a bucket they outlive this process only if they are `durable`.
        """
        members = self._db.all("SELECT name, sha FROM members WHERE shard = ?", shard)
        needed = {name: sha for name, sha in members if sha in shas}
        if not needed:
            return
        with self.open_shard(shard) as tar:
            for member in tar:
                content = tar.extractfile(member) if member.name in needed else None
                if content is None:
                    continue
                sha = needed.pop(member.name)
                staged = _staged_path(sha, member.name)
                # The name may be a link to an only copy, which a kill must not leave cut short.
                draft = self._destination.local(f"{staged}.part")
                with draft.open("wb") as copy:
                    shutil.copyfileobj(content, copy)
                draft.replace(self._destination.local(staged))
                if durable:
                    self._destination.move(staged, staged)
                self.add(File(staged, sha))
                if not needed:
                    break

    def release(self, shard: str, kept: Collection[str]) -> None:
        """Stage what only this shard holds and is not `kept`, before the shard is replaced."""
        query = """
            SELECT sha FROM members AS own WHERE shard = ?
                AND NOT EXISTS (SELECT 1 FROM members WHERE sha = own.sha AND shard != own.shard)
        """
        members = self._db.all(query, shard)
        self.unpack(shard, {sha for (sha,) in members} - set(kept), durable=True)
        self._db.run("DELETE FROM members WHERE shard = ?", shard)

    def unstage(self, sha: str) -> None:
        """Delete the staged copies of a content that a shard now has."""
        for (path,) in self._db.all("SELECT path FROM files WHERE sha = ?", sha):
            if path.startswith(f"{STAGING}/"):
                self.delete(path)

    def delete(self, path: str) -> None:
        self._db.run("DELETE FROM files WHERE path = ?", path)
        self._destination.delete(path)

    def set_aside(self, file: File, name: str | None = None) -> None:
        """Copy a file into the folder for removed files, unless that has its content."""
        path, sha = file
        query = "SELECT path FROM files WHERE sha = ? AND path LIKE ?"
        copy = self._db.text(query, sha, f"{REMOVED}/%")
        if copy is None:
            name = name or _short_name(path.removeprefix(f"{STAGING}/{sha[:32]}-"))
            copy = f"{REMOVED}/{sha[:12]}-{name}"
            self._destination.copy(path, copy)
            self.add(File(copy, sha))
        self.set_aside_paths.add(copy)

    @contextmanager
    def open_shard(self, shard: str) -> Iterator[tarfile.TarFile]:
        # `ignore_zeros` also skips a damaged header, so that the samples behind it are still found.
        with (
            self._destination.open(shard) as file,
            tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar,
        ):
            yield tar


def _staged_path(sha: str, name: str) -> str:
    return f"{STAGING}/{sha[:32]}-{_short_name(name)}"


def _short_name(path: str) -> str:
    return PurePosixPath(path).name[-_MAX_NAME_CHARACTERS:]
