"""WebDataset: tar shards in which a clip, its record and its prompt share a name."""

import hashlib
import io
import shutil
import tarfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO

from ...spec.batch import BatchRow
from .files import replacing, sha256_of
from .layout import Layout
from .samples import Sample, key_of, parse_sample, to_json


class WebDataset(Layout):
    def __init__(self, folder: Path, rows_per_shard: int) -> None:
        self._folder = folder
        self._inspect = lru_cache(1)(_inspect)
        self.rows_per_group = rows_per_shard

    def path_of(self, row: BatchRow) -> str:
        return key_of(row)

    def download_folder(self, group: int) -> Path:
        """Clips wait here until their shard is packed, so an interrupted export keeps them."""
        return self._folder / f".shard-{group:06d}"

    def groups_on_disk(self) -> set[int]:
        numbers = (path.stem.removeprefix("train-") for path in self._folder.glob("train-*.tar"))
        return {int(number) for number in numbers if number.isdecimal()}

    def read(self, group: int) -> list[Sample]:
        return self._inspect(self._shard(group))[0]

    def write(self, group: int, samples: list[Sample], obsolete: list[Sample]) -> dict[str, str]:
        shard, waiting = self._shard(group), self.download_folder(group)
        earlier, sound = self._inspect(shard)
        if not samples:
            if earlier:  # A shard that cannot be read is left for its owner to repair.
                shard.unlink()
        elif not sound or [each.record for each in earlier] != [each.record for each in samples]:
            waiting.mkdir(exist_ok=True)
            packed = {(each.file_name, each.sha256) for each in earlier}
            kept = {each.file_name for each in samples if (each.file_name, each.sha256) in packed}
            if kept:
                _unpack(shard, kept, waiting)
            _pack(shard, samples, waiting)
        shutil.rmtree(waiting, ignore_errors=True)
        return {shard.name: digest} if samples and (digest := sha256_of(shard)) else {}

    def _shard(self, group: int) -> Path:
        # `datasets` tells the shards from the lists beside them by this name.
        return self._folder / f"train-{group:06d}.tar"


def _inspect(shard: Path) -> tuple[list[Sample], bool]:
    """A shard's samples whose clips are intact, and whether the shard is free of any damage."""
    samples, digests, sound = [], {}, False
    with suppress(FileNotFoundError, tarfile.TarError), _read(shard) as tar:
        for member in tar:
            with _open(tar, member) as file:
                if member.name.endswith(".json") and (sample := parse_sample(file.read())):
                    samples.append(sample)
                else:
                    digests[member.name] = hashlib.file_digest(file, "sha256").hexdigest()
        sound = shard.stat().st_size % tarfile.RECORDSIZE == 0
    intact = [sample for sample in samples if digests.get(sample.file_name) == sample.sha256]
    expected = {each.file_name: each.sha256 for each in intact}
    expected |= {f"{each.key}.txt": hashlib.sha256(_caption(each)).hexdigest() for each in intact}
    return intact, sound and digests == expected


def _read(shard: Path) -> tarfile.TarFile:
    # `ignore_zeros` also skips a damaged header, so that the samples behind it are still found.
    return tarfile.open(shard, "r:", ignore_zeros=True)


def _unpack(shard: Path, names: set[str], folder: Path) -> None:
    with _read(shard) as tar:
        while names and (member := tar.next()):
            if member.name in names:
                names.remove(member.name)
                with _open(tar, member) as clip, replacing(folder / member.name) as file:
                    shutil.copyfileobj(clip, file)


def _pack(shard: Path, samples: list[Sample], folder: Path) -> None:
    """Members get no dates or owners, so that the same samples give the same bytes."""
    with replacing(shard) as file, tarfile.open(fileobj=file, mode="w") as tar:
        for sample in samples:
            clip = folder / sample.file_name
            with clip.open("rb") as content:
                _add(tar, clip.name, content)
            _add(tar, f"{clip.stem}.json", io.BytesIO(to_json(sample.record).encode()))
            _add(tar, f"{clip.stem}.txt", io.BytesIO(_caption(sample)))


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
    return str(sample.record.get("prompt", "")).encode()
