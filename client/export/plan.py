"""Decides what a dataset will hold, and under which names, before any of it is changed.

The export may hold the only copy of a clip. So a clip leaves it only when its row's new clip has
arrived, or when the user has asked for that.
"""

import json
from collections.abc import Collection, Iterable

from ...spec.batch import BatchRow
from ...spec.errors import InvalidRequest
from ...spec.job import Failure
from ...spec.jsontext import brief
from ...spec.review import Rejection
from ..manifest.columns import letters
from .columns import Columns
from .layout import Layout
from .left_out import LeftOut
from .names import NamePattern, as_compared
from .options import Options
from .samples import File, Sample, sample_of, score_fields
from .slots import Slot, Slots
from .splits import TRAIN, split_by_column, split_by_share

DELETED = Failure(
    code="deleted",
    message="The server no longer has the clip: its job was deleted, by its owner or by retention",
)
_NO_CLIP = Failure(code="other_format", message="Its job made no clip or image")


class Plan:
    """Call `add_found`, then `add_rows`, then `finish`."""

    def __init__(
        self,
        slots: Slots,
        layout: Layout,
        left_out: LeftOut,
        options: Options,
        include_flagged: bool | None,
    ) -> None:
        self._slots, self._layout, self._left_out = slots, layout, left_out
        self._options, self._include_flagged = options, include_flagged
        self._pattern = NamePattern(options.name_pattern) if options.name_pattern else None
        self._unlisted: dict[int, tuple[Sample, Failure]] = {}
        self.leftovers: dict[int, set[str]] = {}
        """By row number, the places of further samples that an interrupted export left."""
        self.rows_ended = 0
        self.warnings: list[str] = []

    def add_found(self, found: Iterable[Sample], rejections: Iterable[Rejection]) -> None:
        # A job that is rendered again gives the same clip under another id.
        reasons = {
            key: Failure(code="rejected", message=each.reason)
            for each in rejections
            for key in (each.job_id, (each.id, each.output_index, each.sha256))
        }
        for sample in found:
            record, slot = sample.record, Slot(sample.number, sample)
            if earlier := self._slots[slot.number].had:
                self.leftovers.setdefault(slot.number, set()).update(earlier.places.values())
                self._unlisted.pop(slot.number, None)
            content = record["id"], record["output_index"], sample.sha256
            if reason := reasons.get(record["job_id"]) or reasons.get(content):
                slot.removal, self._unlisted[slot.number] = "rejected", (sample, reason)
            elif record["flag"] and self._include_flagged is False:
                slot.removal = "removed"
            self._slots.save(slot)

    def add_rows(self, rows: Iterable[BatchRow]) -> None:
        """`rows` are all those that have ended or were pruned."""
        for row in rows:
            slot = self._slots[row.number]
            self._unlisted.pop(row.number, None)
            if row.status == "pruned":
                slot.removal = "pruned"
            else:
                self.rows_ended += 1
                if reason := self._take(row, slot):
                    self._left_out.add(row.id, row.output_index, row.job_id or "", reason)
            if slot.had or slot.wanted:
                self._slots.save(slot)
        for sample, reason in self._unlisted.values():  # Their rows have yet to end again.
            self._left_out.add_sample(sample, reason)

    def finish(self, untyped_columns: Collection[str]) -> None:
        """Raises an error if the options do not suit the rows."""
        if self._options.best:
            self._keep_the_best(self._options.best)
        self._columns, splits = Columns(untyped_columns), set()
        for sample in filter(None, (slot.sample for slot in self._slots)):
            self._columns.survey(sample.record)
            splits.add(self._split_of(sample))
        self._layout.prepare(self._columns)
        self.warnings += self._columns.warnings()
        if splits == {""}:
            column = brief(self._options.split_column)
            raise InvalidRequest(f"split_column: no row has a value in a column named {column}")
        for name in (self._options.split or {}).keys() - splits if splits else ():
            self.warnings.append(f"No row falls into the split {name}; it needs a larger share")
        for sample in filter(None, (slot.sample for slot in self._slots)) if self._pattern else ():
            self._reserve_name(self.placed(sample, sample))

    def placed(self, sample: Sample, like: Sample) -> Sample:
        """`sample` with all of its columns, in the split and under the name that `like` gets."""
        split = {"split": self._split_of(like) or TRAIN} if self._options.has_splits else {}
        sample = Sample(self._columns.complete(sample.record) | split, sample.places)
        name = None
        if self._pattern:
            name = self._pattern.name_of(self._columns.complete(like.record) | split)
        files = {
            artifact: File(self._layout.path_of(sample, artifact, name) + file.suffix, file.sha256)
            for artifact, file in sample.files.items()
        }
        return sample.with_files(files, sample.places)

    def _take(self, row: BatchRow, slot: Slot) -> Failure | None:
        """Fill the row's slot, and return why the row is to be listed as left out, if it is."""
        if row.decision == "rejected":
            return row.reason
        if row.job is None:
            slot.job_is_gone = True
            if slot.kept and slot.kept.record["job_id"] == row.job_id:
                slot.kept.record.update(score_fields(row.verdict))
            return None if slot.kept else DELETED
        flag_is_fine = self._include_flagged
        if flag_is_fine is None:
            flag_is_fine = row.decision == "accepted" or bool(slot.had and slot.had.record["flag"])
        if not (row.status == "succeeded" or (row.status == "flagged" and flag_is_fine)):
            return row.reason
        if row.job.output is None:
            return _NO_CLIP
        if refusal := self._layout.refusal(sample := sample_of(row, row.job)):
            return refusal
        slot.wanted = sample
        if slot.had and slot.had.sha256 == sample.sha256:
            slot.removal = None  # Only an earlier job with the same clip was rejected.
        return None

    def _keep_the_best(self, count: int) -> None:
        samples, scores = self._slots.count()
        beyond, only_here = self._slots.beyond_the_best(count), 0
        if beyond and not scores:
            raise InvalidRequest(
                f"best: none of the {samples:,} clips has a score; give them one with "
                "`reelq batch judge` or `reelq batch score`"
            )
        reason = Failure(code="not_best", message=f"It is not among the best {count} of its row")
        for slot in (self._slots[number] for number, _ in beyond):
            if slot.wanted:
                self._left_out.add_sample(slot.wanted, reason)
                slot.wanted, slot.removal = None, slot.removal or "not_best"
                self._slots.save(slot)
            else:
                only_here += 1
        if unscored := sum(lacks_score for _, lacks_score in beyond):
            self.warnings.append(f"{unscored:,} clip(s) have no score, and so were ranked last")
        if only_here:
            self.warnings.append(
                f"{only_here:,} clip(s) are not among the best, but stay, since the export may "
                "have the only copy. Reject them to remove them"
            )

    def _split_of(self, sample: Sample) -> str:
        """Empty if the row has no value in the column that splits are taken from."""
        row_id = sample.record["id"]
        if (column := self._options.split_column) is None:
            return split_by_share(row_id, self._options.split or {})
        cells = json.loads(sample.record["metadata"]).items()
        value = next((value for name, value in cells if letters(name) == letters(column)), None)
        return split_by_column(row_id, value)

    def _reserve_name(self, sample: Sample) -> None:
        record = sample.record
        clip = f"output {record['output_index']} of row {brief(record['id'], 300)}"
        if (holder := self._slots.reserve(as_compared(sample.path), clip)) != clip:
            raise InvalidRequest(
                f"name_pattern: {holder} and {clip} would both be {brief(sample.path, 200)}; add "
                "{output_index} or {row_number} to the pattern"
            )
