"""Reads a file of actions for the form, with the parser that the client and the commands use."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import APIRouter, Request
from starlette.datastructures import UploadFile

from ...client.manifest.action_files import with_action_files
from ...spec.errors import InvalidRequest
from ...spec.request import MAX_BODY_BYTES, parse_fields
from ..dependencies import Caller
from ..forms import read_form
from ..uploads import in_decoder_thread

router = APIRouter()


@router.post("/actions")
async def read_actions(http: Request, caller: Caller) -> list[list[float]]:
    """Return the rows in the form's `file`, for a request's `action`."""
    async with read_form(http, MAX_BODY_BYTES) as form:
        sent = form.get("file")
        if not isinstance(sent, UploadFile):
            raise InvalidRequest("file: send one file of actions in this field")
        rows: list[list[float]] = await in_decoder_thread(http, partial(_read, sent.file))
    return rows


def _read(file: BinaryIO) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "file").open("wb") as copy:
            shutil.copyfileobj(file, copy)
        try:
            fields = with_action_files({"action": "file"}, Path(folder))
        except InvalidRequest as error:  # The copy's name would mean nothing to the user.
            raise InvalidRequest(error.message.replace(' "file":', "", 1)) from None
    parse_fields(fields)
    return fields["action"]
