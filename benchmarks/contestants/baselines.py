"""NumPy's BLAS."""

from functools import partial

import numpy as np

from benchmarks.contestants import Runner
from benchmarks.workloads import Product


def blas(product: Product) -> Runner:
    return Runner(partial(np.matmul, *product.operands()), np.asarray)
