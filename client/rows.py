"""A batch's row as Python programs get it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from ..spec.batch import BatchRow


class Row(BatchRow, Mapping[str, Any]):
    """Has the attributes of the API's row. As a mapping it is flat, so a DataFrame takes it."""

    @cached_property
    def _columns(self) -> dict[str, Any]:
        request = self.job.request if self.job else {}
        output = self.job.output if self.job else None
        columns = {
            "id": self.id,
            "output_index": self.output_index,
            "status": self.status,
            "decision": self.decision,
            "score": self.verdict.score if self.verdict else None,
            "prompt": request.get("prompt"),
            "seed": request.get("seed"),
            "url": output.url if output else None,
            "message": self.reason.message if self.reason else None,
            "job_id": self.job_id,
            "first_job_id": self.first_job_id,
        }
        for name, value in (request.get("metadata") or {}).items():
            # These two would be taken for a review's own, if the row is given back to one.
            is_taken = name in columns or name in ("reason", "answer")
            columns[f"metadata.{name}" if is_taken else name] = value
        return columns

    def __getitem__(self, column: str) -> Any:
        return self._columns[column]

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
