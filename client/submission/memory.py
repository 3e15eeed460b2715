"""What a batch remembers of its earlier submissions."""

import itertools
from dataclasses import dataclass

from pydantic import RootModel

from ...spec.batch import Batch, Flags, Reading, RowFilter
from ...spec.errors import InvalidRequest
from ...spec.job import Job
from ...spec.jsontext import brief
from ..manifest.columns import UnclearColumns, metadata_flags
from ..manifest.table import Table
from ..review import Review
from ..session import Session

_ROWS_AS_EVIDENCE = 200


def fetch_flags(session: Session, name: str, finished: bool = False) -> Flags | None:
    """With `finished`, the flags of the last submission that was not cut short."""
    path, query = f"/batches/{name}/flags", {"finished": True} if finished else {}
    return session.ask(RootModel[Flags | None], "GET", path, params=query).root


@dataclass(frozen=True)
class Memory:
    flags: Flags | None
    evidence: list[Job]
    """Some jobs of a batch that did not store how its file was read, as releases 1 and 2 did not.

    They show how it was read, so that its clips are not rendered again by surprise.
    """

    @classmethod
    def of(cls, session: Session, batch: Batch) -> "Memory":
        flags = fetch_flags(session, batch.name)
        if flags and flags.reading:
            return cls(flags, [])
        rows = itertools.islice(Review(session, batch.name).rows(RowFilter()), _ROWS_AS_EVIDENCE)
        return cls(flags, [row.job for row in rows if row.job])

    def flags_for(self, is_dataset: bool) -> Flags | None:
        flags = self.flags or Flags()
        had_stats = any("action_stats" in job.request for job in self.evidence)
        if is_dataset and had_stats and "action_stats" not in flags.defaults:
            return flags.model_copy(update={"reading": Reading(dataset_stats=True)})
        return self.flags

    def check(self, table: Table) -> None:
        """Refuse a table that is now read otherwise than it was for the batch's rows."""
        metadata = {name for job in self.evidence for name in _columns_with_values(job)}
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
        kinds = self.flags.defaults.get("controls", {}).keys() if self.flags else set()
        kinds &= table.flags.defaults.get("controls", {}).keys()
        for job in self.evidence:
            if dropped := kinds - job.request.get("controls", {}).keys():
                raise InvalidRequest(
                    f"The batch did not apply --control {min(dropped)} to rows with controls of "
                    "their own, and now would. Pass --reset-flags and all your flags: with "
                    "--control to render them anew, or without it to keep their clips"
                )


def _columns_with_values(job: Job) -> list[str]:
    return [name for name, value in (job.metadata or {}).items() if value not in (None, "")]
