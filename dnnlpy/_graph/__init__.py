"""Whole models: a graph of operations, its passes, and its lowering to one `Program`.

A graph has concrete shapes. A front end writes it again, with `ops`, for each new set of them.
"""
