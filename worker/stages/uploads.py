"""Fetches an upload from the store, and decodes it a frame at a time."""

import tempfile
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, BinaryIO

from numpy.typing import NDArray

from ...jobs.db.database import Database
from ...jobs.settings import Settings
from ...jobs.storage import uploads
from ...jobs.storage.store import Store
from ...media.inputs import BadInput, stream_frames
from ...spec.recipe import Input
from ..revocable import Revocable
from . import limits

Frames = Generator[NDArray[Any], None, None]


@dataclass(frozen=True)
class UploadReader:
    settings: Settings
    db: Database
    store: Store
    work: Revocable
    warn: Callable[[str, str], None]
    """Gets an input's name, and the rest of a sentence that starts with it."""

    def frames(self, name: str, source: Input, total: int) -> Frames:
        """Yield exactly `total` frames of an input, repeating the last one if it is too short."""
        warn, count = partial(self.warn, name), 0
        with tempfile.TemporaryFile() as file:
            self.work.retrying(partial(self._fetch, source, file), limits.STORE_OUTAGE_SECONDS)
            stream = stream_frames(
                file,
                *source.size,
                total,
                source.keep,
                source.fit,
                warn,
                source.fps,
                whole=source.whole,
                conversion=source.conversion,
                depth_range=source.depth_range,
            )
            try:
                with closing(stream):
                    for frame in stream:
                        self.work.raise_if_revoked()
                        count += 1
                        yield frame
            except BadInput as error:
                raise BadInput(f"{name}: {error.message}") from None
        is_still_mask = source.conversion == "mask" and count == 1
        if count < total and not is_still_mask:
            warn(
                f"has {count} of the {total} frames that condition the clip, so its last one is "
                "repeated"
            )
        yield from repeat(frame, total - count)

    def _fetch(self, source: Input, file: BinaryIO) -> None:
        key, size = uploads.locate(self.db, source.upload)
        file.seek(0)
        with self.work.deadline("input", limits.transfer_seconds(self.settings, self.store, size)):
            uploads.fetch(self.store, source.upload, key, file)
            file.flush()
