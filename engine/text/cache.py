"""A KV cache of recent prompts, since a dataset's jobs mostly share one long negative prompt."""

from collections import OrderedDict

from torch import Tensor

TokenIds = tuple[int, ...]


class TextCache:
    """Holds up to `limit` bytes, and evicts the least recently used prompt first."""

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._entries: OrderedDict[TokenIds, Tensor] = OrderedDict()

    def get(self, ids: TokenIds) -> Tensor | None:
        if ids in self._entries:
            self._entries.move_to_end(ids)
        return self._entries.get(ids)

    def put(self, ids: TokenIds, kv: Tensor) -> None:
        if kv.nbytes > self._limit or ids in self._entries:
            return
        while self.bytes + kv.nbytes > self._limit:
            self.bytes -= self._entries.popitem(last=False)[1].nbytes
        self._entries[ids] = kv
        self.bytes += kv.nbytes

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0
