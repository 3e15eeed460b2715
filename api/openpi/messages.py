"""OpenPI's wire format: MessagePack, with a NumPy array as a map of its type, shape and bytes."""

from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from ...spec.errors import InvalidRequest

MAX_MESSAGE_BYTES = 16 << 20
# An observation has a few dozen parts. Millions of tiny ones would unpack to gigabytes.
_MAX_PARTS = 1000


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_pack_array)
    return packed


def unpack(message: bytes) -> dict[str, Any]:
    """Decode a client's message, or raise `InvalidRequest`."""
    containers = 0

    def count(container: Any) -> Any:
        nonlocal containers
        containers += 1
        if containers > _MAX_PARTS:
            raise ValueError(f"it has over {_MAX_PARTS} lists and maps; send images as arrays")
        return _unpack_array(container) if isinstance(container, dict) else container

    limits = {"max_array_len": _MAX_PARTS, "max_map_len": _MAX_PARTS}
    try:
        value = msgpack.unpackb(message, object_hook=count, list_hook=count, **limits)
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        cause = str(error)[:200] or type(error).__name__
        raise InvalidRequest(f"The message is not OpenPI's MessagePack: {cause}") from None
    if not isinstance(value, dict):
        raise InvalidRequest("The message is not a map of names to values")
    return value


def _pack_array(array: NDArray[Any]) -> dict[bytes, Any]:
    layout = {b"dtype": array.dtype.str, b"shape": array.shape}
    return {b"__ndarray__": True, b"data": array.tobytes(), **layout}


def _unpack_array(packed: dict[str | bytes, Any]) -> Any:
    """Return the array that a map holds, or else the map with text keys.

    This reads the arrays of `openpi-client`, and those of `msgpack-numpy`, which are marked `nd`.
    """
    fields = {_as_text(key): value for key, value in packed.items()}
    if not fields.keys() & {"__ndarray__", "__npgeneric__", "nd"}:
        return fields
    dtype = _as_text(fields.get("dtype", fields.get("type")))
    if not isinstance(dtype, str) or np.dtype(dtype).kind not in "biufSU":
        raise ValueError("an array holds objects or records, and only numbers and text are read")
    if "__npgeneric__" in fields:
        return fields["data"]
    return np.frombuffer(fields["data"], dtype).reshape(fields.get("shape", ()))


def _as_text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value
