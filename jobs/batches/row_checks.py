"""Checks submitted rows and prepares their jobs for insertion, before any lock is taken."""

import hashlib
import json
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
    with_labels_kept,
)
from ...spec.card import ModelCard
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, check_json
from ...spec.request import JobRequest, parse_fields, parse_request
from ...spec.upload import Sources
from ..db.database import Database
from ..db.tables import BatchRecord, RowRecord, identity_of
from ..db.texts import Packed, TextStore, to_json
from ..queue import upsampling
from ..queue.new_jobs import JobForecast, forecast
from ..storage import uploads
from . import attachments

_PROBLEMS_SHOWN = 5
_ROWS_BETWEEN_YIELDS = 50
_with_sorted_keys = json.JSONEncoder(sort_keys=True).encode


@dataclass(slots=True, kw_only=True)
class Draft:
    """A checked row, with the job that it would get."""

    identity: str
    row_id: str
    output_index: int
    digest: str
    request: Packed
    forecast: JobForecast
    upsampling_key: str | None
    inputs: Sources
    """Its inputs, as far as they have been uploaded."""
    batch_release: int
    """The release whose defaults apply, unless the request names one."""
    sources: str | None = None
    """As JSON, the path or URL that each input came from."""
    group_name: str | None = None
    attachments: str | None = None
    """As JSON, the id and name of each column's file."""
    adapter: str | None = None
    is_reseeded: bool = False

    @property
    def seed(self) -> int:
        return int(json.loads(self.request.document)["seed"])

    @property
    def seed_name(self) -> str:
        """The name from which reseeding derives its next seed."""
        return self.group_name or self.row_id

    def with_seed(self, seed: int) -> "Draft":
        document = to_json(json.loads(self.request.document) | {"seed": seed})
        return replace(self, request=Packed(document, self.request.negative_digest))

    def reseeded(self, used: Collection[int | None]) -> "Draft":
        """Return the draft with the first seed of its row's sequence that is not among `used`."""
        seed = self.seed
        while seed in used:
            seed = next_seed(seed, self.seed_name)
        return replace(self.with_seed(seed), is_reseeded=True)


class _SharedNegative(NamedTuple):
    """The negative prompt of the rows that have none of their own."""

    fields: dict[str, Any]
    """What to add to each of their requests."""
    digest: str | None
    """The prompt's key in `texts`, if it is stored there."""


class Drafter:
    """Drafts the rows of one call, and does only once the work that they share."""

    def __init__(
        self, db: Database, texts: TextStore, batch: BatchRecord, card: ModelCard | None
    ) -> None:
        self._db, self._batch, self._card = db, batch, card
        self._texts = texts.for_one_call()
        self._forecasts: dict[str, JobForecast] = {}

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
                draft = self._draft(defaults | row, negative)
                if draft.identity in drafts:
                    raise InvalidRequest(f"id: {brief(draft.row_id)} is also an earlier row's")
                drafts[draft.identity] = draft
            except InvalidRequest as error:
                problems.append(f"rows[{index}]: {error}")
        if problems:
            raise InvalidRequest(
                f"Nothing was queued, as {len(problems)} of {len(new.rows)} rows cannot run. "
                + ". ".join(problems[:_PROBLEMS_SHOWN])
            )
        return list(drafts.values())

    def draft_again(self, row: RowRecord, stored: Packed) -> Draft:
        """Draft a row from its job's stored request."""
        fields = json.loads(stored.document)
        request = parse_request({key: value for key, value in fields.items() if value is not None})
        inputs = uploads.sources_for(self._db, self._batch.tenant, request)
        return Draft(
            identity=row.identity,
            row_id=row.row_id,
            output_index=row.output_index,
            digest=row.digest,
            request=Packed(to_json(fields), stored.negative_digest),
            forecast=self._forecast(request, fields, inputs),
            upsampling_key=upsampling.key_of(self._batch.id, row.row_id, request),
            inputs=inputs,
            batch_release=self._batch.release,
            sources=row.sources,
            group_name=row.group_name,
            attachments=row.attachments,
        )

    def _store_negative(self, prompt: object) -> _SharedNegative:
        """Store the rows' shared negative prompt once, since it may be far larger than a row."""
        if prompt is None:
            return _SharedNegative({}, None)
        try:
            parse_fields({"negative_prompt": prompt})
        except InvalidRequest as error:
            raise InvalidRequest(f"defaults: {error}") from None
        packed = self._texts.pack({"negative_prompt": prompt})
        return _SharedNegative(json.loads(packed.document), packed.negative_digest)

    def _draft(self, row: dict[str, Any], negative: _SharedNegative) -> Draft:
        if "id" not in row:
            raise InvalidRequest("id: this is required, so that sending a row twice is safe")
        name = row_id(row.pop("id"))
        index = row.pop("output_index", 0)
        if type(index) is not int or not 0 <= index < MAX_OUTPUTS:
            raise InvalidRequest(f"output_index: {brief(index)} is not from 0 to {MAX_OUTPUTS - 1}")
        sources = _checked_sources(row.pop("sources")) if "sources" in row else None
        group = row.pop("group", None)
        group_name = None if group is None else row_id(group, "group")
        files = attachments.checked(row.pop("attachments", None))
        if files:
            row = with_labels_kept(row)
        if row.get("seed") is None:
            row["seed"] = seed_from(group_name or name) + index
        request = parse_request(row)
        self._check_destination(request)

        fields = request.model_dump(mode="json", exclude_unset=True, exclude=BATCH_WIDE)
        inputs = uploads.sources_for(self._db, self._batch.tenant, request)
        needs = self._forecast(request, fields, inputs)
        if "negative_prompt" in fields:
            packed = self._texts.pack(fields | {"priority": "bulk"})
        else:
            fields |= negative.fields
            packed = Packed(to_json(fields | {"priority": "bulk"}), negative.digest)
        default_negative = self._card.negative_prompt if self._card else ""
        return Draft(
            identity=identity_of(self._batch.id, name, index),
            row_id=name,
            output_index=index,
            digest=_digest(fields, packed.negative_digest, default_negative),
            request=packed,
            forecast=needs,
            upsampling_key=upsampling.key_of(self._batch.id, name, request),
            inputs=inputs,
            batch_release=self._batch.release,
            sources=sources,
            group_name=group_name,
            attachments=files,
            adapter=request.lora.name if request.lora else None,
        )

    def _forecast(
        self, request: JobRequest, fields: dict[str, Any], inputs: Sources
    ) -> JobForecast:
        """Return what the job will need. Rows that differ only in content share one forecast."""
        shape = shape_of(fields)
        if shape not in self._forecasts:
            needs = forecast(request.stored_by(self._batch.release), self._card, inputs)
            # A warning may be about this row's prompt. The worker adds each job's own later.
            self._forecasts[shape] = replace(needs, warnings=())
        return self._forecasts[shape]

    def _check_destination(self, request: JobRequest) -> None:
        """Refuse a row that asks for another priority, model or pool than the batch's."""
        check_fits_batch(request)
        for field in ("model", "pool"):
            asked = getattr(request, field)
            if asked and not self._batch.has(field, asked, self._card):
                raise InvalidRequest(f"{field}: {brief(asked)} is not the batch's; leave it out")


def _checked_sources(sources: object) -> str:
    """Check a row's `sources`, and return them as JSON."""
    if not isinstance(sources, dict) or not all(isinstance(path, str) for path in sources.values()):
        raise InvalidRequest(f'sources: {brief(sources)} is not like {{"input": "frames/a.png"}}')
    check_json(sources, ("sources",))
    text = to_json(sources)
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise InvalidRequest(f"sources: is over the limit of {MAX_SOURCE_CHARACTERS:,} characters")
    return text


def _digest(fields: dict[str, Any], stored_negative: str | None, default_negative: str) -> str:
    """Return a hash of a request, in which only a prompt's keys have an order.

    Batches store it, so it must never change.
    """
    negative = fields.get("negative_prompt", None if default_negative else "")
    prompts = {
        "prompt": json.dumps(fields["prompt"]),
        "negative_prompt": stored_negative or json.dumps(negative),
    }
    if fields.get("views"):
        prompts["views"] = json.dumps(fields["views"])
    return hashlib.sha256(_with_sorted_keys(fields | prompts).encode()).hexdigest()[:32]
