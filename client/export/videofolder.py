"""Hugging Face's VideoFolder: the clips, and a metadata.jsonl with a line for each."""

import json
import re
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from .files import replacing
from .layout import Fetch
from .samples import Sample, to_json

_OURS = re.compile(r"[0-9]{7,}[\w-]*\.(mp4|png)|\..*\.part")


class VideoFolder:
    group_rows = 1000

    def __init__(self, folder: Path, fetch: Fetch, stack: ExitStack) -> None:
        self._folder, self._fetch = folder, fetch
        self._path = folder / "metadata.jsonl"
        self._metadata = stack.enter_context(replacing(self._path))

    def folder_of(self, group: int) -> str:
        return f"clips/{group:04d}/"

    def earlier(self, group: int, key: str) -> Sample | None:
        if key not in self._earlier_offsets:
            return None
        with self._path.open("rb") as file:
            file.seek(self._earlier_offsets[key])
            return Sample(json.loads(file.readline()))

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        clips = self._folder / self.folder_of(group)
        clips.mkdir(parents=True, exist_ok=True)
        samples = self._fetch(samples, clips)
        names = {sample.file_name for sample in samples}
        for file in clips.iterdir():
            if file.name not in names and _OURS.fullmatch(file.name):
                file.unlink()
        self._metadata.writelines(f"{to_json(sample.record)}\n".encode() for sample in samples)
        return {sample.record["file_name"]: sample.sha256 for sample in samples}

    def groups_on_disk(self) -> set[int]:
        return {int(path.name) for path in self._folder.glob("clips/*") if path.name.isdecimal()}

    @cached_property
    def _earlier_offsets(self) -> dict[str, int]:
        offsets, offset = {}, 0
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError):  # A line that is not ours.
                    offsets[PurePosixPath(json.loads(line)["file_name"]).stem] = offset
                offset += len(line)
        return offsets
