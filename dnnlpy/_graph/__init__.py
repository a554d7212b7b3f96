"""Whole models: a graph of operations, its passes, and its lowering to one `Program`.

A front end writes a graph, with `ops`, once for each class of shapes. Its extents may be free.
"""
