"""Works out what a manifest would do to a batch, and changes nothing."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import RootModel

from ...spec.batch import Batch, Flags, Reading, RowFilter, RowsTaken
from ...spec.errors import InvalidRequest
from ...spec.job import Job
from ...spec.jsontext import brief
from ...spec.request import RELEASE
from ...spec.upload import inputs_of, with_inputs
from ..calls import JSON, body_of, in_calls
from ..manifest import Manifest
from ..manifest.columns import UnclearColumns, metadata_flags
from ..manifest.files import expected_attachment_id, expected_id
from ..manifest.flags import as_keywords
from ..manifest.manifest import Table
from ..review import Review
from ..session import Session

_OLD_JOBS_EXAMINED = 200
OnProgress = Callable[[str, int, int], None]
"""A function that gets the current stage's name, how much of it is done, and its total."""

_COUNTS = RowsTaken.model_fields.keys() - {"to_send", "to_render"}


def fetch_flags(session: Session, name: str, finished: bool = False) -> Flags | None:
    """Fetch a batch's flags. With `finished`, those of its last submission that was completed."""
    path = f"/batches/{name}/flags"
    query = {"finished": True} if finished else {}
    return session.ask(RootModel[Flags | None], "GET", path, params=query).root


@dataclass(frozen=True)
class _BatchMemory:
    """What a batch remembers of its earlier submissions."""

    flags: Flags | None
    old_jobs: list[Job]
    """Some jobs of a batch that did not store how its file was read, as releases 1 and 2 did not.

    They show how it was read, so that its clips are not rendered again by surprise.
    """

    @classmethod
    def of(cls, session: Session, batch: Batch) -> "_BatchMemory":
        flags = fetch_flags(session, batch.name)
        if flags and flags.reading:
            return cls(flags, [])
        rows = itertools.islice(Review(session, batch.name).rows(RowFilter()), _OLD_JOBS_EXAMINED)
        return cls(flags, [row.job for row in rows if row.job])

    def flags_for(self, is_dataset: bool) -> Flags | None:
        """Return the flags to inherit, with what the old jobs show of a dataset's statistics."""
        flags = self.flags or Flags()
        had_stats = any("action_stats" in job.request for job in self.old_jobs)
        if is_dataset and had_stats and "action_stats" not in flags.defaults:
            return flags.model_copy(update={"reading": Reading(dataset_stats=True)})
        return self.flags

    def check(self, table: Table) -> None:
        """Refuse a table that is now read otherwise than it was for the batch's rows."""
        metadata = {name for job in self.old_jobs for name in _columns_with_values(job)}
        # `name` is metadata beside an `id`, and so are true actions outside forward dynamics.
        taken = [
            column
            for column, field in table.columns.fields.items()
            if column in metadata and field not in ("name", "action", "metadata")
        ]
        if taken:
            raise UnclearColumns(
                f"The batch has {brief(taken, 200)} as metadata, which would now change its clips. "
                f"Keep them with {metadata_flags(taken)}, or pass --reset-flags and all your flags "
                "to render them anew"
            )
        if self.flags is None:
            return
        kinds = self.flags.defaults.get("controls", {}).keys()
        kinds &= table.flags.defaults.get("controls", {}).keys()
        for job in self.old_jobs:
            if dropped := kinds - job.request.get("controls", {}).keys():
                raise InvalidRequest(
                    f"The batch did not apply --control {min(dropped)} to rows with controls of "
                    "their own, and now would. Pass --reset-flags and all your flags: with "
                    "--control to render them anew, or without it to keep their clips"
                )


def _columns_with_values(job: Job) -> list[str]:
    return [name for name, value in (job.metadata or {}).items() if value not in (None, "")]


@dataclass(frozen=True)
class Changes:
    """What a manifest does to a batch. Each output of a row counts as one row."""

    added: int
    changed: int
    unchanged: int
    skipped: int
    """Bad rows."""
    others: int
    """Rows of the batch that this manifest does not have, and that stay."""
    pruned: int
    """Such rows that `prune` takes out of the batch."""
    pruned_for_good: int
    """Pruned rows whose jobs were deleted, so that only an export can still have their clips."""
    updated: int
    """Unchanged rows whose job is updated in place, for example with new metadata."""
    restored: int
    """Changed or pruned rows that get back a clip that they had earlier."""
    redone: int
    """Added rows that are rendered again because the server no longer has their job."""
    superseded_clips: int
    """Finished clips that changed rows give up. They stay on the server, and can be restored."""
    superseded_gpu_hours: float
    inherited_flags: dict[str, Any]
    """The flags that the manifest left out and that the batch remembered."""
    earlier_flags: dict[str, Any] | None
    """The flags of the batch's last finished submission. None if that had none."""


class _ClipName(NamedTuple):
    id: str
    output_index: int


@dataclass
class Steps:
    """What there is to do. The two arrays have a byte for each of the table's clips."""

    to_send: bytearray = field(default_factory=bytearray)
    to_render: bytearray = field(default_factory=bytearray)
    to_prune: list[_ClipName] = field(default_factory=list)


class SubmissionPlan:
    """A manifest, read with the flags of its batch. `batch` is None until that is created."""

    def __init__(
        self, session: Session, manifest: Manifest, batch: Batch | None, reset_flags: bool
    ) -> None:
        self._session, self.manifest, self.batch = session, manifest, batch
        memory = _BatchMemory.of(session, batch) if batch else _BatchMemory(None, [])
        self.remembered = memory.flags
        flags = None if reset_flags else memory.flags_for(manifest.is_dataset)
        self.table, self._inherited = manifest.read(flags, batch.release if batch else RELEASE)
        if not reset_flags:
            memory.check(self.table)
        self.destination = dict(self.table.destination)
        if batch:
            self.destination.setdefault("pool", batch.pool)

    def compare(self, prune: bool, report: OnProgress) -> tuple[Changes, Steps]:
        """Ask the server what each good row would do."""
        steps, total = Steps(), len(self.manifest)
        sums: dict[str, Any] = dict.fromkeys(_COUNTS, 0)
        unmatched = self.batch.rows if self.batch else 0
        if self.batch:
            for rows in in_calls(self._clips_with_ids(self.batch.tenant)):
                if unmatched <= 0 and not self.batch.pruned:
                    break
                report("Comparing", len(steps.to_send), total)
                taken = self._preview(self.batch.name, rows)
                steps.to_send += _marks(taken.to_send, len(rows))
                steps.to_render += _marks(taken.to_render, len(rows))
                for name in _COUNTS:
                    sums[name] += getattr(taken, name)
                unmatched -= taken.changed + taken.unchanged + taken.redone
            report("Comparing", total, total)
        # Once all of the batch's rows have been met, the rest can only be new.
        new = total - len(steps.to_send)
        steps.to_send += b"\1" * new
        steps.to_render += b"\1" * new
        sums["added"] += new

        others, deleted = max(unmatched, 0), 0
        if prune and others and not self.manifest.bad_rows:
            steps.to_prune, deleted = self._rows_to_prune()
        changes = Changes(
            superseded_gpu_hours=sums.pop("superseded_gpu_seconds") / 3600,
            **sums,
            skipped=self.manifest.bad_rows,
            others=0 if self.manifest.sample else others - len(steps.to_prune),
            pruned=len(steps.to_prune),
            pruned_for_good=deleted,
            inherited_flags=self._inherited,
            earlier_flags=self._earlier_flags(),
        )
        return changes, steps

    def _clips_with_ids(self, tenant: str) -> Iterator[dict[str, Any]]:
        """Yield the clips, with the id that each file has or would get as an upload."""
        id_of = functools.lru_cache(4096)(expected_id)
        attachment_id_of = functools.lru_cache(4096)(expected_attachment_id)
        for clip in self.table.rows.clips():
            for attachment in clip.get("attachments", {}).values():
                attachment["id"] = attachment_id_of(tenant, attachment["id"])
            files = inputs_of(clip)
            yield with_inputs(clip, {name: id_of(tenant, file) for name, file in files.items()})

    def _preview(self, name: str, rows: list[bytes]) -> RowsTaken:
        fields = {"defaults": self.table.shared, "dry_run": True, "itemize": True}
        body, path = body_of(fields, "rows", rows), f"/batches/{name}/rows"
        return self._session.ask(RowsTaken, "POST", path, content=body, headers=JSON)

    def _rows_to_prune(self) -> tuple[list[_ClipName], int]:
        """Return the batch's rows that the table lacks, and how many of them have no job."""
        assert self.batch
        lacking, deleted = [], 0
        for row in Review(self._session, self.batch.name).rows(RowFilter()):
            if not self.table.rows.has(row.id, row.output_index):
                lacking.append(_ClipName(row.id, row.output_index))
                if row.job is None:
                    deleted += 1
        return lacking, deleted

    def _earlier_flags(self) -> dict[str, Any] | None:
        flags = self.remembered
        if self.batch and self.batch.incomplete:
            flags = fetch_flags(self._session, self.batch.name, finished=True)
        return as_keywords(flags) if flags else None


def _marks(positions: list[int], count: int) -> bytearray:
    marks = bytearray(count)
    for position in positions:
        marks[position] = 1
    return marks
