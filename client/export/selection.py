"""Decides which clip each row has in the dataset, if any. It changes nothing in the destination."""

import codecs
import csv
import pickle
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

from ...spec.batch import BatchRow
from ...spec.errors import InvalidRequest
from ...spec.job import Failure
from ...spec.review import Rejection
from .formats.writer import Layout
from .inventory import Inventory
from .samples import Sample, sample_of, score_fields
from .scratch import Scratch

# A spreadsheet may see a formula at the start of a cell, or after any separator that it may use.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
Removal = Literal["removed", "rejected", "pruned", "not_best", "unfit"]

DELETED = Failure(
    code="deleted",
    message="The server no longer has the clip: its job was deleted, by its owner or by retention",
)
UNJUDGED = Failure(code="unjudged", message="It has no score, so it cannot be among the best")
_NO_CLIP = Failure(code="other_format", message="Its job made no clip or image")
_SCHEMA = """
    CREATE TABLE slots (number INTEGER PRIMARY KEY, id, slot);
    CREATE INDEX slots_by_id ON slots (id);
    CREATE TABLE rejections (key PRIMARY KEY, reason);
"""


class LeftOut:
    def __init__(self, file: BinaryIO) -> None:
        # Without the byte order mark, Excel takes UTF-8 for its own code page.
        self._csv = csv.writer(codecs.getwriter("utf-8-sig")(file))
        self._csv.writerow(["id", "output_index", "reason", "message", "job_id"])
        self.counts: Counter[str] = Counter()

    def add(self, row_id: str, output_index: int, job_id: str, reason: Failure) -> None:
        self.counts[reason.code] += 1
        cells = row_id, str(output_index), reason.code, reason.message, job_id
        self._csv.writerow(_FORMULA.sub(r"\1'", cell) for cell in cells)

    def add_sample(self, sample: Sample, reason: Failure) -> None:
        record = sample.record
        self.add(record["id"], record["output_index"], record["job_id"], reason)


@dataclass
class Slot:
    """The place of one row of the batch in the dataset."""

    number: int
    had: Sample | None = None
    """What the dataset has now."""
    wanted: Sample | None = None
    """The row's own clip, if that belongs in the dataset."""
    removal: Removal | None = None
    """Why `had` must leave, if it must. This names a list of `Exported`."""
    has_ended: bool = False
    job_is_gone: bool = False

    @property
    def kept(self) -> Sample | None:
        return None if self.removal else self.had

    @property
    def sample(self) -> Sample | None:
        """What the dataset will have, unless a download fails."""
        return self.wanted or self.kept


class Selection:
    """A row keeps the clip that the dataset has until its new one is there, or a user says so."""

    def __init__(
        self,
        inventory: Inventory,
        layout: Layout,
        left_out: LeftOut,
        scratch: Scratch,
        include_flagged: bool | None,
    ) -> None:
        self._inventory, self._layout, self._left_out = inventory, layout, left_out
        self._db, self._include_flagged = scratch, include_flagged
        self._db.create(_SCHEMA)
        self._misfit: Failure | None = None
        self.rows_ended = 0

    def __iter__(self) -> Iterator[Slot]:
        """The slots that have or had a sample, in the order of the rows."""
        return (_unpack(packed) for _, packed in self._db.pages("slots", "number", "slot"))

    def samples(self) -> Iterator[Sample]:
        return (slot.sample for slot in self if slot.sample)

    def choose(self, ended: Iterable[BatchRow], rejections: Iterable[Rejection]) -> None:
        """`ended` are all rows that have ended or were pruned."""
        for clip in rejections:
            for key in clip.first_job_id, f"{clip.output_index} {clip.sha256} {clip.id}":
                self._db.run("REPLACE INTO rejections VALUES (?, ?)", key, clip.reason)
        for row in ended:
            self._decide(row.number, row)
        for number in self._inventory.numbers():
            if not self._db.value("SELECT 1 FROM slots WHERE number = ?", number):
                self._decide(number, None)
        if self._misfit and next(self.samples(), None) is None:
            raise InvalidRequest(f"No clip fits the format. {self._misfit.message}")

    def keep_the_best(self, count: int) -> None:
        """Keep the `count` outputs of each row that have the highest scores."""
        scores = Counter(_is_judged(slot) or _had_a_score(slot) for slot in self if slot.sample)
        for (row_id,) in self._db.pages("(SELECT DISTINCT id FROM slots)", "id"):
            packed = self._db.all("SELECT slot FROM slots WHERE id = ? ORDER BY number", row_id)
            slots = [slot for (one,) in packed if (slot := _unpack(one)).sample]
            if len(slots) > count and not scores[True]:
                raise InvalidRequest(
                    f"best: none of the {scores[False]:,} clips has a score; give them one with "
                    "`reelq batch judge` or `reelq batch score`"
                )
            if len(slots) > count or any(map(_would_lose_its_score, slots)):
                self._rank(slots, count)

    def _decide(self, number: int, row: BatchRow | None) -> None:
        had, copies = self._inventory.of_row(number)
        slot, reason = Slot(number, had, has_ended=row is not None), None
        if had:
            slot.removal, reason = self._objection_to(had)
        if row and row.status == "pruned":
            slot.removal = "pruned"
        elif row:
            self.rows_ended += 1
            if reason := self._take(row, slot, copies) or (None if slot.sample else reason):
                self._left_out.add(row.id, row.output_index, row.job_id or "", reason)
        elif had and reason:
            self._left_out.add_sample(had, reason)
        if slot.had or slot.wanted:
            self._save(slot)

    def _objection_to(self, had: Sample) -> tuple[Removal | None, Failure | None]:
        """Why a sample cannot stay in the dataset, whatever has become of its row."""
        content = f"{had.record['output_index']} {had.sha256} {had.record['id']}"
        query = "SELECT reason FROM rejections WHERE key IN (?, ?)"
        if reason := self._db.value(query, had.first_job_id, content):
            return "rejected", Failure(code="rejected", message=reason)
        if had.record["flag"] and self._include_flagged is False:
            return "removed", None
        if refusal := self._refusal(had):
            return "unfit", refusal
        return None, None

    def _take(self, row: BatchRow, slot: Slot, copies: list[Sample]) -> Failure | None:
        """Put the row's own clip into its slot, or return why it is left out."""
        if row.decision == "rejected":
            return row.reason
        if row.job is None:
            slot.job_is_gone = True
            sample = next((copy for copy in copies if copy.first_job_id == row.first_job_id), None)
            if sample is None:
                return None if slot.had else DELETED
            sample = Sample(sample.record | score_fields(row.verdict))
        elif row.status not in ("succeeded", "flagged"):
            return row.reason
        elif row.job.output is None:
            return _NO_CLIP
        else:
            sample = sample_of(row, row.job)
        if (flag := sample.record["flag"]) and not self._allows_a_flag(row, slot):
            return row.reason if row.job else Failure(code=flag, message=f"The clip is {flag}")
        if refusal := self._refusal(sample):
            return refusal
        if slot.had and slot.had.sha256 == sample.sha256:
            slot.removal = None  # At most, an earlier job with the same clip was rejected.
            sample = _with_what_is_known(sample, slot.had)
        slot.wanted = sample
        return None

    def _allows_a_flag(self, row: BatchRow, slot: Slot) -> bool:
        if self._include_flagged is not None:
            return self._include_flagged
        return row.decision == "accepted" or bool(slot.had and slot.had.record["flag"])

    def _refusal(self, sample: Sample) -> Failure | None:
        refusal = self._layout.refusal(sample)
        self._misfit = self._misfit or refusal
        return refusal

    def _rank(self, slots: list[Slot], count: int) -> None:
        """Keep the best of one row's outputs. No unjudged clip takes a judged one's place."""
        for slot in slots:
            if slot.wanted and slot.wanted.score is None:
                self._left_out.add_sample(slot.wanted, UNJUDGED)
                slot.wanted = None
        winners = sorted(filter(_is_judged, slots), key=_place_in_ranking)[:count]
        numbers = {slot.number for slot in winners}
        reason = Failure(code="not_best", message=f"It is not among the best {count} of its row")
        for slot in slots:
            if slot.number not in numbers:
                if slot.wanted:
                    self._left_out.add_sample(slot.wanted, reason)
                slot.wanted, slot.removal = None, slot.removal or "not_best"
            self._save(slot)

    def _save(self, slot: Slot) -> None:
        sample = slot.wanted or slot.had
        row_id = sample.record["id"] if sample else ""
        packed = zlib.compress(pickle.dumps(slot), 1)
        self._db.run("REPLACE INTO slots VALUES (?, ?, ?)", slot.number, row_id, packed)


def _unpack(packed: bytes) -> Slot:
    slot: Slot = pickle.loads(zlib.decompress(packed))
    return slot


def _with_what_is_known(sample: Sample, same_bytes: Sample) -> Sample:
    """The same bytes keep a score that the server has lost, and need no actions fetched."""
    record = dict(sample.record)
    for name in "score", "verdict", "actions":
        if record.get(name) in (None, "") and same_bytes.record.get(name) is not None:
            record[name] = same_bytes.record[name]
    return Sample(record)


def _is_judged(slot: Slot) -> bool:
    return slot.sample is not None and slot.sample.score is not None


def _had_a_score(slot: Slot) -> bool:
    return slot.kept is not None and slot.kept.score is not None


def _would_lose_its_score(slot: Slot) -> bool:
    return _had_a_score(slot) and not _is_judged(slot)


def _place_in_ranking(slot: Slot) -> tuple[bool, float, int]:
    """A clip that its row has given up for good comes after those that the rows have now."""
    assert slot.sample and slot.sample.score is not None
    is_outdated = slot.has_ended and slot.wanted is None and not slot.job_is_gone
    return is_outdated, -slot.sample.score, slot.sample.record["output_index"]
