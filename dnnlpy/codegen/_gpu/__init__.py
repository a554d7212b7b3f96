"""Generators for GPUs."""
