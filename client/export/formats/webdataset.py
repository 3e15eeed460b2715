"""WebDataset: tar shards in which a clip, its record and its prompt share a name.

`datasets` takes a dataset's members and columns from its first five samples. So every sample has
every member, if only as an empty file, and every column has a value.
"""

import hashlib
import io
import re
import tarfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, NamedTuple

from ....spec.job import VIDEO
from ..columns import Columns
from ..destination import new_draft
from ..samples import (
    SPLITS,
    UNDECODED,
    File,
    Sample,
    is_attachment,
    label_of,
    parse_sample,
    to_json,
)
from .writer import FormatWriter, Workspace

# `datasets` tells the shards from the lists beside them, and their splits, by this name.
_SHARD = re.compile(rf"({'|'.join(SPLITS)})-([0-9]{{6,}})\.tar")
_CONTENTS = ".reelq-shards"
"""The folder with each shard's records under its SHA-256, so an unchanged one is not unpacked."""
_SHA256_OF_NOTHING = hashlib.sha256().hexdigest()


class _Shard(NamedTuple):
    sha256: str
    is_ours: bool
    """False for a file that has no sample of this name's split and group."""
    is_undamaged: bool
    fingerprint: str | None = None
    """The hash of its list under `_CONTENTS`, if it has one."""


class WebDataset(FormatWriter):
    has_loose_files = False

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.rows_per_group = workspace.shard_size
        self._shards: dict[str, _Shard] = {}
        self._written: set[str] = set()

    def listed(self) -> Iterator[Sample]:
        names = [name for name in self._destination.names() if _SHARD.fullmatch(name)]
        digests = self._scratch.map(self._destination.digest, names)
        for name, sha in zip(names, digests, strict=True):
            contents = self._destination.read(f"{_CONTENTS}/{sha}")
            samples = list(filter(None, map(parse_sample, contents.split(b"\n"))))
            is_undamaged = True
            if not samples:
                samples, is_undamaged = self._inspect(name)
            samples = [sample for sample in samples if self._shard_of(sample) == name]
            fingerprint = hashlib.sha256(contents).hexdigest() if contents else None
            self._shards[name] = _Shard(str(sha), bool(samples), is_undamaged, fingerprint)
            self._add_members(name, samples)
            yield from samples

    def prepare(self, columns: Columns, samples: Iterable[Sample], names: Iterable[str]) -> None:
        super().prepare(columns, samples, names)
        kinds: Counter[tuple[str, str]] = Counter()
        total = 0
        for sample in samples:
            kinds.update((artifact, file.suffix) for artifact, file in sample.files.items())
            total += 1
        self._lacked_by_some = {kind for kind, count in kinds.items() if count < total}
        self._endings = sorted(self._ending_of(*kind) for kind in kinds)

    def path_of(self, sample: Sample, artifact: str, suffix: str, name: str | None) -> str:
        return sample.default_name + self._ending_of(artifact, suffix)

    def write(self, group: int, samples: list[Sample]) -> list[File]:
        by_shard = defaultdict(list)
        for sample in samples:
            by_shard[self._shard_of(sample)].append(sample)
        for name, shard_samples in by_shard.items():
            lines = [self._document(sample) for sample in shard_samples]
            # The last line makes a shard count as changed when it needs other empty members.
            lines.append(to_json(self._endings).encode())
            contents, old = b"\n".join(lines), self._shards.get(name)
            if old is None or old.fingerprint != hashlib.sha256(contents).hexdigest():
                self._replace(name, shard_samples, contents)
        self._written.update(by_shard)
        return [File(name, self._shards[name].sha256) for name in sorted(by_shard)]

    def finish(self) -> list[File]:
        return []

    def clean_up(self) -> None:
        for name, shard in self._shards.items():
            if shard.is_ours and name not in self._written:
                self._release(name, kept=set())
                self._destination.delete(name)
        current = {f"{_CONTENTS}/{self._shards[name].sha256}" for name in self._written}
        for name in set(self._destination.names(_CONTENTS)) - current:
            self._destination.delete(name)

    def _ending_of(self, artifact: str, suffix: str) -> str:
        if artifact == VIDEO:
            return suffix
        # `datasets` would decode a file of labels, and force it into the form of the first five.
        stays_bytes = is_attachment(artifact) or (artifact, suffix) in self._lacked_by_some
        return f".{label_of(artifact)}{suffix}{UNDECODED if stays_bytes else ''}"

    def _shard_of(self, sample: Sample) -> str:
        return f"{sample.split}-{self.group_of(sample.row_number):06d}.tar"

    def _document(self, sample: Sample) -> bytes:
        return to_json(self._columns.without_nulls(sample)).encode()

    def _add_members(self, shard: str, samples: list[Sample]) -> None:
        for sample in samples:
            for file in sample.files.values():
                self._holdings.add_member(shard, file)

    def _inspect(self, shard: str) -> tuple[list[Sample], bool]:
        """Return a shard's samples whose clips are intact, and whether it is free of damage."""
        samples, digests, is_whole = [], {}, False
        with suppress(tarfile.TarError), self._holdings.open_shard(shard) as tar:
            for member in tar:
                with _open(tar, member) as file:
                    if member.name.partition(".")[2] == "json":
                        samples.append(parse_sample(file.read()))
                    else:
                        digests[member.name] = hashlib.file_digest(file, "sha256").hexdigest()
            is_whole = tar.fileobj.seek(0, io.SEEK_END) % tarfile.RECORDSIZE == 0  # type: ignore
        intact: list[Sample] = []
        expected: dict[str, str] = {}
        for sample in filter(None, samples):
            expected |= dict(sample.files.values())
            expected[f"{sample.default_name}.txt"] = hashlib.sha256(_caption(sample)).hexdigest()
            matching = {sha for path, sha in sample.files.values() if digests.get(path) == sha}
            if usable := sample.with_only(matching.__contains__):
                intact.append(usable)
        filled = {
            name: sha
            for name, sha in digests.items()
            if sha != _SHA256_OF_NOTHING or name in expected
        }
        return intact, is_whole and filled == expected

    def _replace(self, shard: str, samples: list[Sample], contents: bytes) -> None:
        """Write a shard anew, and keep whatever only its old version held."""
        needed = {file.sha256 for sample in samples for file in sample.files.values()}
        packed_in = defaultdict(set)
        for sha in needed:
            if not self._holdings.file_with(sha):
                packed_in[str(self._holdings.shard_with(sha))].add(sha)
        for other, shas in packed_in.items():
            self._holdings.unpack(other, shas, durable=False)
        draft = self._pack(samples)
        if shard in self._shards:
            self._release(shard, kept=needed)
        sha = str(self._destination.digest(draft))
        self._destination.write(f"{_CONTENTS}/{sha}", contents)
        self._destination.move(draft, shard)
        self._shards[shard] = _Shard(sha, is_ours=True, is_undamaged=True)
        self._add_members(shard, samples)
        self._scratch.for_each(self._holdings.unstage, needed)

    def _release(self, name: str, kept: set[str]) -> None:
        """Save what a shard holds besides the `kept` contents, before it goes."""
        shard = self._shards[name]
        if not (shard.is_ours and shard.is_undamaged):
            self._holdings.set_aside(File(name, shard.sha256))
        self._holdings.release(name, kept)

    def _pack(self, samples: list[Sample]) -> str:
        """Write the samples to a draft of a shard, and return its name.

        Members get no dates or owners, so that the same samples give the same bytes.
        """
        draft = new_draft()
        with tarfile.open(self._destination.local(draft), "w") as tar:
            for sample in samples:
                name, files = sample.default_name, dict(sample.files.values())
                for path, sha in files.items():
                    with self._destination.open(str(self._holdings.file_with(sha))) as content:
                        _add(tar, path, content)
                for ending in self._endings:
                    if name + ending not in files:
                        _add(tar, name + ending, io.BytesIO())
                _add(tar, f"{name}.json", io.BytesIO(self._document(sample)))
                _add(tar, f"{name}.txt", io.BytesIO(_caption(sample)))
        return draft


def _add(tar: tarfile.TarFile, name: str, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = content.seek(0, io.SEEK_END)
    content.seek(0)
    tar.addfile(member, content)


def _open(tar: tarfile.TarFile, member: tarfile.TarInfo) -> io.BufferedReader:
    file = tar.extractfile(member)
    if not isinstance(file, io.BufferedReader):
        raise tarfile.TarError(f"{member.name} is not a file")
    return file


def _caption(sample: Sample) -> bytes:
    return sample.prompt.encode()
