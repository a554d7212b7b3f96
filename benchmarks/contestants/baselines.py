"""NumPy's BLAS, and the least that a launch can cost."""

from functools import partial

import numpy as np

from benchmarks.contestants import Runner
from benchmarks.workloads import Product, Workload


def blas(product: Product) -> Runner:
    return Runner(partial(np.matmul, *product.operands()), np.asarray)


def empty_kernel(_: Workload) -> Runner:
    import dnnlpy as dn

    queue = dn.empty((1,), np.float32).device.queue

    from dpctl.program import create_program_from_source

    program = create_program_from_source(queue, "kernel void nothing() {}")
    launch_and_wait = partial(queue.submit, program.get_sycl_kernel("nothing"), [], [1])
    return Runner(launch_and_wait, lambda _: None)
