"""Contestants with planted faults, for the race's tests."""

import os

import numpy as np

from benchmarks.contestants import Runner
from benchmarks.workloads import DST_SCALE, SRC_SCALE, random_bytes


def _altered(product, alter):
    a, b = product.operands()
    return Runner(lambda: a @ b, alter)


def slightly_off(product):
    def alter(y):
        y[-1, -1] += 1e-3 * np.abs(y).max()
        return y

    return _altered(product, alter)


def not_a_number(product):
    return _altered(product, lambda y: y * np.nan)


def short(product):
    return _altered(product, lambda y: y[:-1])


def raising(product):
    raise ValueError("no such layout")


def dying(product):
    os._exit(3)


def unavailable(product):
    return None


def _pointwise_bytes(net, limit):
    """Adds its products in pairs, which stop at that limit."""
    (layer,) = net.layers
    weights = layer.weight_bytes().astype(np.int64)
    products = weights * random_bytes(layer.src_shape)
    sums = (products[:, ::2] + products[:, 1::2]).clip(-limit, limit - 1).sum(1)
    real = sums * SRC_SCALE * layer.weight_scale + layer.bias()[:, None, None]
    return Runner(lambda: np.rint(real[None] / DST_SCALE).clip(0, 255) * DST_SCALE, np.asarray)


def saturating_bytes(net):
    return _pointwise_bytes(net, 2**15)


def exact_bytes(net):
    return _pointwise_bytes(net, 2**31)
