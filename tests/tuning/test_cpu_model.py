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
        return np.prod([schedule.get(name) for name in _cpu_model.winograd.TILE_NAMES])

    assert results_in_a_tile(groups=8) < results_in_a_tile(groups=1)
