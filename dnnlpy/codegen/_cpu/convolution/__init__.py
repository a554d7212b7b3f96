"""Convolutions that are summed directly. `planning.py` chooses among the generators."""
