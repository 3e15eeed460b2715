"""Decides which clip each row has in the dataset, if any. It changes nothing in the destination."""

import codecs
import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import BinaryIO, Literal

from ...spec.batch import BatchRow
from ...spec.errors import InvalidRequest
from ...spec.job import Failure
from ...spec.jsontext import brief
from ...spec.review import Rejection
from .formats.writer import FormatWriter
from .inventory import Inventory
from .samples import Sample, missing_cameras, sample_of, variant_of
from .scratch import Scratch, pack, unpack

# A spreadsheet may see a formula at the start of a cell, or after any separator that it may use.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
Removal = Literal["removed", "rejected", "pruned", "not_best", "unfit", "incomplete"]

DELETED = Failure(
    code="deleted",
    message="The server no longer has the clip: its job was deleted, by its owner or by retention",
)
UNJUDGED = Failure(code="unjudged", message="It has no score, so it cannot be among the best")
_NO_CLIP = Failure(code="other_format", message="Its job made no clip or image")
# The slots with the same `rivals` compete under `best`. `variants` has only the rows of groups.
_SCHEMA = """
    CREATE TABLE slots (number INTEGER PRIMARY KEY, rivals, slot);
    CREATE INDEX slots_by_rivals ON slots (rivals);
    CREATE TABLE variants (variant, number, id, PRIMARY KEY (variant, number));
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


Variant = list[RowSlot]
"""The slots of one output: a row's, or those of all cameras of a group."""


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

    def keep_variants_whole(self) -> None:
        """Give each output of a group the clips of all of its cameras, or none.

        New clips are not mixed with outdated ones, which may have another look.
        """
        query = """
            SELECT number, id, slot FROM variants LEFT JOIN slots USING (number) WHERE variant = ?
        """
        for (variant,) in self._db.pages("(SELECT DISTINCT variant FROM variants)", "variant"):
            slots = {
                row_id: unpack(RowSlot, packed) if packed else RowSlot(number)
                for number, row_id, packed in self._db.all(query, variant)
            }
            lacking = _lacking({row_id: slot.wanted for row_id, slot in slots.items()})
            if lacking is None:
                continue
            stays = _lacking({row_id: slot.kept for row_id, slot in slots.items()}) is None
            reason = Failure(code="camera_missing", message=f"{lacking} has no clip to go with it")
            for slot in filter(lambda slot: slot.sample, slots.values()):
                if not stays:
                    self._drop(slot, "incomplete", reason)
                elif slot.wanted and slot.kept and slot.wanted.sha256 != slot.kept.sha256:
                    slot.wanted = None
                    self._save(slot)

    def keep_the_best(self, count: int, score: str) -> None:
        """Keep the `count` outputs of each row or group that have the highest scores of a name."""
        clips, any_is_judged = 0, False
        for slot in self:
            if slot.sample:
                clips += 1
                if any(
                    sample and sample.score(score) is not None
                    for sample in (slot.sample, slot.kept)
                ):
                    any_is_judged = True
        for (rivals,) in self._db.pages("(SELECT DISTINCT rivals FROM slots)", "rivals"):
            outputs = self._outputs_of(rivals)
            if len(outputs) > count and not any_is_judged:
                raise InvalidRequest(
                    f"best: none of the {clips:,} clips has a score; give them one with "
                    "`reelq batch judge` or `reelq batch score`, or name one with --score"
                )
            if len(outputs) > count or any(_would_lose_its_score(one, score) for one in outputs):
                self._rank(outputs, count, score)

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
        insert = "INSERT INTO variants VALUES (?, ?, ?)"
        if row and row.group and row.status != "pruned":
            self._db.run(insert, variant_of(row.group, row.output_index), number, row.id)
        elif not row and existing and existing.group:
            self._db.run(insert, existing.variant, number, existing.id)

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
            sample = sample.with_values_of(row)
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
            sample = sample.with_lost_values(slot.existing)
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

    def _outputs_of(self, rivals: str) -> list[Variant]:
        outputs = defaultdict(list)
        query = "SELECT slot FROM slots WHERE rivals = ? ORDER BY number"
        for (packed,) in self._db.all(query, rivals):
            slot = unpack(RowSlot, packed)
            if slot.sample:
                outputs[slot.sample.variant].append(slot)
        return list(outputs.values())

    def _rank(self, outputs: list[Variant], count: int, score: str) -> None:
        """Keep the best of a row's outputs. No unjudged clip takes a judged one's place."""
        ranked, others = [], []
        for slots in outputs:
            if _lowest_score([slot.sample for slot in slots], score) is None:
                for slot in slots:
                    if slot.wanted:
                        self._left_out.add_sample(slot.wanted, UNJUDGED)
                    slot.wanted = None
                    self._save(slot)
            lowest = _lowest_score([slot.sample for slot in slots], score)
            if lowest is None:
                others.append(slots)
            else:
                ranked.append((_ranking_key(slots, lowest), slots))
        ranked.sort(key=itemgetter(0))
        reason = Failure(code="not_best", message=f"It is not among the best {count} of its row")
        for slots in others + [slots for _, slots in ranked[count:]]:
            for slot in slots:
                self._drop(slot, "not_best", reason)

    def _drop(self, slot: RowSlot, removal: Removal, reason: Failure) -> None:
        """Take a row's clip out of the dataset, whether it is new or is there already."""
        if slot.wanted:
            self._left_out.add_sample(slot.wanted, reason)
        slot.wanted = None
        slot.removal = slot.removal or removal
        self._save(slot)

    def _save(self, slot: RowSlot) -> None:
        sample, rivals = slot.wanted or slot.existing, ""
        if sample:
            rivals = f"group {sample.group}" if sample.group else f"row {sample.id}"
        self._db.run("REPLACE INTO slots VALUES (?, ?, ?)", slot.number, rivals, pack(slot))


def _content_key(clip: Rejection | Sample) -> str:
    """Return a key that names a row's clip by its bytes, whichever job has made them."""
    return f"{clip.output_index} {clip.sha256} {clip.id}"


def _lacking(samples: dict[str, Sample | None]) -> str | None:
    """Name a row or a camera that has no sample, given those of one variant by their rows' ids."""
    rows = [f"Row {brief(row_id, 300)}" for row_id, sample in samples.items() if sample is None]
    cameras = [f"Camera {name}" for name in missing_cameras(filter(None, samples.values()))]
    return next(iter(rows + cameras), None)


def _lowest_score(samples: list[Sample | None], name: str) -> float | None:
    """Return the score of an output's worst camera, or None unless all have one."""
    scores = [sample.score(name) if sample else None for sample in samples]
    return None if None in scores else min(score for score in scores if score is not None)


def _would_lose_its_score(slots: Variant, name: str) -> bool:
    had_one = _lowest_score([slot.kept for slot in slots], name) is not None
    return had_one and _lowest_score([slot.sample for slot in slots], name) is None


def _ranking_key(slots: Variant, score: float) -> tuple[bool, float, int]:
    """Rank by score, but put a clip that its row has given up after the rows' present clips."""
    assert slots[0].sample
    is_outdated = any(
        slot.has_ended and slot.wanted is None and not slot.job_is_gone for slot in slots
    )
    return is_outdated, -score, slots[0].sample.output_index
