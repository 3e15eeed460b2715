"""Checks the files that stay with a batch's rows, keeps them from expiring, and shows them."""

import json
from collections.abc import Callable, Mapping, Sequence

import sqlalchemy as sa
from pydantic import ValidationError

from ...spec.batch import MAX_ATTACHMENTS, Attachment, NewAttachment, row_id
from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief, check_json
from ..db.bulk import among, insert_many
from ..db.database import Database
from ..db.tables import RowRecord, attached, uploads
from ..db.texts import to_json

_EXAMPLE = '{"boxes": {"id": "file_…", "name": "a.json"}}'


def checked(attachments: object) -> str | None:
    """Check a row's `attachments`, and return them as JSON, or None if it has none."""
    if attachments in (None, {}):
        return None
    if not isinstance(attachments, dict):
        raise InvalidRequest(f"attachments: {brief(attachments)} is not like {_EXAMPLE}")
    if len(attachments) > MAX_ATTACHMENTS:
        raise InvalidRequest(f"attachments: a row takes at most {MAX_ATTACHMENTS}")
    check_json(attachments, ("attachments",))
    files = {}
    for column, file in sorted(attachments.items()):
        try:
            files[row_id(column, "attachments")] = NewAttachment.model_validate(file).model_dump()
        except ValidationError:
            raise InvalidRequest(
                f"attachments: {brief(column)} needs the id that POST /attachments gave, and a "
                f"name of up to 255 characters without a folder, as in {_EXAMPLE}"
            ) from None
    return to_json(files)


def ids_in(stored: str | None) -> set[str]:
    """Return the uploads that a row's stored attachments name."""
    return {file["id"] for file in json.loads(stored).values()} if stored else set()


def keep(db: Database, connection: sa.Connection, by_job: Mapping[str, str | None]) -> None:
    """Record the attachments that each of these jobs' rows has, in place of any before."""
    if not by_job:
        return
    connection.execute(attached.delete().where(among(db, attached.c.job_id, list(by_job))))
    entries = [
        {"upload_id": upload_id, "job_id": job_id}
        for job_id, stored in by_job.items()
        for upload_id in ids_in(stored)
    ]
    insert_many(db, connection, attached, entries)


def show(
    db: Database, rows: Sequence[RowRecord], link_to: Callable[[str], str]
) -> dict[str, dict[str, Attachment]]:
    """Return the attachments of each row that has some, by its identity."""
    with_files = [row for row in rows if row.attachments]
    if not with_files:
        return {}
    ids = {upload_id for row in with_files for upload_id in ids_in(row.attachments)}
    query = sa.select(*uploads.c["id", "key", "bytes", "sha256"])
    with db.connect() as connection:
        found = connection.execute(query.where(among(db, uploads.c.id, ids))).all()
    files = {file.id: file._asdict() | {"url": link_to(file.key)} for file in found}
    return {
        row.identity: {
            column: Attachment.model_validate(files[file["id"]] | file)
            for column, file in json.loads(str(row.attachments)).items()
            if file["id"] in files  # Those of a pruned row expire with its clip.
        }
        for row in with_files
    }
