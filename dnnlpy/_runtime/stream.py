"""The order of work on one device, among our own calls and with other libraries' work."""

import atexit
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from . import loader
from .facts import facts_of

if TYPE_CHECKING:
    from .native import Memory, Queue

_HUGE_PAGE = 2 * 2**20
_ALIGNMENT = 64  # Unified Runtime may refuse more than the size of the device's largest data type
_USM_CLASSES = {"device": "MemoryUSMDevice", "shared": "MemoryUSMShared", "host": "MemoryUSMHost"}


class Stream:
    """All work for a device and context runs on one in-order queue, in the order of its calls.

    Work on the arrays of another queue runs here too, fenced with that queue. The reason is that
    the CPU runtime uses the caller's core only while the caller waits on the kernel's own queue.
    """

    def __init__(self, context: Any, device: Any) -> None:
        self._dpctl = loader.dpctl()
        self._extension = loader.native()
        self.queue = self._dpctl.SyclQueue(context, device, property="in_order")
        self.default_queue = self._dpctl.get_device_cached_queue((context, device))  # dpnp's own
        self.native: Queue = self._extension.Queue(self.queue)
        self.facts = facts_of(device)

    def allocate(self, size: int, usm_type: str, users_queue: Any) -> "tuple[int, Memory]":
        """A pointer and its memory. With a `users_queue`, the memory is lent from the start."""
        loader.require_unforked()
        size = max(size, 1)
        # Lent memory starts where its block does, as dpnp's own arrays do.
        is_padded = users_queue is None and self._fits_huge_pages(size)
        if (block := self.native.reuse(usm_type, size)) is None:
            block = self._new_block(size + _HUGE_PAGE * is_padded, usm_type)
        pointer = _next_huge_page(block._pointer) if is_padded else block._pointer
        return pointer, self._extension.Memory(self, block, usm_type, size, users_queue)

    def _fits_huge_pages(self, size: int) -> bool:
        """Whether to allocate one huge page more, so that the memory can start at a whole one."""
        return self.facts.is_cpu and _HUGE_PAGE <= size <= self.facts.max_allocation - _HUGE_PAGE

    def _new_block(self, size: int, usm_type: str) -> Any:
        if size > self.facts.max_allocation:
            raise MemoryError(
                f"{size} bytes are more than the device's largest allocation, "
                f"{self.facts.max_allocation}"
            )
        try:
            block = getattr(self._dpctl.memory, _USM_CLASSES[usm_type])(
                size, alignment=_ALIGNMENT, queue=self.queue
            )
        except self._dpctl.memory.USMAllocationError:
            raise MemoryError(f"the device has no room for {size} bytes") from None
        if self.facts.is_cpu and size >= _HUGE_PAGE:
            start = _next_huge_page(block._pointer)
            self._extension.prefer_huge_pages(start, block._pointer + size - start)
        return block

    def queue_of(self, memory: "Memory") -> Any:
        """The queue that other libraries know this memory by."""
        return self.default_queue if memory.users_queue is None else memory.users_queue

    @contextmanager
    def fenced(self, queues: Sequence[Any], finishes: bool) -> Iterator[None]:
        """Orders the body's work after these queues' earlier work, and before their later work.

        If the body `finishes` its work by waiting for it, the later work needs no fence.
        """
        for queue in queues:
            self._follow(queue)
        try:
            yield
        finally:
            if queues and not finishes:
                done = self.queue.submit_barrier()
                for queue in queues:
                    self._extension.hold_until(queue, done)
                    self._dpctl.utils.SequentialOrderManager[queue].add_event_pair(done, done)

    def _follow(self, queue: Any) -> None:
        """Makes our later work wait for what is on `queue` now."""
        events = self._dpctl.utils.SequentialOrderManager[queue].submitted_events
        if queue.is_in_order:  # users rely on its order for work that dpctl does not track
            events.append(queue.submit_barrier())
        if events:
            self.queue.submit_barrier(events)
        self.native.count_barrier()  # even with none, since users can reach our queue too

    def copy(self, to: int, source: int, size: int) -> None:
        """Copies bytes after all queued work, and waits."""
        loader.require_unforked()
        if size:
            self.native.copy(to, source, size)

    def wait(self, memory: "Memory | None" = None) -> None:
        """Waits for our own work, and for what others have queued on this `memory`."""
        loader.require_unforked()
        if memory is not None and memory.lent:
            self._follow(self.queue_of(memory))
        self.native.wait()


def _next_huge_page(address: int) -> int:
    return address + -address % _HUGE_PAGE


_streams: dict[tuple[Any, Any], Stream] = {}
_queues: "list[Queue]" = []
_lock = threading.RLock()


def stream_of(queue: Any) -> Stream:
    loader.require_unforked()
    key = (queue.sycl_context, queue.sycl_device)
    with _lock:
        if key not in _streams:
            stream = Stream(*key)
            _queues.append(stream.native)
            _streams[key] = stream
        return _streams[key]


def synchronize() -> None:
    """Waits until every call made so far, on every device, has finished."""
    if not loader.forked:  # a forked child has made no call
        for queue in _queues:
            queue.wait()


atexit.register(synchronize)
if hasattr(os, "register_at_fork"):  # otherwise a child would wait at its exit for our work
    os.register_at_fork(before=synchronize)
