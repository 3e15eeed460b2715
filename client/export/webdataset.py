"""WebDataset: tar shards in which a clip, its record and its prompt share a name."""

import hashlib
import io
import json
import shutil
import tarfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO

from .files import replacing, sha256_of
from .layout import Fetch
from .samples import Sample, to_json


class WebDataset:
    def __init__(self, folder: Path, fetch: Fetch, rows_a_shard: int) -> None:
        self._folder, self._fetch = folder, fetch
        self._intact = lru_cache(1)(self._read_intact)
        self.group_rows = rows_a_shard

    def folder_of(self, group: int) -> str:
        return ""

    def earlier(self, group: int, key: str) -> Sample | None:
        return self._intact(group)[0].get(key)

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        """Clips wait in a hidden folder until their shard is whole, so a rerun keeps them."""
        shard, waiting = self._shard(group), self._folder / f".shard-{group:06d}"
        earlier, whole = self._intact(group)
        records = [sample.record for sample in earlier.values()]
        if not whole or records != [sample.record for sample in samples]:
            waiting.mkdir(exist_ok=True)
            if earlier:
                _unpack(shard, {sample.file_name for sample in earlier.values()}, waiting)
            samples = self._fetch(samples, waiting)
            _pack(shard, samples, waiting)
        if not samples:
            shard.unlink(missing_ok=True)
        shutil.rmtree(waiting, ignore_errors=True)
        return {shard.name: digest} if (digest := sha256_of(shard)) else {}

    def groups_on_disk(self) -> set[int]:
        numbers = (path.stem.removeprefix("train-") for path in self._folder.glob("train-*.tar"))
        return {int(number) for number in numbers if number.isdecimal()}

    def _shard(self, group: int) -> Path:
        # By this name `datasets` tells the shards from the lists beside them.
        return self._folder / f"train-{group:06d}.tar"

    def _read_intact(self, group: int) -> tuple[dict[str, Sample], bool]:
        """A shard's samples whose files agree with their record, and whether that is all of it."""
        samples, digests, whole = {}, {}, False
        damage = FileNotFoundError, tarfile.TarError, ValueError
        with suppress(*damage), tarfile.open(self._shard(group), "r:") as tar:
            for member in tar:
                with _open(tar, member) as file:
                    if member.name.endswith(".json"):
                        samples[member.name.removesuffix(".json")] = Sample(json.load(file))
                    else:
                        digests[member.name] = hashlib.file_digest(file, "sha256").hexdigest()
            whole = self._shard(group).stat().st_size % tarfile.RECORDSIZE == 0
        intact = {}
        for key, sample in samples.items():
            with suppress(KeyError):
                caption = hashlib.sha256(_caption(sample)).hexdigest()
                if (digests[sample.file_name], digests[f"{key}.txt"]) == (sample.sha256, caption):
                    intact[key] = sample
        return intact, whole and len(digests) == 2 * len(intact)


def _unpack(shard: Path, names: set[str], folder: Path) -> None:
    with tarfile.open(shard, "r:") as tar:
        while names and (member := tar.next()):
            if member.name in names:
                names.remove(member.name)
                if not (folder / member.name).exists():  # A rerun may have fetched a newer clip.
                    with _open(tar, member) as clip, replacing(folder / member.name) as file:
                        shutil.copyfileobj(clip, file)


def _pack(shard: Path, samples: list[Sample], folder: Path) -> None:
    """With no dates or owners, so that the same samples give the same bytes."""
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
    return str(sample.record["prompt"]).encode()
