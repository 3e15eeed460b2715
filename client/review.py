"""Calls the routes that list a batch's rows and review its clips, any number at a time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from ..spec.batch import BatchRow, RowFilter, RowPage
from ..spec.errors import InvalidRequest
from ..spec.jsontext import brief
from ..spec.review import Clip, Rejection, RejectionPage, Reviewed, ScoredClip, Verb
from .session import Session

Named = Iterable[str | int | BatchRow | Mapping[str, Any]]
_Kind = TypeVar("_Kind", bound=Clip)

_ROWS_A_PAGE = 200
_CLIPS_A_CALL = 150  # These fit into a call even if each has the longest reason.


class Review:
    def __init__(self, session: Session, batch: str) -> None:
        self._session, self._path = session, f"/batches/{batch}"

    def rows(self, only: RowFilter) -> Iterator[BatchRow]:
        query = only.model_dump(exclude_defaults=True, warnings=False) | {"limit": _ROWS_A_PAGE}
        return self._session.pages(RowPage, f"{self._path}/rows", query)

    def rejections(self) -> Iterator[Rejection]:
        return self._session.pages(RejectionPage, f"{self._path}/rejections", {"limit": 1000})

    def change(self, verb: Verb, clips: Sequence[Clip]) -> Reviewed:
        """If the batch lacks one of the clips, none is changed."""
        if verb == "reseed":
            # A call that names jobs can be repeated, where one that names rows would reseed twice.
            found = self._post(verb, clips, dry_run=True).job_ids
            clips = [Clip(job_id=job_id) for job_id in dict.fromkeys(found)]
        elif len(clips) > _CLIPS_A_CALL:
            self._post(verb, clips, dry_run=True)
        return self._post(verb, clips)

    def score(
        self, clips: Sequence[ScoredClip], model: str | None, question: str | None = None
    ) -> Reviewed:
        if len(clips) > _CLIPS_A_CALL:
            self._post("scores", clips, dry_run=True)
        return self._post("scores", clips, model=model, question=question)

    def _post(self, route: str, clips: Sequence[Clip], **more: Any) -> Reviewed:
        sums = Reviewed().model_dump()
        for start in range(0, max(len(clips), 1), _CLIPS_A_CALL):
            some = [
                each.model_dump(exclude_none=True) for each in clips[start : start + _CLIPS_A_CALL]
            ]
            body = {"clips": some, **more}
            for name, value in self._session.ask(
                Reviewed, "POST", f"{self._path}/{route}", json=body
            ):
                sums[name] += value
        return Reviewed(**sums)


def as_clips(named: Named, reason: str | None = None) -> list[Clip]:
    def fields(each: object) -> Mapping[str, Any]:
        if isinstance(each, BatchRow):
            return {"id": each.id, "output_index": each.output_index, "job_id": each.job_id}
        return each if isinstance(each, Mapping) else {"id": each}

    entries = [named] if isinstance(named, str | BatchRow | Mapping) else named
    return [_parse(Clip, {"reason": reason, **fields(each)}) for each in entries]


def as_scores(scores: Iterable[Mapping[str, Any]]) -> list[ScoredClip]:
    return [_parse(ScoredClip, each) for each in scores]


def _parse(kind: type[_Kind], fields: Mapping[str, Any]) -> _Kind:
    """Other keys are ignored, so that an export's record names its clip."""
    try:
        return kind.model_validate({key: fields[key] for key in kind.model_fields if key in fields})
    except ValidationError as error:
        problem = error.errors()[0]
        cause = ": ".join([*map(str, problem["loc"]), problem["msg"].removeprefix("Value error, ")])
        raise InvalidRequest(f"{brief(dict(fields), 200)}: {cause}") from None
