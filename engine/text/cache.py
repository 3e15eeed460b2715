"""A KV cache of recent prompts, since a dataset's jobs mostly share one long negative prompt."""

from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor

TokenIds = tuple[int, ...]


class TextCache:
    """Holds up to `limit` bytes, and evicts the least recently used prompt first."""

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._entries: OrderedDict[Hashable, Tensor] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, kv: Tensor) -> None:
        if kv.nbytes > self._limit or key in self._entries:
            return
        while self.bytes + kv.nbytes > self._limit:
            _, evicted = self._entries.popitem(last=False)
            self.bytes -= evicted.nbytes
        self._entries[key] = kv
        self.bytes += kv.nbytes

    def clear(self) -> None:
        self._entries.clear()
        self.bytes = 0
