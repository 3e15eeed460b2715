"""WebDataset: tar shards in which a clip, its record and its prompt share a name."""

import hashlib
import io
import re
import shutil
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any, NamedTuple

from ...spec.job import VIDEO
from .destination import draft_of
from .layout import Layout
from .samples import Sample, parse_sample, to_json
from .splits import SPLITS, TRAIN

# `datasets` tells the shards from the lists beside them, and their splits, by this name.
_SHARD = re.compile(rf"({'|'.join(SPLITS)})-([0-9]{{6,}})\.tar")
_CONTENTS = ".reelq-shards"
"""Has the records of each shard under the shard's SHA-256, so that a sound one is not read."""


class _Shard(NamedTuple):
    sha256: str
    fingerprint: str | None
    """That of its records. None if the shard is damaged."""


class WebDataset(Layout):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.rows_per_group = self._options.shard_size
        self._shards: dict[str, _Shard] = {}

    def found(self, journaled: Iterable[Sample]) -> Iterator[Sample]:
        names = [*filter(_SHARD.fullmatch, self._destination.names())]
        digests = self._threads.map(self._destination.digest, names)
        for name, digest in zip(names, digests, strict=True):
            listed = self._destination.lines(f"{_CONTENTS}/{digest}")
            samples, sound = [*filter(None, map(parse_sample, listed))], True
            if not samples:
                samples, sound = self._inspect(name)
            samples = [sample for sample in samples if self._shard_of(sample) == name]
            if samples:  # A shard that is unreadable, or was renamed, is left to its owner.
                self._shards[name] = _Shard(str(digest), _fingerprint(samples) if sound else None)
            yield from (Sample(each.record, dict.fromkeys(each.files, name)) for each in samples)
        yield from filter(None, self._in_threads(partial(self._locate, at_path=False), journaled))

    def path_of(self, sample: Sample, artifact: str, name: str | None) -> str:
        return sample.default_name + ("" if artifact == VIDEO else f".{artifact}")

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        wanted = defaultdict(list)
        for sample in samples:
            wanted[self._shard_of(sample)].append(sample)
        changed = {
            name: some
            for name, some in wanted.items()
            if name not in self._shards or self._shards[name].fingerprint != _fingerprint(some)
        }
        self._unpack(changed)
        for name, some in changed.items():
            self._pack(name, some)
        for name in {f"{split}-{group:06d}.tar" for split in SPLITS} - wanted.keys():
            if self._shards.pop(name, None):
                self._destination.delete(name)
        for sample in (sample for some in changed.values() for sample in some):
            for file in sample.files.values():
                self._destination.delete(sample.staged(file))
        return {name: self._shards[name].sha256 for name in sorted(wanted)}

    def finish(self) -> dict[str, str]:
        current = {f"{_CONTENTS}/{shard.sha256}" for shard in self._shards.values()}
        for name in set(self._destination.names(_CONTENTS)) - current:
            self._destination.delete(name)
        return {}

    def _shard_of(self, sample: Sample) -> str:
        return f"{sample.record.get('split', TRAIN)}-{sample.number // self.rows_per_group:06d}.tar"

    def _inspect(self, shard: str) -> tuple[list[Sample], bool]:
        """A shard's samples whose clips are intact, and whether it is free of any damage."""
        samples, digests, sound = [], {}, False
        with suppress(tarfile.TarError), self._read(shard) as tar:
            for member in tar:
                with _open(tar, member) as file:
                    if member.name.partition(".")[2] == "json":
                        samples.append(parse_sample(file.read()))
                    else:
                        digests[member.name] = hashlib.file_digest(file, "sha256").hexdigest()
            sound = tar.fileobj.seek(0, io.SEEK_END) % tarfile.RECORDSIZE == 0  # type: ignore
        intact: list[Sample] = []
        expected: dict[str, str] = {}
        for sample in filter(None, samples):
            files = sample.files
            expected |= dict(files.values())
            expected[f"{sample.default_name}.txt"] = hashlib.sha256(_caption(sample)).hexdigest()
            places = {name: shard for name, file in files.items() if file in digests.items()}
            intact += filter(None, [sample.found_at(places)])
        return intact, sound and digests == expected

    def _unpack(self, changed: dict[str, list[Sample]]) -> None:
        """Stage those files of the changed shards that lie in shards now."""
        members: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
        for target, samples in changed.items():
            for sample in samples:
                for name, file in sample.files.items():
                    if (place := sample.places[name]) != (staged := sample.staged(file)):
                        members[place][file.path] = staged, target
        for shard, needed in members.items():
            with self._read(shard) as tar:
                while needed and (member := tar.next()):
                    if member.name in needed:
                        staged, target = needed.pop(member.name)
                        path = self._destination.local(staged)
                        with _open(tar, member) as content, path.open("wb") as copy:
                            shutil.copyfileobj(content, copy)
                        if target != shard:  # For a moment, this will be the only copy.
                            self._destination.move(staged, staged)

    def _pack(self, shard: str, samples: list[Sample]) -> None:
        """Members get no dates or owners, so that the same samples give the same bytes."""
        destination, draft = self._destination, draft_of(shard)
        with tarfile.open(destination.local(draft), "w") as tar:
            for sample in samples:
                for file in sample.files.values():
                    with destination.open(sample.staged(file)) as content:
                        _add(tar, file.path, content)
                _add(tar, f"{sample.default_name}.json", io.BytesIO(_document(sample)))
                _add(tar, f"{sample.default_name}.txt", io.BytesIO(_caption(sample)))
        self._shards[shard] = packed = _Shard(str(destination.digest(draft)), _fingerprint(samples))
        destination.write(f"{_CONTENTS}/{packed.sha256}", b"\n".join(map(_document, samples)))
        destination.move(draft, shard)

    @contextmanager
    def _read(self, shard: str) -> Iterator[tarfile.TarFile]:
        # `ignore_zeros` also skips a damaged header, so that the samples behind it are still found.
        with (
            self._destination.open(shard) as file,
            tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar,
        ):
            yield tar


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


def _document(sample: Sample) -> bytes:
    """`datasets` fails on a column that starts with nulls, so a missing value is left out."""
    return to_json({key: each for key, each in sample.record.items() if each is not None}).encode()


def _fingerprint(samples: list[Sample]) -> str:
    return hashlib.sha256(b"".join(map(_document, samples))).hexdigest()


def _caption(sample: Sample) -> bytes:
    return str(sample.record["prompt"]).encode()
