"""Stores what a robot sends in an OpenPI call, for as long as the call lasts."""

import io
import secrets

import numpy as np
from numpy.typing import NDArray

from ...spec.errors import InvalidRequest
from ...spec.upload import OBSERVATION
from ..db.database import Database
from . import garbage
from .store import Store

# If the API dies during a call, upkeep deletes the observation after this long.
_ORPHAN_SECONDS = 600
_SHAPE = 1, OBSERVATION.height, OBSERVATION.width, 3


def new_id() -> str:
    return f"observation_{secrets.token_hex(16)}"


def put(
    db: Database, store: Store, name: str, picture: NDArray[np.uint8], state: NDArray[np.float32]
) -> None:
    """Store an observation. The pixels are not encoded, so the worker needs no decoder."""
    with db.connect() as connection:
        garbage.add(connection, _key(name), after_seconds=_ORPHAN_SECONDS)
    content = picture.tobytes() + state.astype("<f4").tobytes()
    store.put(_key(name), io.BytesIO(content), "application/octet-stream")


def get(store: Store, name: str) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Return an observation's picture, as `[1, height, width, 3]`, and the robot's state."""
    file = io.BytesIO()
    if not store.get(_key(name), file):
        raise InvalidRequest("input: the observation is gone, since its OpenPI call has ended")
    content = np.frombuffer(file.getvalue(), np.uint8)
    picture, state = np.split(content, [np.prod(_SHAPE)])
    return picture.reshape(_SHAPE), state.view("<f4")


def delete(db: Database, store: Store, name: str) -> None:
    store.delete_prefix(_key(name))
    with db.connect() as connection:
        garbage.spare(connection, _key(name))


def _key(name: str) -> str:
    return f"observations/{name}"
