"""Decides which clip each row has in the dataset, if any. It changes nothing in the destination."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Literal

from ...spec.batch import BatchRow
from ...spec.errors import InvalidRequest
from ...spec.job import Failure
from ...spec.review import Rejection
from .formats.writer import FormatWriter
from .inventory import Inventory
from .samples import Sample, sample_of
from .scratch import Scratch, pack, unpack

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
    """Writes `left_out.csv`, which lists the rows without a clip for use in a spreadsheet."""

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
        self.add(sample.id, sample.output_index, sample.job_id, reason)


@dataclass
class RowSlot:
    """The place of one row of the batch in the dataset."""

    number: int
    existing: Sample | None = None
    """What the dataset has now."""
    wanted: Sample | None = None
    """The row's own clip, if that belongs in the dataset."""
    removal: Removal | None = None
    """Why `existing` must leave, if it must. This names a list of `Exported`."""
    has_ended: bool = False
    job_is_gone: bool = False

    @property
    def kept(self) -> Sample | None:
        """The existing sample, unless that must leave."""
        return None if self.removal else self.existing

    @property
    def sample(self) -> Sample | None:
        """What the dataset will have, unless a download fails."""
        return self.wanted or self.kept


class Selection:
    """The clip that each row gets.

    A row keeps the clip that the dataset has until its new one is there, or a user removes it.
    """

    def __init__(
        self,
        inventory: Inventory,
        writer: FormatWriter,
        left_out: LeftOut,
        scratch: Scratch,
        include_flagged: bool | None,
    ) -> None:
        self._inventory, self._writer, self._left_out = inventory, writer, left_out
        self._db, self._include_flagged = scratch, include_flagged
        self._db.create(_SCHEMA)
        self._first_refusal: Failure | None = None
        self.rows_ended = 0

    def __iter__(self) -> Iterator[RowSlot]:
        """Yield the slots that have or had a sample, in the order of the rows."""
        return (unpack(RowSlot, packed) for _, packed in self._db.pages("slots", "number", "slot"))

    def samples(self) -> Iterator[Sample]:
        return (slot.sample for slot in self if slot.sample)

    def choose(self, ended: Iterable[BatchRow], rejections: Iterable[Rejection]) -> None:
        """Fill a slot for each row that has ended or was pruned, or that the dataset has."""
        for clip in rejections:
            for key in clip.first_job_id, _content_key(clip):
                self._db.run("REPLACE INTO rejections VALUES (?, ?)", key, clip.reason)
        for row in ended:
            self._decide(row.number, row)
        for number in self._inventory.row_numbers():
            if not self._db.exists("SELECT 1 FROM slots WHERE number = ?", number):
                self._decide(number, None)
        if self._first_refusal and next(self.samples(), None) is None:
            raise InvalidRequest(f"No clip fits the format. {self._first_refusal.message}")

    def keep_the_best(self, count: int) -> None:
        """Keep the `count` outputs of each row that have the highest scores."""
        clips, any_is_judged = 0, False
        for slot in self:
            if slot.sample:
                clips += 1
                any_is_judged = any_is_judged or _is_judged(slot) or _kept_clip_is_judged(slot)
        for (row_id,) in self._db.pages("(SELECT DISTINCT id FROM slots)", "id"):
            found = self._db.all("SELECT slot FROM slots WHERE id = ? ORDER BY number", row_id)
            slots = [unpack(RowSlot, packed) for (packed,) in found]
            slots = [slot for slot in slots if slot.sample]
            if len(slots) > count and not any_is_judged:
                raise InvalidRequest(
                    f"best: none of the {clips:,} clips has a score; give them one with "
                    "`reelq batch judge` or `reelq batch score`"
                )
            if len(slots) > count or any(_would_lose_its_score(slot) for slot in slots):
                self._rank(slots, count)

    def _decide(self, number: int, row: BatchRow | None) -> None:
        """Fill one row's slot. `row` is None if it has not ended, or the server lacks it."""
        existing, copies = self._inventory.copies_of(number)
        slot = RowSlot(number, existing, has_ended=row is not None)
        objection = None
        if existing:
            slot.removal, objection = self._objection_to(existing)
        if row and row.status == "pruned":
            slot.removal = "pruned"
        elif row:
            self.rows_ended += 1
            reason = self._choose_own_clip(row, slot, copies)
            if reason is None and slot.sample is None:
                reason = objection
            if reason:
                self._left_out.add(row.id, row.output_index, row.job_id or "", reason)
        elif existing and objection:
            self._left_out.add_sample(existing, objection)
        if slot.existing or slot.wanted:
            self._save(slot)

    def _objection_to(self, sample: Sample) -> tuple[Removal | None, Failure | None]:
        """Return why a sample must leave the dataset, if so, and what `left_out.csv` says of it."""
        query = "SELECT reason FROM rejections WHERE key IN (?, ?)"
        if reason := self._db.value(query, sample.first_job_id, _content_key(sample)):
            return "rejected", Failure(code="rejected", message=reason)
        if sample.flag and self._include_flagged is False:
            return "removed", None
        if refusal := self._refusal(sample):
            return "unfit", refusal
        return None, None

    def _choose_own_clip(
        self, row: BatchRow, slot: RowSlot, copies: list[Sample]
    ) -> Failure | None:
        """Put the row's own clip into its slot, or return why it is left out."""
        if row.decision == "rejected":
            return row.reason
        if row.job is None:
            slot.job_is_gone = True
            sample = next((copy for copy in copies if copy.first_job_id == row.first_job_id), None)
            if sample is None:
                return None if slot.existing else DELETED
            sample = sample.with_verdict(row.verdict)
        elif row.status not in ("succeeded", "flagged"):
            return row.reason
        elif row.job.output is None:
            return _NO_CLIP
        else:
            sample = sample_of(row, row.job)
        if sample.flag and not self._allows_flagged(row, slot):
            if row.job:
                return row.reason
            return Failure(code=sample.flag, message=f"The clip is {sample.flag}")
        if refusal := self._refusal(sample):
            return refusal
        if slot.existing and slot.existing.sha256 == sample.sha256:
            slot.removal = None  # At most, an earlier job with the same clip was rejected.
            sample = _with_known_columns(sample, slot.existing)
        slot.wanted = sample
        return None

    def _allows_flagged(self, row: BatchRow, slot: RowSlot) -> bool:
        if self._include_flagged is not None:
            return self._include_flagged
        return row.decision == "accepted" or bool(slot.existing and slot.existing.flag)

    def _refusal(self, sample: Sample) -> Failure | None:
        refusal = self._writer.refusal(sample)
        self._first_refusal = self._first_refusal or refusal
        return refusal

    def _rank(self, slots: list[RowSlot], count: int) -> None:
        """Keep the best of one row's outputs. No unjudged clip takes a judged one's place."""
        for slot in slots:
            if slot.wanted and slot.wanted.score is None:
                self._left_out.add_sample(slot.wanted, UNJUDGED)
                slot.wanted = None
        winners = sorted(filter(_is_judged, slots), key=_ranking_key)[:count]
        numbers = {slot.number for slot in winners}
        reason = Failure(code="not_best", message=f"It is not among the best {count} of its row")
        for slot in slots:
            if slot.number not in numbers:
                if slot.wanted:
                    self._left_out.add_sample(slot.wanted, reason)
                slot.wanted = None
                slot.removal = slot.removal or "not_best"
            self._save(slot)

    def _save(self, slot: RowSlot) -> None:
        sample = slot.wanted or slot.existing
        row_id = sample.id if sample else ""
        self._db.run("REPLACE INTO slots VALUES (?, ?, ?)", slot.number, row_id, pack(slot))


def _content_key(clip: Rejection | Sample) -> str:
    """Return a key that names a row's clip by its bytes, whichever job has made them."""
    return f"{clip.output_index} {clip.sha256} {clip.id}"


def _with_known_columns(sample: Sample, same_clip: Sample) -> Sample:
    """Copy the actions, and a score that the server lost, from the same clip's earlier record."""
    known = {}
    for name in "score", "verdict", "actions":
        if sample.columns.get(name) in (None, "") and same_clip.columns.get(name) is not None:
            known[name] = same_clip.columns[name]
    return sample.with_columns(**known)


def _is_judged(slot: RowSlot) -> bool:
    return slot.sample is not None and slot.sample.score is not None


def _kept_clip_is_judged(slot: RowSlot) -> bool:
    return slot.kept is not None and slot.kept.score is not None


def _would_lose_its_score(slot: RowSlot) -> bool:
    return _kept_clip_is_judged(slot) and not _is_judged(slot)


def _ranking_key(slot: RowSlot) -> tuple[bool, float, int]:
    """Rank by score, but put a clip that its row has given up after the rows' present clips."""
    assert slot.sample and slot.sample.score is not None
    is_outdated = slot.has_ended and slot.wanted is None and not slot.job_is_gone
    return is_outdated, -slot.sample.score, slot.sample.output_index
