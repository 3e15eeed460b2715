"""Checks submitted rows and prepares their jobs for insertion, before any lock is taken."""

import hashlib
import json
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from ...spec.batch import (
    BATCH_WIDE,
    MAX_OUTPUTS,
    MAX_SOURCE_CHARACTERS,
    NewRows,
    check_fits_batch,
    next_seed,
    row_id,
    seed_from,
    shape_of,
)
from ...spec.card import ModelCard
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, check_json
from ...spec.request import JobRequest, parse_fields, parse_request
from ...spec.upload import Sources
from ..db.database import Database
from ..db.tables import BatchRecord, RowRecord, identity_of
from ..db.texts import Texts, to_json
from ..queue import upsampling
from ..queue.intake import forecast
from ..storage import uploads

_PROBLEMS_SHOWN = 5
_ROWS_BETWEEN_YIELDS = 50
_with_sorted_keys = json.JSONEncoder(sort_keys=True).encode


@dataclass(slots=True)
class Draft:
    """A checked row, with the job that it would get."""

    identity: str
    row_id: str
    output_index: int
    digest: str
    columns: dict[str, Any]
    """The columns of the job that follow from its request."""
    inputs: Sources
    """Its inputs, as far as they have been uploaded."""
    batch_release: int
    """The release whose defaults apply, unless the request names one."""
    sources: str | None = None
    """As JSON, the path or URL that each input came from."""
    adapter: str | None = None
    is_reseeded: bool = False

    @property
    def seed(self) -> int:
        return int(json.loads(self.columns["request"])["seed"])

    def with_seed(self, seed: int) -> "Draft":
        request = to_json(json.loads(self.columns["request"]) | {"seed": seed})
        return replace(self, columns=self.columns | {"request": request})

    def reseeded(self, used: Collection[int | None]) -> "Draft":
        """The draft with the first seed of its row's sequence that is not among `used`."""
        seed = self.seed
        while seed in used:
            seed = next_seed(seed, self.row_id)
        return replace(self.with_seed(seed), is_reseeded=True)


class Drafter:
    def __init__(
        self, db: Database, texts: Texts, batch: BatchRecord, card: ModelCard | None
    ) -> None:
        self._db = db
        self._texts, self._batch, self._card = texts.for_one_call(), batch, card
        self._forecasts: dict[str, dict[str, Any]] = {}

    def draft_all(self, new: NewRows) -> list[Draft]:
        """Draft every row, or raise an error that names the bad ones."""
        defaults = dict(new.defaults)
        negative = self._store_negative(defaults.pop("negative_prompt", None))
        drafts: dict[str, Draft] = {}
        problems = []
        for index, row in enumerate(new.rows):
            if index % _ROWS_BETWEEN_YIELDS == 0:
                time.sleep(0)  # Yield the GIL, so that other requests are not delayed.
            try:
                draft = self._draft(defaults | row, *negative)
                if drafts.setdefault(draft.identity, draft) is not draft:
                    raise InvalidRequest(f"id: {brief(draft.row_id)} is also an earlier row's")
            except InvalidRequest as error:
                problems.append(f"rows[{index}]: {error}")
        if problems:
            raise InvalidRequest(
                f"Nothing was queued, as {len(problems)} of {len(new.rows)} rows cannot run. "
                + ". ".join(problems[:_PROBLEMS_SHOWN])
            )
        return list(drafts.values())

    def draft_again(self, row: RowRecord, document: str, negative_digest: str | None) -> Draft:
        """Draft a row from its job's stored request."""
        fields = json.loads(document)
        request = parse_request({key: value for key, value in fields.items() if value is not None})
        stored = {"request": to_json(fields), "request_negative": negative_digest}
        inputs = uploads.sources_for(self._db, self._batch.tenant, request)
        columns = self._forecast(request, fields, inputs) | stored
        columns["upsampling"] = upsampling.key_of(self._batch.id, row.row_id, request)
        place = row.identity, row.row_id, row.output_index
        return Draft(*place, row.digest, columns, inputs, self._batch.release, row.sources)

    def _store_negative(self, prompt: object) -> tuple[dict[str, Any], str | None]:
        """Store the rows' shared negative prompt once, since it may be far larger than a row.

        Returns the fields to put in each request, and the prompt's digest if it is stored apart.
        """
        if prompt is None:
            return {}, None
        try:
            parse_fields({"negative_prompt": prompt})
        except InvalidRequest as error:
            raise InvalidRequest(f"defaults: {error}") from None
        document, digest = self._texts.pack({"negative_prompt": prompt})
        return json.loads(document), digest

    def _draft(self, row: dict[str, Any], negative: dict[str, Any], stored: str | None) -> Draft:
        if "id" not in row:
            raise InvalidRequest("id: this is required, so that sending a row twice is safe")
        name, index = row_id(row.pop("id")), row.pop("output_index", 0)
        if type(index) is not int or not 0 <= index < MAX_OUTPUTS:
            raise InvalidRequest(f"output_index: {brief(index)} is not from 0 to {MAX_OUTPUTS - 1}")
        sources = _checked_sources(row.pop("sources")) if "sources" in row else None
        if row.get("seed") is None:
            row["seed"] = seed_from(name) + index
        request = parse_request(row)
        self._check_destination(request)

        fields = request.model_dump(mode="json", exclude_unset=True, exclude=BATCH_WIDE)
        inputs = uploads.sources_for(self._db, self._batch.tenant, request)
        columns = self._forecast(request, fields, inputs)
        if "negative_prompt" in fields:
            document, stored = self._texts.pack(fields | {"priority": "bulk"})
        else:
            document = to_json((fields := fields | negative) | {"priority": "bulk"})
        columns = columns | {"request": document, "request_negative": stored}
        columns["upsampling"] = upsampling.key_of(self._batch.id, name, request)
        identity = identity_of(self._batch.id, name, index)
        digest = _digest(fields, stored, self._card.negative_prompt if self._card else "")
        adapter = request.lora.name if request.lora else None
        return Draft(
            identity, name, index, digest, columns, inputs, self._batch.release, sources, adapter
        )

    def _forecast(
        self, request: JobRequest, fields: dict[str, Any], inputs: Sources
    ) -> dict[str, Any]:
        """The job's steps and work, computed once for all rows that differ only in content."""
        shape = shape_of(fields)
        if shape not in self._forecasts:
            self._forecasts[shape] = forecast(
                request.stored_by(self._batch.release), self._card, inputs
            )
            # A warning may be about this row's prompt. The worker adds each job's own later.
            self._forecasts[shape].pop("warnings", None)
        return self._forecasts[shape]

    def _check_destination(self, request: JobRequest) -> None:
        check_fits_batch(request)
        for field in ("model", "pool"):
            if (asked := getattr(request, field)) and not self._batch.has(field, asked, self._card):
                raise InvalidRequest(f"{field}: {brief(asked)} is not the batch's; leave it out")


def _checked_sources(sources: object) -> str:
    if not isinstance(sources, dict) or not all(isinstance(each, str) for each in sources.values()):
        raise InvalidRequest(f'sources: {brief(sources)} is not like {{"input": "frames/a.png"}}')
    check_json(sources, ("sources",))
    if len(text := to_json(sources)) > MAX_SOURCE_CHARACTERS:
        raise InvalidRequest(f"sources: is over the limit of {MAX_SOURCE_CHARACTERS:,} characters")
    return text


def _digest(fields: dict[str, Any], stored_negative: str | None, default_negative: str) -> str:
    """A hash of a request, in which only a prompt's keys have an order. Batches store it."""
    negative = fields.get("negative_prompt", None if default_negative else "")
    prompts = {
        "prompt": json.dumps(fields["prompt"]),
        "negative_prompt": stored_negative or json.dumps(negative),
    }
    return hashlib.sha256(_with_sorted_keys(fields | prompts).encode()).hexdigest()[:32]
