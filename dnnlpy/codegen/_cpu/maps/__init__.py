"""Kernels that multiply no matrices: elementwise chains, gathers, resampling and reductions."""
