"""The bytes that a destination holds, found by their SHA-256, and the only code that removes any.

A file is a clip's because of its content, whatever its name. So clips may share their bytes or
trade their names, and an export that was killed halfway through moving them loses none.
"""

import shutil
import tarfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

from .destination import REMOVED, STAGING, Destination
from .scratch import Scratch

# A file has no `sha` once it has been staged, since it is about to be overwritten.
_SCHEMA = """
    CREATE TABLE files (path PRIMARY KEY, sha);
    CREATE INDEX files_by_content ON files (sha);
    CREATE TABLE members (sha, shard, name);
    CREATE INDEX members_by_content ON members (sha);
    CREATE INDEX members_by_shard ON members (shard);
"""
_MOST_OF_A_NAME = 50


class Holdings:
    """Knows the export's own files. Its methods may be called from several threads."""

    def __init__(self, destination: Destination, scratch: Scratch) -> None:
        self._destination, self._db = destination, scratch
        self._db.create(_SCHEMA)
        self.set_aside: set[str] = set()
        """The files that this run has put into the folder for removed files."""

    def look_at(self, path: str) -> str | None:
        """Note the file of that name as the export's own, if there is one. Returns its SHA-256."""
        sha = self.content_at(path) or self._destination.digest(path)
        if sha:
            self.note(path, sha)
        return sha

    def note(self, path: str, sha: str) -> None:
        self._db.run("REPLACE INTO files VALUES (?, ?)", path, sha)

    def note_member(self, sha: str, shard: str, name: str) -> None:
        self._db.run("INSERT INTO members VALUES (?, ?, ?)", sha, shard, name)

    def content_at(self, path: str) -> str | None:
        return self._db.text("SELECT sha FROM files WHERE path = ?", path)

    def owns(self, path: str) -> bool:
        return bool(self._db.value("SELECT 1 FROM files WHERE path = ?", path))

    def has(self, sha: str) -> bool:
        return bool(self.file_with(sha) or self.shard_with(sha))

    def file_with(self, sha: str) -> str | None:
        return self._db.text("SELECT path FROM files WHERE sha = ?", sha)

    def shard_with(self, sha: str) -> str | None:
        return self._db.text("SELECT shard FROM members WHERE sha = ?", sha)

    def files(self) -> Iterator[tuple[str, str | None]]:
        """The path and SHA-256 of each file that has not been set aside. They may be removed."""
        for path, sha in self._db.pages("files", "path", "sha"):
            if not path.startswith(f"{REMOVED}/"):
                yield path, sha

    def stage(self, path: str, *, keep: bool) -> None:
        """Give a file a second name in the staging folder, so that its first may be overwritten.

        With `keep`, readers of the dataset still find it under that name until then.
        """
        sha = self.content_at(path)
        assert sha
        staged = _staged(sha, path)
        self._destination.copy(path, staged)
        self.note(staged, sha)
        if keep:
            self._db.run("UPDATE files SET sha = NULL WHERE path = ?", path)
        else:
            self.delete(path)

    def put(self, sha: str, path: str) -> None:
        """Give a file with that content this name too."""
        if self.content_at(path) != sha:
            source = self.file_with(sha)
            assert source
            self._destination.copy(source, path)
            self.note(path, sha)

    def unpack(self, shard: str, shas: Collection[str], *, lasting: bool) -> None:
        """Copy these members of a shard into the staging folder.

        In a bucket they outlive this process only if they are `lasting`.
        """
        members = self._db.all("SELECT name, sha FROM members WHERE shard = ?", shard)
        needed = {name: sha for name, sha in members if sha in shas}
        if not needed:
            return
        with self.reading(shard) as tar:
            while needed and (member := tar.next()):
                if member.name in needed and (content := tar.extractfile(member)):
                    sha = needed.pop(member.name)
                    staged = _staged(sha, member.name)
                    # The name may be a link to an only copy, which a kill must not leave cut short.
                    draft = self._destination.local(f"{staged}.part")
                    with draft.open("wb") as copy:
                        shutil.copyfileobj(content, copy)
                    draft.replace(self._destination.local(staged))
                    if lasting:
                        self._destination.move(staged, staged)
                    self.note(staged, sha)

    def release(self, shard: str, staying: Collection[str]) -> None:
        """Prepare for a shard to be replaced by one that has only the `staying` contents."""
        query = """
            SELECT sha FROM members AS own WHERE shard = ?
                AND NOT EXISTS (SELECT 1 FROM members WHERE sha = own.sha AND shard != own.shard)
        """
        members = self._db.all(query, shard)
        self.unpack(shard, {sha for (sha,) in members} - set(staying), lasting=True)
        self._db.run("DELETE FROM members WHERE shard = ?", shard)

    def unstage(self, sha: str) -> None:
        """Delete the staged copies of a content that a shard now has."""
        for (path,) in self._db.all("SELECT path FROM files WHERE sha = ?", sha):
            if path.startswith(f"{STAGING}/"):
                self.delete(path)

    def delete(self, path: str) -> None:
        self._db.run("DELETE FROM files WHERE path = ?", path)
        self._destination.delete(path)

    def keep_a_copy(self, path: str, sha: str, name: str | None = None) -> None:
        """Copy a file into the folder for removed files, unless that has it."""
        query = "SELECT path FROM files WHERE sha = ? AND path LIKE ?"
        kept = self._db.text(query, sha, f"{REMOVED}/%")
        if kept is None:
            name = name or _short_name(path.removeprefix(f"{STAGING}/{sha[:32]}-"))
            kept = f"{REMOVED}/{sha[:12]}-{name}"
            self._destination.copy(path, kept)
            self.note(kept, sha)
        self.set_aside.add(kept)

    @contextmanager
    def reading(self, shard: str) -> Iterator[tarfile.TarFile]:
        # `ignore_zeros` also skips a damaged header, so that the samples behind it are still found.
        with (
            self._destination.open(shard) as file,
            tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar,
        ):
            yield tar


def _staged(sha: str, name: str) -> str:
    return f"{STAGING}/{sha[:32]}-{_short_name(name)}"


def _short_name(path: str) -> str:
    return PurePosixPath(path).name[-_MOST_OF_A_NAME:]
