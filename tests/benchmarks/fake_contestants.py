"""Contestants with planted faults, for the race's tests."""

import os

import numpy as np

from benchmarks.contestants import Runner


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
