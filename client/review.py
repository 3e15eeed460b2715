"""Lists a batch's rows and reviews its clips, any number at a time."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from ..spec.batch import DEFAULT_SCORE, BatchRow, RowFilter, RowPage, check_score_name
from ..spec.errors import InvalidRequest
from ..spec.jsontext import brief
from ..spec.review import Clip, Rejection, RejectionPage, Reviewed, ScoredClip, Verb
from ..spec.views import prompt_of
from .calls import JSON, body_of, in_calls
from .session import Session

_ROWS_PER_PAGE = 200


class Row(BatchRow, Mapping[str, Any]):
    """A batch's row, with the API's attributes. As a mapping it is flat, for a DataFrame."""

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
            "prompt": prompt_of(request) if request else None,
            "seed": request.get("seed"),
            "url": output.url if output else None,
            "message": self.reason.message if self.reason else None,
            "job_id": self.job_id,
            "first_job_id": self.first_job_id,
        }
        for name, verdict in self.scores.items():
            if name != DEFAULT_SCORE:
                columns[f"scores.{name}"] = verdict.score
        for name, value in (request.get("metadata") or {}).items():
            # If the row is passed to a review, these would be taken for that review's own.
            is_taken = name in columns or name in ("reason", "answer")
            is_taken = is_taken or (name == "camera" and "views" in request)
            columns[f"metadata.{name}" if is_taken else name] = value
        return columns

    def __getitem__(self, column: str) -> Any:
        return self._columns[column]

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)


class Review:
    """The calls on one batch's rows and clips."""

    def __init__(self, session: Session, batch: str) -> None:
        self._session, self._path = session, f"/batches/{batch}"

    def rows(self, only: RowFilter) -> Iterator[BatchRow]:
        query = only.model_dump(exclude_defaults=True, warnings=False) | {"limit": _ROWS_PER_PAGE}
        return self._session.pages(RowPage, f"{self._path}/rows", query)

    def rejections(self) -> Iterator[Rejection]:
        return self._session.pages(RejectionPage, f"{self._path}/rejections", {"limit": 1000})

    def change(
        self, verb: Verb, clips: Iterable[Clip | Mapping[str, Any]], alone: bool = False
    ) -> Reviewed:
        """Reject, accept, reseed or prune the clips. If the batch lacks one, none is changed.

        The other cameras of their variants go with them, unless `alone` is set.
        """
        calls = _checked_calls(Clip, clips)
        if verb == "reseed":
            # A call that names jobs can be repeated, where one that names rows would reseed twice.
            found = self._post(verb, calls, dry_run=True, alone=alone).job_ids
            calls = list(in_calls({"job_id": job_id} for job_id in dict.fromkeys(found)))
        elif len(calls) > 1:
            self._post(verb, calls, dry_run=True)
        return self._post(verb, calls, alone=alone)

    def score(
        self,
        clips: Iterable[ScoredClip | Mapping[str, Any]],
        name: str,
        model: str | None,
        question: str | None = None,
    ) -> Reviewed:
        """Store the clips' scores. If the batch lacks one of them, none is stored."""
        check_score_name(name)
        calls = _checked_calls(ScoredClip, clips)
        if len(calls) > 1:
            self._post("scores", calls, dry_run=True, name=name)
        return self._post("scores", calls, name=name, model=model, question=question)

    def _post(self, route: str, calls: list[list[bytes]], **fields: Any) -> Reviewed:
        """Make the calls, and add up their answers."""
        sums, path = Reviewed().model_dump(), f"{self._path}/{route}"
        for clips in calls or [[]]:  # Even without clips, an unknown batch gets its error.
            body = body_of(fields, "clips", clips)
            answer = self._session.ask(Reviewed, "POST", path, content=body, headers=JSON)
            for name, value in answer:
                sums[name] += value
        return Reviewed(**sums)


def _checked_calls(
    kind: type[Clip], clips: Iterable[Clip | Mapping[str, Any]]
) -> list[list[bytes]]:
    checked = (clip if isinstance(clip, Clip) else _parse(kind, clip) for clip in clips)
    return list(in_calls(clip.model_dump(exclude_none=True) for clip in checked))


def _parse(kind: type[Clip], fields: Mapping[str, Any]) -> Clip:
    """Check a clip's fields. Other keys are ignored, so a row with a score can be rejected too."""
    try:
        return kind.model_validate({key: fields[key] for key in kind.model_fields if key in fields})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        raise InvalidRequest(f"{brief(dict(fields), 200)}: {cause}") from None
