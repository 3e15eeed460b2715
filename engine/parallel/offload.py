"""Layerwise offload: blocks are kept in pinned host memory, and copied to the device to run.

These streamed blocks alternate between two buffers on the device, called slots. While one block
runs, a second CUDA stream copies the next into the other slot. A block's parameters are permanent
views of its slot.
"""

import mmap
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress

import torch
from torch import Tensor, nn

from ...spec.errors import CannotServe
from ...spec.memory import gib

# This is the alignment of PyTorch's allocator. With it, libraries pick the same kernels as they do
# without offload, and so give the same bits.
_ALIGNMENT = 512


class Slots:
    """The two buffers on the device, which both towers share, and the CUDA stream for copies."""

    def __init__(
        self, blocks: Iterable[nn.Module], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Allocate room for the largest of the blocks, which are not loaded yet.

        Their parameters will be in `dtype`, or stay in FP8.
        """
        size = max(
            sum(_aligned(p.numel() * min(p.itemsize, dtype.itemsize)) for p in block.parameters())
            for block in blocks
        )
        self.buffers = torch.empty(2, size, dtype=torch.uint8, device=device)
        self._side = torch.Stream(device) if device.type == "cuda" else None

    def start_copy(self, slot: int, host: Tensor) -> None:
        """Copy `host` into a slot, after the work queued so far, which may still be reading it."""
        side: AbstractContextManager[object] = nullcontext()
        if self._side is not None:
            self._side.wait_stream(torch.accelerator.current_stream())
            side = self._side
        with side:
            self.buffers[slot, : len(host)].copy_(host, non_blocking=True)

    def await_copy(self) -> None:
        """Make the work that is queued from now on wait for the latest copy."""
        if self._side is not None:
            torch.accelerator.current_stream().wait_stream(self._side)


class StreamedBlocks(nn.ModuleList):
    """A tower's blocks. Iterating brings each streamed one to the device just in time."""

    def __init__(self, blocks: Iterable[nn.Module], streamed: set[int], slots: Slots) -> None:
        """Move each block whose index is in `streamed` to the host, as soon as it is loaded."""
        super().__init__()
        self._slots = slots
        self.host: dict[int, Tensor] = {}
        for index, block in enumerate(blocks):
            if index in streamed:
                self.host[index] = _move_to_host(block, slots.buffers[len(self.host) % 2])
            self.append(block)

    def __iter__(self) -> Iterator[nn.Module]:
        copies = enumerate(self.host.values())

        def start_next_copy() -> None:
            if upcoming := next(copies, None):
                turn, host = upcoming
                self._slots.start_copy(turn % 2, host)

        start_next_copy()
        for index, block in enumerate(super().__iter__()):
            if index in self.host:
                self._slots.await_copy()
                start_next_copy()
            yield block


def blocks_to_stream(layers: int, resident: int) -> set[int]:
    """Choose evenly spaced blocks, so that each copy overlaps with resident blocks' work."""
    streamed = layers - resident
    return {(turn + 1) * layers // streamed - 1 for turn in range(streamed)}


def _move_to_host(block: nn.Module, slot: Tensor) -> Tensor:
    """Make the block's parameters views of its slot, and return a copy of them on the host."""
    used = 0
    for parameter in block.parameters():
        view = slot[used : used + parameter.nbytes].view(parameter.dtype).view(parameter.shape)
        parameter.data = view.copy_(parameter)
        used += _aligned(parameter.nbytes)
    return _host_buffer(used, pinned=slot.is_cuda).copy_(slot[:used])


def _host_buffer(size: int, pinned: bool) -> Tensor:
    """Allocate exactly `size` bytes. PyTorch's pinned allocator rounds up to a power of two."""
    if not pinned:
        return torch.empty(size, dtype=torch.uint8)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # Huge pages are much quicker to pin.
    buffer = torch.frombuffer(pages, dtype=torch.uint8).zero_()
    runtime = torch.cuda.cudart()
    status = runtime.cudaHostRegister(buffer.data_ptr(), size, 0)
    if int(status) != 0:
        raise CannotServe(
            f"Could not pin another {gib(size)} of host memory for offload ({status}); "
            "free some, or use more GPUs"
        )
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr())
    return buffer


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
