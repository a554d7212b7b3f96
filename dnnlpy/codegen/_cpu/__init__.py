"""Generators for the CPU device. A work-item is a whole core, and works on explicit vectors."""
