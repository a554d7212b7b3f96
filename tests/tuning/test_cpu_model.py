"""Choices of the CPU's cost model that measurements have settled."""

import dataclasses

import numpy as np
from tuning_requests import request_of

import dnnlpy as dn
from dnnlpy.tuning import _cpu_model


def test_many_groups_take_a_smaller_winograd_tile_since_their_weights_leave_the_cache():
    def results_in_a_tile(groups):
        x, w = np.empty((1, 64 * groups, 14, 14), "f"), np.empty((64 * groups, 64, 3, 3), "f")
        problem, _, target, _ = request_of("cpu", dn.conv, x, w, padding=1, groups=groups)
        target = dataclasses.replace(target, vector_bytes=64, cache_bytes=2**20)
        schedule = _cpu_model.default(problem, target, reused=True)
        return np.prod([schedule.get(name) for name in _cpu_model.TILE_NAMES])

    assert results_in_a_tile(groups=8) < results_in_a_tile(groups=1)


def test_a_model_takes_a_smaller_winograd_tile_than_an_object_where_the_weights_are_large():
    def tile_width(channels, size, in_model):
        x, w = np.empty((1, channels, size, size), "f"), np.empty((channels, channels, 3, 3), "f")
        problem, _, target, _ = request_of("cpu", dn.conv, x, w, padding=1)
        target = dataclasses.replace(target, vector_bytes=32, cache_bytes=2**19, in_model=in_model)
        return _cpu_model.default(problem, target, reused=True).get("tile_w")

    assert tile_width(256, 14, in_model=True) < tile_width(256, 14, in_model=False)
    assert tile_width(64, 56, in_model=True) == tile_width(64, 56, in_model=False)
