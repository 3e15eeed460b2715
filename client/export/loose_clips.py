"""What the formats share that have a file for each clip, and a list of all records."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial

from ...spec.job import VIDEO
from .layout import Layout
from .samples import Sample, parse_sample, to_line


class LooseClips(Layout):
    records_file = "metadata.jsonl"

    def found(self, journaled: Iterable[Sample]) -> Iterator[Sample]:
        locate = partial(self._locate, at_path=True)
        return filter(None, self._in_threads(locate, itertools.chain(self._listed(), journaled)))

    def path_of(self, sample: Sample, artifact: str, name: str | None) -> str:
        numbered = f"{sample.number // self.rows_per_group:04d}/{sample.default_name}"
        if artifact == VIDEO:
            return name or f"clips/{numbered}"
        return f"artifacts/{numbered}.{artifact}"

    def release(self, had: Sample, staying: Sample | None) -> dict[str, str]:
        if staying is None:
            self.discard(had.places.values())
            return {}
        places = dict(had.places)
        for name, file in staying.files.items():
            if places[name] not in (file.path, staged := had.staged(file)):
                self._destination.move(places[name], staged)
                places[name] = staged
        return places

    def discard(self, places: Iterable[str]) -> None:
        for place in places:
            self._destination.delete(place)

    def settle(self, sample: Sample) -> Sample:
        for name, file in sample.files.items():
            if sample.places[name] != file.path:
                self._destination.move(sample.places[name], file.path)
        return Sample(sample.record, {name: file.path for name, file in sample.files.items()})

    def write(self, group: int, samples: list[Sample]) -> dict[str, str]:
        self._lists[self.records_file].writelines(to_line(sample.record) for sample in samples)
        return dict(file for sample in samples for file in sample.files.values())

    def finish(self) -> dict[str, str]:
        self._lists[self.records_file].flush()  # An empty dataset has the file too.
        return {}

    def _listed(self) -> Iterator[Sample]:
        self._earlier_splits: set[str] = set()
        for sample in filter(None, map(parse_sample, self._destination.lines(self.records_file))):
            self._earlier_splits.add(sample.record.get("split") or sample.path.partition("/")[0])
            yield sample
