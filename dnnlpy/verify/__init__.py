"""Exact test data: fills whose right answer needs no tolerance."""

from ._data import PoolConfig, density

__all__ = ["PoolConfig", "density"]
