# dpctl's barrier waits for all of a queue's earlier work, dpnp's host tasks included. Those may
# need the GIL, and SYCL's scheduler waits for them under its own lock. A thread that then submits
# work while it has the GIL, as dpnp does, waits for that lock for ever.

cdef extern from * nogil:
    """
    static void dn_hold_until(void *queue, void *event) {
        static_cast<sycl::queue *>(queue)->submit([&](sycl::handler &handler) {
            handler.ext_oneapi_barrier({*static_cast<sycl::event *>(event)});
        });
    }
    """
    void dn_hold_until(void *, void *) except +


def hold_until(dpctl.SyclQueue queue not None, dpctl.SyclEvent event not None):
    """Holds back the queue's later work until `event`, and waits for nothing else."""
    cdef void *queue_handle = queue.get_queue_ref()
    cdef void *event_handle = event.get_event_ref()
    with nogil:
        dn_hold_until(queue_handle, event_handle)
