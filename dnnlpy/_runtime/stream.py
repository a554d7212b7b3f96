"""The order of work on one device, and the memory that this order makes safe to reuse."""

import atexit
import sys
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..codegen._plan import COUNTER_BYTES
from . import loader
from .facts import facts_of

_MAX_QUEUED = 256  # calls; past this the caller waits, so that the backlog stays bounded
_MAX_SPARE_BYTES = 256 * 2**20
_MAX_SPARE_BLOCKS = 64
_HUGE_PAGE = 2 * 2**20
_USM_CLASSES = {"device": "MemoryUSMDevice", "shared": "MemoryUSMShared", "host": "MemoryUSMHost"}


class Memory:
    """USM that kernels may still be using when its last array is dropped.

    `queue` is the one that other libraries know it by. Once it is `lent`, they may have work of
    their own on it there, and ours is ordered with theirs.
    """

    __slots__ = ("lent", "owner", "queue", "stream", "usm_type")

    def __init__(self, stream: "Stream", owner: Any, usm_type: str, queue: Any, lent: bool) -> None:
        self.stream, self.owner, self.usm_type = stream, owner, usm_type
        self.queue, self.lent = queue, lent

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.stream.release(self)


class Stream:
    """All work for a device and context runs in the order of its calls, whatever its queue."""

    def __init__(self, context: Any, device: Any) -> None:
        self._dpctl, self._native = loader.dpctl(), loader.native()
        self.queue = self._dpctl.SyclQueue(context, device, property="in_order")
        self.public_queue = self._dpctl.get_device_cached_queue((context, device))  # dpnp's own
        self.facts = facts_of(device)
        self.lock = threading.RLock()
        self._queued = 0
        self._spare: list[tuple[tuple[str, int] | None, Any]] = []  # (kind if reusable, owner)
        self._scratch: tuple[int, int, Memory] | None = None
        self._counter: tuple[int, Memory] | None = None

    def allocate(self, size: int, usm_type: str, queue: Any = None) -> tuple[int, Memory]:
        """A pointer and its memory. With a `queue`, the memory is lent from the start."""
        loader.require_unforked()
        size, owner = max(size, 1), None
        with self.lock:
            spare = self._spare
            found = next((i for i, (kind, _) in enumerate(spare) if kind == (usm_type, size)), None)
            if found is not None and queue is None:  # only our own work is sure to come later
                owner = spare.pop(found)[1]
        if owner is None:
            owner = self._new_block(size, usm_type)
        lent = queue is not None
        return owner._pointer, Memory(self, owner, usm_type, queue or self.public_queue, lent)

    def _new_block(self, size: int, usm_type: str) -> Any:
        if size > self.facts.max_allocation:
            raise MemoryError(
                f"{size} bytes are more than the device's largest allocation, "
                f"{self.facts.max_allocation}"
            )
        huge = self.facts.is_cpu and size >= _HUGE_PAGE
        try:
            block = getattr(self._dpctl.memory, _USM_CLASSES[usm_type])(
                size, alignment=_HUGE_PAGE if huge else 64, queue=self.queue
            )
        except self._dpctl.memory.USMAllocationError:
            raise MemoryError(f"the device has no room for {size} bytes") from None
        if huge:
            self._native.prefer_huge_pages(block._pointer, size)
        return block

    def release(self, memory: Memory) -> None:
        """Keeps dropped memory for later calls, or at least until queued ones are done."""
        kind = None if memory.lent else (memory.usm_type, memory.owner.nbytes)
        if loader.forked:  # freeing would call the driver
            self._spare.append((kind, memory.owner))
            return
        with self.lock:
            self._spare.append((kind, memory.owner))
            held = sum(getattr(owner, "nbytes", 0) for _, owner in self._spare)
            if held > _MAX_SPARE_BYTES or len(self._spare) > _MAX_SPARE_BLOCKS:
                dropped, self._spare = self._spare, []
                self.wait()
                del dropped

    def scratch(self, size: int) -> tuple[int, Memory]:
        """Memory that is the caller's for as long as it holds the lock."""
        if size > _MAX_SPARE_BYTES:
            return self.allocate(size, "device")
        if self._scratch is None or self._scratch[0] < size:
            capacity = 1 << size.bit_length()
            self._scratch = (capacity, *self.allocate(capacity, "device"))
        return self._scratch[1:]

    def counter(self) -> int:
        """The int32s that kernels find at 0 and leave at 0."""
        with self.lock:
            if self._counter is None:
                counter = self.allocate(COUNTER_BYTES, "device")
                zeros = np.zeros(COUNTER_BYTES, np.uint8)
                self.copy(counter[0], zeros.ctypes.data, zeros.nbytes)
                self._counter = counter
            return self._counter[0]

    def submit(self, sequence: Any, pointers: list[int], lent_to: Sequence[Any] = ()) -> None:
        """Queues kernels, under the lock. With queues in `lent_to`, they run on the first."""
        if self._queued >= _MAX_QUEUED:
            self.wait()
        self._queued += 1
        if not lent_to:
            sequence.submit(self.queue, pointers)
            return
        orders = [self._dpctl.utils.SequentialOrderManager[queue] for queue in lent_to]
        after = [event for order in orders for event in order.submitted_events]
        done = sequence.submit_after(lent_to[0], pointers, [*after, self.queue.submit_barrier()])
        self.queue.submit_barrier([done])
        for order in orders:
            order.add_event_pair(done, done)

    def copy(self, to: int, source: int, size: int) -> None:
        """Copies bytes after all queued work, and waits."""
        loader.require_unforked()
        if size:
            self._native.copy(self.queue, to, source, size)

    def wait(self, memory: Memory | None = None) -> None:
        """Waits for our own work, and for what others have queued on this `memory`."""
        loader.require_unforked()
        self._queued = 0
        self._native.wait(self.queue)
        if memory is not None and memory.lent:
            self._dpctl.utils.SequentialOrderManager[memory.queue].wait()


_streams: dict[tuple[Any, Any], Stream] = {}
_streams_lock = threading.Lock()


def stream_of(queue: Any) -> Stream:
    loader.require_unforked()
    key = (queue.sycl_context, queue.sycl_device)
    with _streams_lock:
        if key not in _streams:
            _streams[key] = Stream(*key)
        return _streams[key]


def synchronize() -> None:
    """Waits until every call made so far, on every device, has finished."""
    for stream in list(_streams.values()):
        stream.wait()


@atexit.register
def _finish() -> None:
    if not loader.forked:
        synchronize()
