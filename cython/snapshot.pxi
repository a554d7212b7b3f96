# Checks that a compiled PyTorch model's weights are as they were. Every call of the model does it.

from libc.stdint cimport uint64_t
from libc.string cimport memcmp
from libcpp.memory cimport shared_ptr


cdef extern from "watched_pages.hpp" namespace "dn":
    const size_t page_bytes
    size_t _bytes_hashed "dn::WatchedPages::bytes_hashed"

    cdef cppclass WatchedPages:
        @staticmethod
        shared_ptr[WatchedPages] at(size_t, size_t, bint) except +
        uint64_t revision() except +


cdef enum:
    MIN_WATCHED_PAGES = 4  # fewer are quicker to compare than to ask Linux about
    STRETCHES_AHEAD = 2
    MAX_PREFETCHED_BYTES = 1024  # of a stretch; the hardware follows a longer one by itself


cdef struct Stretch:
    char *start
    size_t size


cdef extern from *:
    void __builtin_prefetch(const void *)


cdef inline void prefetch_start(Stretch stretch) noexcept:
    cdef size_t line
    for line in range(min(stretch.size, <size_t>MAX_PREFETCHED_BYTES) // CACHE_LINE + 1):
        __builtin_prefetch(stretch.start + line * CACHE_LINE)


def identities(objects):
    """A key that is equal for the same objects in the same order, and keeps none of them alive."""
    cdef vector[size_t] addresses
    for each in objects:
        addresses.push_back(<size_t><void *>each)
    return (<char *>addresses.data())[:addresses.size() * sizeof(size_t)]


def bytes_hashed():
    """How much all snapshots have had to hash so far."""
    return _bytes_hashed


@cython.final
cdef class Snapshot:
    """The address and the contents of each of some tensors.

    The pages that a tensor fills are watched. Its two ends share their pages with other data, so
    they are copied and compared, and so is all of a small tensor.
    """

    cdef vector[size_t] addresses
    cdef vector[Stretch] stretches
    cdef string copies
    cdef vector[shared_ptr[WatchedPages]] watched
    cdef vector[uint64_t] revisions

    def __cinit__(self, weights, spans, may_track):
        """`spans` has each tensor's bytes, and `may_track` whether Linux sees all its writes."""
        cdef size_t start, span, first_page, end_of_pages
        for tensor, span, is_trackable in zip(weights, spans, may_track, strict=True):
            start = tensors.address(tensor)
            self.addresses.push_back(start)
            first_page = (start + page_bytes - 1) // page_bytes * page_bytes
            end_of_pages = (start + span) // page_bytes * page_bytes
            if end_of_pages < first_page + MIN_WATCHED_PAGES * page_bytes:
                self.copy(start, start + span)
                continue
            self.copy(start, first_page)
            self.copy(end_of_pages, start + span)
            self.watched.push_back(WatchedPages.at(first_page, end_of_pages, is_trackable))
            self.revisions.push_back(self.watched.back().get().revision())

    cdef copy(self, size_t start, size_t end):
        if start < end:
            self.stretches.push_back(Stretch(<char *>start, end - start))
            self.copies.append(<char *>start, end - start)

    def matches(self, weights):
        """No byte is read unless every tensor still has its address.

        A model's run has pushed all this out of the caches, so each stretch is fetched ahead.
        """
        cdef size_t i, count = self.stretches.size()
        cdef Stretch stretch
        cdef const char *kept = self.copies.data()
        if <size_t>len(weights) != self.addresses.size():
            return False
        for i, tensor in enumerate(weights):
            if tensors.address(tensor) != self.addresses[i]:
                return False
        for i in range(count):
            if i + STRETCHES_AHEAD < count:
                prefetch_start(self.stretches[i + STRETCHES_AHEAD])
            stretch = self.stretches[i]
            if memcmp(stretch.start, kept, stretch.size):
                return False
            kept += stretch.size
        for i in range(self.watched.size()):
            if self.watched[i].get().revision() != self.revisions[i]:
                return False
        return True
