"""Lazy results for Dask arrays. This is imported only when a function is given one."""
